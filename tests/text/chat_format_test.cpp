#include "text/chat/format.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "support/bad_input.h"

namespace whelp {
namespace {

using Messages = std::vector<ChatMessage>;
using Texts = std::vector<std::string>;

class Chats : public ::testing::Test {
 protected:
  /// `turn` is what the template writes for a message `m`.
  ChatFormat format(std::string_view turn, std::string date = {}) {
    const std::string jinja = fmt::format(
        "{{% for m in messages %}}{{{{ m.role }}}}:{}$ {{% endfor %}}{{{{ 'assistant:' if add_generation_prompt }}}}",
        turn);
    return ChatFormat(*tokenizer_, {jinja, std::move(date)});
  }

  Texts answers(std::string_view turn, const Messages& messages) {
    Texts texts;
    for (const RenderedChat& chat : format(turn).examples(messages, {}).chats) {
      for (const auto [begin, end] : chat.answers) texts.push_back(chat.text.substr(begin, end - begin));
    }
    return texts;
  }

 private:
  std::unique_ptr<Tokenizer> tokenizer_ = byte_tokenizer();
};

TEST_F(Chats, TextThatATemplateCutsOffIsRefused) {
  const Messages chat = {{"user", "a long question"}, {"assistant", "Yes"}};
  for (const char* turn :
       {"{{ m.content[:9] }}", "{{ m.content.split(' ')[0] }}", "{{ m.content.replace('long', '') }}"}) {
    EXPECT_TRUE(refuses([&] { answers(turn, chat); }, {"'content' of message 1"})) << turn;
    EXPECT_TRUE(refuses([&] { (void)format(turn).prompt(std::span(chat).first(1), {}); }, {"message 1"})) << turn;
  }
}

TEST_F(Chats, ATemplateMayTakeOutSpacesAndItsOwnMarkers) {
  const Messages chat = {{"user", " Why? /no_think\n"}, {"assistant", "<final>So."}};
  EXPECT_EQ(answers("{{ m.content.replace('/no_think', '').split('<final>')[-1] | trim }}", chat), Texts{"So.$"});
}

TEST_F(Chats, GenerationTagsHonourMasksAndMustHoldTheWholeAnswer) {
  constexpr std::string_view kTagged =
      "{{ m.note }}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
      "{% else %}{{ m.content }}{% endif %}";
  Messages chat = {
      {"user", "1"}, {"assistant", "bad", "", false}, {"user", "2"}, {"assistant", ""}, {"assistant", "good"}};
  EXPECT_EQ(answers(kTagged, chat), Texts{"good$"});
  chat.back().extra_json = R"({"note": "outside"})";
  EXPECT_TRUE(refuses([&] { answers(kTagged, chat); }, {"'note' of message 5"}));
}

TEST_F(Chats, ARoleThatTheTemplateNamesIsKnown) {
  const Messages chat = {{"critic", "No"}, {"assistant", "Yes"}};
  EXPECT_EQ(answers("{{ '!' if m.role == 'critic' }}{{ m.content }}", chat), Texts{"Yes$"});
  EXPECT_TRUE(refuses([&] { answers("{{ m.content }}", chat); }, {"message 1", "'critic'"}));
}

TEST_F(Chats, ALastAnswerIsContinued) {
  const ChatFormat chat = format("{{ m.content | trim }}");
  EXPECT_EQ(chat.prompt(Messages{{"user", "Hi"}, {"assistant", "Hel"}}, {}).text, "user:Hi$ assistant:Hel");
  for (const char* nothing : {"", " "}) {
    EXPECT_EQ(chat.prompt(Messages{{"user", "Hi"}, {"assistant", nothing}}, {}).text, "user:Hi$ assistant:");
  }
  const Messages calling = {{"user", "Hi"}, read_message(R"({"role": "gpt", "tool_calls": [{"name": "f"}]})")};
  EXPECT_TRUE(refuses([&] { (void)chat.prompt(calling, {}); }, {"calls a tool"}));
}

TEST_F(Chats, ATemplatePrintsTheDateThatItIsGiven) {
  constexpr std::string_view kDated = "{{ strftime_now('%a %d %b %Y %j %H') }}{{ m.content }}";
  EXPECT_EQ(format(kDated, "2024-03-01").prompt(Messages{{"user", "."}}, {}).text,
            "user:Fri 01 Mar 2024 061 00.$ assistant:");
  EXPECT_TRUE(refuses([&] { (void)format(kDated, "2023-02-29").prompt(Messages{{"user", "."}}, {}); }, {"not a date"}));
}

TEST_F(Chats, ASplitThatWouldBeHugeIsRefused) {
  Messages chat;
  for (int i = 0; i < 2000; ++i)
    chat.insert(chat.end(), {{"user", std::string(100, 'q')}, {"assistant", "a", R"({"why": "b"})"}});
  EXPECT_TRUE(refuses([&] { answers("{{ m.why if loop.last }}{{ m.content }}", chat); }, {"2000", "256 MiB"}));
  chat.resize(4);
  EXPECT_EQ(answers("{{ m.why if loop.last }}{{ m.content }}", chat), (Texts{"ba$", "ba$"}));
}

}  // namespace
}  // namespace whelp
