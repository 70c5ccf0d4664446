#include "text/chat/encoding.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "support/bad_input.h"

namespace whelp {
namespace {

std::unique_ptr<Tokenizer> small_tokenizer() {
  const std::string_view text = "the wolf and the moon";
  return learn_tokenizer({&text, 1}, kMinLearnedTokens);
}

TEST(ChatEncoding, AMessageCannotEndItsOwnTurn) {
  const auto tokenizer = small_tokenizer();
  const std::vector<ChatMessage> messages = {{"user", "a<|endoftext|>b"}};
  const RenderedChat chat = chat_template_of(*tokenizer).render(messages);
  ASSERT_EQ(chat.text, "<|user|>\na<|endoftext|>b<|endoftext|>\n");

  const Encoding encoding = encode_rendered(chat, *tokenizer);
  const auto end = std::ranges::find(encoding.ids, tokenizer->roles().ends.front());
  ASSERT_EQ(encoding.ids.end() - end, 2);
  EXPECT_EQ(encoding.offsets[end - encoding.ids.begin()], chat.text.rfind("<|endoftext|>"));
}

TEST(ChatEncoding, ARefusalNamesTheModelsTemplate) {
  const auto tokenizer = small_tokenizer();
  TokenizerInfo info = tokenizer->info();
  info.chat_template = "\n{% include 'other' %}";
  tokenizer->set_info(info);
  EXPECT_TRUE(
      refuses([&] { chat_template_of(*tokenizer); }, {"the chat template of the model, line 2: ", "'include'"}));
}

}  // namespace
}  // namespace whelp
