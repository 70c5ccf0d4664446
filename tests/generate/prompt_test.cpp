#include "generate/prompt.h"

#include "generate/generator.h"
#include "models/llama.h"
#include "support/bad_input.h"

namespace whelp {
namespace {

using Ids = std::vector<int32_t>;

Ids bytes_of(std::string_view text) { return {text.begin(), text.end()}; }

TEST(Prompt, HasTheFirstTokenOnceAndNoLast) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  tokenizer->set_info({.roles = {.first = {'^'}, .last = {'$'}}});
  for (const char* text : {"ab", "^ab"}) EXPECT_EQ(make_prompt({.prompt = text}, *tokenizer).tokens, bytes_of("^ab"));
  EXPECT_EQ(make_prompt({}, *tokenizer).tokens, bytes_of("^"));
}

TEST(Prompt, AChatTakesItsTokensFromTheTemplateAlone) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  tokenizer->set_info({.roles = {.begin = '^', .ends = {'$'}, .first = {'^'}},
                       .chat_template =
                           "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
                           "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"});
  const Prompt prompt = make_prompt({.prompt = "hi", .chat = true, .system = "be"}, *tokenizer);
  EXPECT_EQ(prompt.tokens, bytes_of("^system:be$user:hi$assistant:"));
  EXPECT_EQ(prompt.ends.front(), '$');
}

TEST(Prompt, RefusesAChatThatCannotBe) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  EXPECT_TRUE(refuses([&] { make_prompt({.prompt = "hi", .chat = true}, *tokenizer); }, {"no end token"}));
  EXPECT_TRUE(refuses([&] { make_prompt({.chat = true}, *tokenizer); }, {"--prompt"}));
  EXPECT_TRUE(refuses([&] { make_prompt({.prompt = "\xff", .chat = true}, *tokenizer); }, {"UTF-8"}));
  EXPECT_TRUE(refuses([&] { make_prompt({.system = "be"}, *tokenizer); }, {"add --chat"}));
}

TEST(DecodingForm, SizesTheCacheForTheCall) {
  const Llama model({.context = 100'000});
  EXPECT_EQ(decoding_form({.max_tokens = 10}, model, 5).cache_tokens, 1024);
  EXPECT_EQ(decoding_form({.max_tokens = 2000}, model, 49).cache_tokens, 4096);
  EXPECT_EQ(decoding_form({.max_tokens = INT64_MAX}, model, 5).cache_tokens, 100'000);
  EXPECT_EQ(decoding_form({}, Llama({.context = 8}), 5).cache_tokens, 8);
}

}  // namespace
}  // namespace whelp
