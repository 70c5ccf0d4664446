#include "text/chat_template.h"

#include <algorithm>
#include <optional>

#include "text/jinja/conversion.h"
#include "text/jinja/template.h"
#include "text/utf8.h"

namespace whelp {
namespace {

using jinja::Budget;
using jinja::Mark;
using jinja::Text;
using jinja::Value;

constexpr size_t kNowhere = std::string_view::npos;

/// Templates build special tokens from roles, as in '<|' + role + '|>', so a plain role counts as their own text.
bool is_plain(std::string_view role) {
  return std::ranges::all_of(role, [](char c) { return c == '_' || ((c | 32) >= 'a' && (c | 32) <= 'z'); });
}

/// A conversation as templates see it. The origin of each mark is the index of its message.
struct Conversation {
  Conversation(std::span<const ChatMessage> chat, std::string_view variables_json)
      : messages(chat), steps(variables_json.size()) {
    if (!variables_json.empty()) variables = jinja::parse_entries(variables_json, std::nullopt);
    for (size_t i = 0; i < chat.size(); ++i) {
      const auto& [role, content, extra] = chat[i];
      jinja::Entries entries{{role_key.borrowed(), is_plain(role) ? Text(role) : Text(role, i)},
                             {content_key.borrowed(), Text(content, i)}};
      for (auto& entry : extra.empty() ? jinja::Entries() : jinja::parse_entries(extra, i)) {
        const std::string_view key = entry.first.text().view();
        if (key == "content") entries[1].second = std::move(entry.second);
        if (key != "content" && key != "role") entries.push_back(std::move(entry));
      }
      values.emplace_back(std::move(entries));
      steps += 16 + Budget::steps_for(content.size()) + extra.size();
    }
  }

  std::span<const ChatMessage> messages;
  /// That it takes to read it.
  size_t steps;
  Value role_key = Value::of("role");
  Value content_key = Value::of("content");
  jinja::Items values;
  jinja::Entries variables;
};

/// The template's own text after the last that it shows of a message.
std::string_view after_message(const Text& text, size_t message) {
  const auto& marks = text.marks();
  const auto last =
      std::find_if(marks.rbegin(), marks.rend(), [&](const Mark& mark) { return mark.origin == message; });
  return text.view().substr(last != marks.rend() ? last->end : 0);
}

/// In whole characters.
size_t common_prefix(std::string_view a, std::string_view b) {
  size_t length = std::ranges::mismatch(a, b).in1 - a.begin();
  while (length > 0 && length < a.size() && continues_character(a[length])) --length;
  return length;
}

/// Merges it with the last if they touch.
void add_range(std::vector<ByteRange>& ranges, ByteRange range) {
  if (range.begin >= range.end) return;
  while (!ranges.empty() && ranges.back().end >= range.begin) {
    range = {std::min(range.begin, ranges.back().begin), std::max(range.end, ranges.back().end)};
    ranges.pop_back();
  }
  ranges.push_back(range);
}

}  // namespace

class ChatTemplate::Renderer {
 public:
  Renderer(std::string_view jinja, std::string_view source, const ChatTokens& tokens)
      : template_(jinja, std::string(source)), ends_(tokens.ends) {
    for (const auto& [name, text] : tokens.named) named_.emplace_back(name, Value::of(text));
    learn_from_a_sample();
    ends_.push_back(end_of_turn_);
    std::erase(ends_, "");
  }

  [[nodiscard]] RenderedChat render(std::span<const ChatMessage> messages, const ChatOptions& options) const {
    const Conversation conversation(messages, options.variables_json);
    jinja::Output output = run(conversation, messages.size(), options.add_generation_prompt);
    RenderedChat chat;
    for (const Mark& mark : output.text.marks()) add_range(chat.literal, {mark.begin, mark.end});
    if (options.find_answers) {
      chat.answers = output.generated.empty() ? inferred_answers(conversation, output.text) : tagged_answers(output);
    }
    chat.text = std::move(output.text).take();
    return chat;
  }

  [[nodiscard]] const std::string& end_of_turn() const { return end_of_turn_; }

 private:
  /// What a template writes between a message of some role and the answer to it.
  struct LeadIn {
    std::string_view role;
    std::string_view text;
  };

  [[nodiscard]] jinja::Output run(const Conversation& conversation, size_t messages, bool prompt) const {
    std::vector<jinja::Variable> variables;
    variables.reserve(32);
    for (const auto& [name, value] : named_) variables.push_back({name, value.borrowed()});
    variables.push_back({"tools", jinja::None{}});
    variables.push_back({"documents", jinja::None{}});
    for (const auto& [name, value] : conversation.variables) variables.push_back({name.text().view(), value});
    const auto shown = std::span(conversation.values).first(messages);
    variables.push_back({"messages", jinja::Items(shown.begin(), shown.end())});
    variables.push_back({"add_generation_prompt", prompt});
    Budget budget(conversation.steps);
    return template_.render(std::move(variables), budget);
  }

  void learn_from_a_sample() {
    const std::vector<ChatMessage> sample = {{"user", "Question"}, {"assistant", "Answer"}};
    const Conversation conversation(sample, {});
    try {
      if (const Text prompt = run(conversation, 1, true).text; !prompt.marks().empty()) {
        after_user_ = after_message(prompt, 0);
      }
      const Text whole = run(conversation, 2, false).text;
      if (whole.marks().empty() || whole.marks().back().origin != 1) return;
      // More may follow it, such as a token that ends the whole text.
      std::string_view closing = jinja::stripped(after_message(whole, 1));
      closing = closing.substr(0, closing.find('\n'));
      if (const size_t bracket = closing.find('>'); bracket != kNowhere) closing = closing.substr(0, bracket + 1);
      end_of_turn_ = closing;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): it may still take the user's conversations
    }
  }

  /// Just past the first end token that lies in this range.
  [[nodiscard]] std::optional<size_t> find_end(std::string_view text, ByteRange range) const {
    for (size_t at = range.begin; at < range.end; ++at) {
      for (const std::string& end : ends_) {
        if (text.substr(at, range.end - at).starts_with(end)) return at + end.size();
      }
    }
    return std::nullopt;
  }

  /// Some templates close the tag before the end token, and some after the newline that follows it.
  [[nodiscard]] std::vector<ByteRange> tagged_answers(const jinja::Output& output) const {
    const std::string_view text = output.text.view();
    const auto& marks = output.text.marks();
    std::vector<ByteRange> answers;
    for (auto [begin, end] : output.generated) {
      const size_t last = begin + jinja::stripped(text.substr(begin, end - begin), jinja::Side::right).size();
      const size_t next = text.size() - jinja::stripped(text.substr(end), jinja::Side::left).size();
      const auto mark = std::ranges::lower_bound(marks, last, {}, &Mark::end);
      const bool ends_in_message = mark != marks.end() && mark->begin < last;
      const auto closes = [&](const std::string& token) { return text.substr(0, last).ends_with(token); };
      const auto follows = [&](const std::string& token) { return text.substr(next).starts_with(token); };
      if (!ends_in_message && std::ranges::any_of(ends_, closes)) {
        end = last;
      } else if (const auto token = std::ranges::find_if(ends_, follows); token != ends_.end()) {
        end = next + token->size();
      }
      add_range(answers, {begin, end});
    }
    return answers;
  }

  /// Works from the marks in the whole text, because the text for a part of a conversation need not be a prefix of it:
  /// templates drop earlier reasoning, or move the system message to the last turn.
  [[nodiscard]] std::vector<ByteRange> inferred_answers(const Conversation& conversation, const Text& whole) const {
    const std::string_view text = whole.view();
    const auto& marks = whole.marks();
    std::vector<std::optional<ByteRange>> shown(conversation.messages.size());
    for (const Mark& mark : marks)
      shown[mark.origin] = {shown[mark.origin] ? shown[mark.origin]->begin : mark.begin, mark.end};
    // The template's own text, from an offset up to the next message's.
    const auto gap_from = [&](size_t offset) -> ByteRange {
      const auto next = std::ranges::lower_bound(marks, offset, {}, &Mark::begin);
      return {offset, next != marks.end() ? next->begin : text.size()};
    };

    std::vector<LeadIn> known;
    if (conversation.variables.empty()) known.push_back({"user", after_user_});
    std::vector<ByteRange> answers;
    size_t anchor = kNowhere;  // the last message so far that shows
    size_t done = 0;
    for (size_t i = 0; i < shown.size(); ++i) {
      if (conversation.messages[i].role == "assistant") {
        const bool is_anchored = anchor != kNowhere && (!shown[i] || shown[anchor]->end <= shown[i]->begin);
        const ByteRange gap = gap_from(is_anchored ? shown[anchor]->end : 0);
        const size_t lead = lead_in(conversation, i, is_anchored ? anchor : kNowhere,
                                    text.substr(gap.begin, gap.end - gap.begin), known);
        const size_t begin = std::max(gap.begin + lead, done);
        const size_t last = std::max(begin, shown[i] ? shown[i]->end : 0);
        done = find_end(text, gap_from(last)).value_or(last);
        if (begin < done) answers.push_back({begin, done});
      }
      if (shown[i]) anchor = i;
    }
    return answers;
  }

  /// How much of the `gap` after the message `anchor` would be part of the prompt for `answer`. Rendering that prompt
  /// tells, and what it tells holds for the next answers too, which keeps the time linear.
  size_t lead_in(const Conversation& conversation, size_t answer, size_t anchor, std::string_view gap,
                 std::vector<LeadIn>& known) const {
    const bool is_adjacent = anchor != kNowhere && anchor + 1 == answer;
    const std::string_view role = is_adjacent ? std::string_view(conversation.messages[anchor].role) : "";
    for (const LeadIn& each : known) {
      if (is_adjacent && each.role == role && !each.text.empty() && gap.starts_with(each.text)) return each.text.size();
    }
    if (answer == 0 && !prompts_from_nothing(conversation)) return gap.size();
    const size_t length = common_prefix(gap, after_message(run(conversation, answer, true).text, anchor));
    if (is_adjacent) known.push_back({role, gap.substr(0, length)});
    return length;
  }

  /// Many templates refuse an empty conversation, or write a prompt only after a message. An answer that opens a
  /// conversation then starts with its own text.
  [[nodiscard]] bool prompts_from_nothing(const Conversation& conversation) const {
    try {
      return run(conversation, 0, true).text.view() != run(conversation, 0, false).text.view();
    } catch (const InputError&) {
      return false;
    }
  }

  jinja::Template template_;
  std::vector<std::pair<std::string, Value>> named_;
  std::vector<std::string> ends_;
  std::string after_user_;
  std::string end_of_turn_;
};

ChatTemplate::ChatTemplate(std::string_view jinja, std::string_view source, const ChatTokens& tokens)
    : renderer_(std::make_shared<const Renderer>(jinja, source, tokens)) {}

RenderedChat ChatTemplate::render(std::span<const ChatMessage> messages, const ChatOptions& options) const {
  return renderer_->render(messages, options);
}

const std::string& ChatTemplate::end_of_turn() const { return renderer_->end_of_turn(); }

std::string_view default_chat_template() {
  return R"({%- if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}
{%- for message in messages %}
  {{- '<|' + message.role + '|>\n' + message.content + eos_token + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %})";
}

}  // namespace whelp
