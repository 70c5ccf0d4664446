#include "infer/prompt.h"

#include "support/bad_input.h"

namespace whelp {
namespace {

using Ids = std::vector<int32_t>;

Ids bytes_of(std::string_view text) { return {text.begin(), text.end()}; }

TEST(Prompt, HasTheFirstTokenOnceAndNoLast) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  tokenizer->set_info({.roles = {.first = {'^'}, .last = {'$'}}});
  for (const char* text : {"ab", "^ab"})
    EXPECT_EQ(PromptBuilder(*tokenizer).build({.prompt = text}).tokens, bytes_of("^ab"));
  EXPECT_EQ(PromptBuilder(*tokenizer).build({}).tokens, bytes_of("^"));
}

TEST(Prompt, AChatTakesItsTokensFromTheTemplateAlone) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  tokenizer->set_info({.roles = {.begin = '^', .ends = {'$'}, .first = {'^'}},
                       .chat_template =
                           "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
                           "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"});
  const Prompt prompt = PromptBuilder(*tokenizer).build({.messages = {{"system", "be"}, {"user", "hi"}}});
  EXPECT_EQ(prompt.tokens, bytes_of("^system:be$user:hi$assistant:"));
  EXPECT_EQ(prompt.ends.front(), '$');
}

TEST(Prompt, ABadTemplateStopsEveryChatAndNoText) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  tokenizer->set_info({.chat_template = "{% if %}", .files = {{"generation_config.json", R"({"top_k": 7})"}}});
  const PromptBuilder prompts(*tokenizer);
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THROW(std::ignore = prompts.build({.messages = {{"user", "hi"}}}), InputError);
    EXPECT_EQ(prompts.build({.prompt = "hi"}).sampling.top_k, 7);
  }
}

TEST(Prompt, RefusesAChatThatCannotBe) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  EXPECT_TRUE(refuses([&] { std::ignore = PromptBuilder(*tokenizer).build({.messages = {{"user", "hi"}}}); },
                      {"no EOS token"}));
  EXPECT_TRUE(refuses([&] { std::ignore = PromptBuilder(*tokenizer).build({.messages = {{"user", "\xff"}}}); },
                      {"message 1", "UTF-8"}));
  EXPECT_TRUE(
      refuses([&] { std::ignore = PromptBuilder(*tokenizer).build({.prompt = "a", .messages = {{"user", "hi"}}}); },
              {"only one"}));
}

TEST(Prompt, TakesIdsAsTheyAre) {
  const std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  tokenizer->set_info({.roles = {.first = {'^'}}});
  EXPECT_EQ(PromptBuilder(*tokenizer).build({.prompt_ids = {0, 255}}).tokens, (Ids{0, 255}));
  for (const int32_t id : {-1, 256})
    EXPECT_TRUE(refuses([&] { std::ignore = PromptBuilder(*tokenizer).build({.prompt_ids = {id}}); }, {"255"}));
}

}  // namespace
}  // namespace whelp
