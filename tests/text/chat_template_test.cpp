#include "text/chat/template.h"

#include <fmt/format.h>

#include <future>

#include "support/bad_input.h"

namespace whelp {
namespace {

using Texts = std::vector<std::string>;

ChatTemplate parsed(std::string_view jinja) { return {jinja, "'here'", {{{"eos_token", "</s>"}}, {"</s>"}}}; }

RenderedChat rendered(std::string_view jinja,
                      const std::vector<ChatMessage>& messages = {{"user", " a</s>,é "}, {"assistant", "b"}}) {
  return parsed(jinja).render(messages, {.find_answers = true});
}

Texts texts_of(const RenderedChat& chat, const std::vector<ByteRange>& ranges) {
  Texts texts;
  for (const auto [begin, end] : ranges) texts.push_back(chat.text.substr(begin, end - begin));
  return texts;
}

std::string repeated(std::string_view text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

TEST(ChatTemplate, TheDefaultUsesOnlyTheModelsEndToken) {
  const ChatTemplate chat_template = parsed(default_chat_template());
  const std::vector<ChatMessage> messages = {{"user", "a"}, {"assistant", "b"}, {"user", "c"}};
  const RenderedChat chat = chat_template.render(messages, {true, true});
  EXPECT_EQ(chat.text, "<|user|>\na</s>\n<|assistant|>\nb</s>\n<|user|>\nc</s>\n<|assistant|>\n");
  EXPECT_EQ(chat.literal, (std::vector<ByteRange>{{9, 10}, {29, 30}, {44, 45}}));
  EXPECT_EQ(chat.answers, (std::vector<ByteRange>{{29, 34}}));
  EXPECT_EQ(chat_template.end_of_turn(), "</s>");
}

TEST(ChatTemplate, FollowsAMessagesTextThroughWhatIsDoneToIt) {
  const std::vector<std::pair<std::string, Texts>> cases = {
      {"'<' + c | trim + eos_token", {"a</s>,é"}},    {"c[2:-1] ~ '|' ~ c[1]", {"</s>,é", "a"}},
      {"c.split(',') | join('+')", {" a</s>", "é "}}, {"('x' + c + 'y').replace('a', 'A') | upper", {" ", "</S>,É "}},
      {"{'k': c} | tojson", {" a</s>,é "}},           {"[c] | string", {" a</s>,é "}},
      {"wrap(c | list | join)", {" a</s>,é "}},       {"'({})'.format(c)", {" a</s>,é "}},
  };
  for (const auto& [expression, literal] : cases) {
    const RenderedChat chat =
        rendered("{% macro wrap(x) %}[{{ x }}]{% endmacro %}{% set c = messages[0].content %}{{ " + expression + " }}");
    EXPECT_EQ(texts_of(chat, chat.literal), literal) << expression;
  }
}

TEST(ChatTemplate, OtherKeysAndOddRolesAreTextToo) {
  const RenderedChat chat = rendered("{% for m in messages %}<{{ m.role }}>{{ m.name }}{{ m.content }}{% endfor %}",
                                     {{"user", "", R"({"name": "</s>", "content": null})"}, {"x</s>", ""}});
  EXPECT_EQ(chat.text, "<user></s>None<x</s>>");
  EXPECT_EQ(texts_of(chat, chat.literal), (Texts{"</s>", "x</s>"}));
  EXPECT_TRUE(refuses([] { rendered("", {{"user", "", "[1]"}}); }, {"not a JSON object"}));
  EXPECT_TRUE(refuses([] { rendered("", {{"user", "", repeated("[", 9999)}}); }, {"64 levels"}));
}

TEST(ChatTemplate, GenerationTagsEndAtTheEndToken) {
  for (const char* answer : {"{% generation %}={{ m.content }}</s>\n{% endgeneration %}",
                             "{% generation %}={{ m.content }}{% endgeneration %}</s>\n"}) {
    const RenderedChat chat = rendered(fmt::format("{{% for m in messages[1:] %}}bot:{}{{% endfor %}}", answer));
    EXPECT_EQ(texts_of(chat, chat.answers), Texts{"=b</s>"});
  }
}

TEST(ChatTemplate, RefusesByNameAndLine) {
  for (const auto& [jinja, cause] : std::vector<std::pair<std::string, std::string>>{
           {"{% include 'x' %}", "the tag 'include'"},
           {"{{ 1 | wordwrap }}", "the filter 'wordwrap'"},
           {"{{ 1 is escaped }}", "the test 'escaped'"},
           {"{{ 'a'.zfill(2) }}", "the method 'zfill'"},
           {"{{ lipsum() }}", "the function 'lipsum'"},
           {"{{ 1 | tojson(skip=1) }}", "the argument 'skip'"},
           {"{{ 'a' + bos_token }}", "'bos_token' is undefined"},
           {"{{ raise_exception('No.') }}", "'No.'"},
           {"{% if 1 %}", "expected 'endif'"},
           {"{{ 'a\n\n", "never closed"},
           {"{% break %}", "outside a loop"},
           {"\xff", "not UTF-8"},
       }) {
    EXPECT_TRUE(refuses([&] { rendered("\n{# \n #}" + jinja); }, {"'here', line 3", cause}));
  }
}

TEST(ChatTemplate, LimitsHold) {
  const auto grown = [](std::string_view start, std::string_view step, int times, std::string_view last = "n.x") {
    return fmt::format(
        "{{% set n = namespace(x={}) %}}{{% for i in range({}) %}}{{% set n.x = {} %}}{{% endfor %}}{{{{ {} }}}}",
        start, times, step, last);
  };
  for (const auto& [jinja, cause] : std::vector<std::pair<std::string, std::string>>{
           {std::string((1 << 20) + 1, ' '), "bytes"},
           {"{{" + repeated("(", 9999) + "1" + repeated(")", 9999) + "}}", "levels"},
           {"{{" + repeated("not ", 9999) + "1}}", "levels"},
           {"{{ " + repeated("-", 9999) + "1}}", "levels"},
           {"{{" + repeated("1+", 9999) + "1}}", "operators"},
           {repeated("{% if 1 %}", 9999), "levels"},
           {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels"},
           {"{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}", "steps"},
           {"{{ range(10 ** 9) }}", "100000 items"},
           {"{{ '' * 10 ** 18 }}", "steps"},
           {"{{ 9 ** 99 }}", "64 bits"},
           {"{{ ('a' * 10 ** 6 + 'b') in 'aaaa' * 10 ** 5 * 9 }}", "steps"},
           {grown("'a'", "n.x + n.x", 99), "steps"},
           {grown("1", "[n.x]", 999), "levels"},
           {grown("1", "[n.x, n.x]", 60), "steps"},
           {grown("1", "[n.x, n.x]", 60, "n.x == n.x"), "steps"},
           {grown("1", "n", 1), "namespace"},
       }) {
    EXPECT_TRUE(refuses([&] { rendered(jinja); }, {cause})) << jinja.substr(0, 100);
  }
}

TEST(ChatTemplate, ThreadsShareItForLongChats) {
  // Rendering each answer's prompt anew would take minutes.
  std::vector<ChatMessage> messages;
  messages.reserve(30'000);
  for (int i = 0; i < 30'000; ++i)
    messages.push_back({i % 2 == 1 ? "assistant" : (i % 4 == 0 ? "user" : "tool"), "text"});
  const ChatTemplate chat_template = parsed(default_chat_template());
  const auto render = [&] { return chat_template.render(messages, {.find_answers = true}); };
  auto other = std::async(std::launch::async, render);
  const RenderedChat chat = render();
  EXPECT_EQ(texts_of(chat, chat.answers), Texts(15'000, "text</s>"));
  EXPECT_EQ(other.get().text, chat.text);
}

TEST(ChatTemplate, DamageGivesErrorsOrSoundRanges) {
  const std::string whole = R"({% set n = namespace(t='\x41', k=[1, 2.5e1]) %}{# c #}
{%- macro f(x, y={'a': (1, -2)}) %}{{ x[1:-1] | trim ~ y.a.0 }}{{ y | tojson(indent=2) }}{% endmacro -%}
{% for m in messages[::-1] | reverse | selectattr('role', 'ne', 'x') if m %}<{{ m['role'][0] }}>{{ f(m.content) }}
{% if 0 < loop.index0 % 2 <= 7 // 3 %}{{ m.content.split(',', 1) | map('upper') | sort | join('{}'.format(2 ** 3)) }}</s>
{% elif m is not mapping %}{% break %}{% endif %}{% set n.t | indent(1) %}{% raw %}{{{% endraw %}{% endset %}{% endfor %}
{% if add_generation_prompt %}{% generation %}<a>{% endgeneration %}{% endif %})";
  ASSERT_EQ(rendered(whole).answers.size(), 1);
  Random random(6);
  int refused = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    try {
      const RenderedChat chat = rendered(mutated(whole, random));
      for (const auto& ranges : {chat.literal, chat.answers}) {
        size_t last = 0;
        for (const auto [begin, end] : ranges) {
          ASSERT_TRUE(last <= begin && begin < end && end <= chat.text.size());
          last = end;
        }
      }
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
  EXPECT_LT(refused, 4900);
}

}  // namespace
}  // namespace whelp
