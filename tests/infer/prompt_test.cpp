#include "infer/prompt.h"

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
  const Prompt prompt = make_prompt({.messages = {{"system", "be"}, {"user", "hi"}}}, *tokenizer);
  EXPECT_EQ(prompt.tokens, bytes_of("^system:be$user:hi$assistant:"));
  EXPECT_EQ(prompt.ends.front(), '$');
}

TEST(Prompt, RefusesAChatThatCannotBe) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  EXPECT_TRUE(refuses([&] { make_prompt({.messages = {{"user", "hi"}}}, *tokenizer); }, {"no end token"}));
  EXPECT_TRUE(refuses([&] { make_prompt({.messages = {{"user", "\xff"}}}, *tokenizer); }, {"message 1", "UTF-8"}));
  EXPECT_TRUE(refuses([&] { make_prompt({.prompt = "a", .messages = {{"user", "hi"}}}, *tokenizer); }, {"only one"}));
}

TEST(Prompt, TakesIdsAsTheyAre) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  tokenizer->set_info({.roles = {.first = {'^'}}});
  EXPECT_EQ(make_prompt({.prompt_ids = {0, 255}}, *tokenizer).tokens, (Ids{0, 255}));
  for (const int32_t id : {-1, 256})
    EXPECT_TRUE(refuses([&] { make_prompt({.prompt_ids = {id}}, *tokenizer); }, {"255"}));
}

}  // namespace
}  // namespace whelp
