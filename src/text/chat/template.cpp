#include "text/chat/template.h"

#include <algorithm>
#include <optional>

#include "text/chat/conversation.h"
#include "text/jinja/template.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

using jinja::Budget;
using jinja::Mark;
using jinja::Text;
using jinja::Value;

constexpr size_t kNowhere = std::string_view::npos;

/// The template's own text after the last that it shows of a message.
std::string_view after_message(const Conversation& conversation, const Text& text, size_t message) {
  const std::vector<Mark> marks = conversation.message_marks(text);
  const auto last =
      std::find_if(marks.rbegin(), marks.rend(), [&](const Mark& mark) { return mark.origin == message; });
  return text.view().substr(last != marks.rend() ? last->end : 0);
}

/// From the first to the last byte that shows of each message.
std::vector<std::optional<ByteRange>> extents_of(std::span<const ChatMessage> messages, std::span<const Mark> marks) {
  std::vector<std::optional<ByteRange>> extents(messages.size());
  size_t latest = 0;
  for (const auto [begin, end, message] : marks) {
    std::optional<ByteRange>& extent = extents[message];
    latest = std::max(latest, message);
    // A result may repeat the name of the call before it.
    if (extent && message < latest && messages[message].is_answer()) continue;
    extent = {extent ? extent->begin : begin, end};
  }
  return extents;
}

/// Leaves out a range that shows a masked message, and one that shows nothing if a masked message is empty.
void remove_masked(std::vector<ByteRange>& answers, std::span<const ChatMessage> messages,
                   std::span<const Mark> marks) {
  const auto is_masked = [](const ChatMessage& message) { return message.is_answer() && !message.is_labelled(); };
  const bool masks_empty =
      std::ranges::any_of(messages, [&](const auto& each) { return is_masked(each) && each.is_empty(); });
  std::erase_if(answers, [&](const ByteRange& answer) {
    const auto mark = std::ranges::lower_bound(marks, answer.begin, {}, &Mark::begin);
    return mark != marks.end() && mark->begin < answer.end ? is_masked(messages[mark->origin]) : masks_empty;
  });
}

/// In whole characters and whole markers: "<think>" and "<tool_call>" have nothing in common.
size_t common_prefix(std::string_view a, std::string_view b) {
  size_t length = std::ranges::mismatch(a, b).in1 - a.begin();
  while (length > 0 && length < a.size() && continues_character(a[length])) --length;
  const size_t open = a.substr(0, length).find_last_of("<>[] \n");
  const bool cuts_marker = length < b.size() && open != kNowhere && (a[open] == '<' || a[open] == '[');
  return cuts_marker ? open : length;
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
  Renderer(std::string_view jinja, Phrase source, const ChatTokens& tokens)
      : template_(jinja, std::move(source)), words_(jinja), ends_(tokens.ends), own_text_(jinja) {
    for (const auto& [name, text] : tokens.named) named_.emplace_back(name, Value::of(text));
    learn_from_a_sample();
    learn_role_headers();
    ends_.push_back(end_of_turn_);
    std::erase(ends_, "");
  }

  [[nodiscard]] RenderedChat render(std::span<const ChatMessage> messages, const ChatOptions& options) const {
    const Conversation conversation(messages, options.variables_json, options.date);
    jinja::Output output = run(conversation, messages.size(), options.add_generation_prompt);
    RenderedChat chat;
    if (options.continue_final_message) {
      const std::string_view text = output.text.view();
      const size_t closing = after_message(conversation, output.text, messages.size() - 1).size();
      // A message of white space may leave no trace.
      output.text = closing == text.size() ? run(conversation, messages.size() - 1, true).text
                                           : output.text.part(text.substr(0, text.size() - closing));
    }
    for (const Mark& mark : output.text.marks()) add_range(chat.literal, {mark.begin, mark.end});
    if (options.find_answers) {
      chat.answers =
          output.generated.empty() ? inferred_answers(conversation, output.text) : tagged_answers(conversation, output);
    }
    chat.omissions = conversation.omissions(output.text, options.find_answers ? &chat.answers : nullptr, words_);
    chat.text = std::move(output.text).take();
    return chat;
  }

  [[nodiscard]] bool writes(std::string_view token) const { return own_text_.find(token) != kNowhere; }
  [[nodiscard]] const TemplateWords& words() const { return words_; }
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
    for (const auto& [name, value] : conversation.variables()) variables.push_back({name.text().view(), value});
    const auto shown = std::span(conversation.values()).first(messages);
    variables.push_back({"messages", jinja::Items(shown.begin(), shown.end())});
    variables.push_back({"add_generation_prompt", prompt});
    Budget budget(conversation.steps());
    return template_.render(std::move(variables), conversation.date(), budget);
  }

  void learn_from_a_sample() {
    const std::vector<ChatMessage> sample = {{"user", "Question"}, {"assistant", "Answer"}};
    const Conversation conversation(sample, {});
    try {
      if (const Text prompt = run(conversation, 1, true).text; !prompt.marks().empty()) {
        after_user_ = after_message(conversation, prompt, 0);
      }
      const Text whole = run(conversation, 2, false).text;
      const std::vector<Mark> marks = conversation.message_marks(whole);
      if (marks.empty() || marks.back().origin != 1) return;
      // More may follow it, such as a token that ends the whole text.
      std::string_view closing = jinja::stripped(after_message(conversation, whole, 1));
      closing = closing.substr(0, closing.find('\n'));
      if (const size_t bracket = closing.find('>'); bracket != kNowhere) closing = closing.substr(0, bracket + 1);
      end_of_turn_ = closing;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): it may still take the user's conversations
    }
  }

  /// A token such as '<|' + role + '|>' is nowhere in the source.
  void learn_role_headers() {
    const std::vector<ChatMessage> sample = {{"system", "."}, {"user", "."}, {"assistant", "."}, {"tool", "."}};
    for (const auto& [first, count] : {std::pair<size_t, size_t>{0, 3}, {1, 2}, {1, 3}}) {
      try {
        own_text_ += run(Conversation(std::span(sample).subspan(first, count), {}), count, false).text.view();
      } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): then it has no header for that role
      }
    }
  }

  /// Just past the first EOS token that lies in this range.
  [[nodiscard]] std::optional<size_t> find_end(std::string_view text, ByteRange range) const {
    for (size_t at = range.begin; at < range.end; ++at) {
      for (const std::string& end : ends_) {
        if (text.substr(at, range.end - at).starts_with(end)) return at + end.size();
      }
    }
    return std::nullopt;
  }

  /// Likewise, in the last stretch between two of the range's marks that has one.
  [[nodiscard]] std::optional<size_t> find_last_end(std::string_view text, std::span<const Mark> marks,
                                                    ByteRange range) const {
    auto mark = std::ranges::lower_bound(marks, range.end, {}, &Mark::end);
    for (; mark != marks.end() && mark != marks.begin() && std::prev(mark)->begin >= range.begin; --mark) {
      if (const std::optional<size_t> end = find_end(text, {std::prev(mark)->end, mark->begin})) return end;
    }
    return std::nullopt;
  }

  /// Some templates close the tag before the EOS token, and some after the newline that follows it.
  [[nodiscard]] std::vector<ByteRange> tagged_answers(const Conversation& conversation,
                                                      const jinja::Output& output) const {
    const std::string_view text = output.text.view();
    const std::vector<Mark> marks = conversation.message_marks(output.text);
    std::vector<ByteRange> tagged;
    tagged.reserve(output.generated.size());
    for (const auto& [begin, end] : output.generated) tagged.push_back({begin, end});
    remove_masked(tagged, conversation.messages(), marks);
    std::vector<ByteRange> answers;
    for (auto [begin, end] : tagged) {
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
    const std::span<const ChatMessage> messages = conversation.messages();
    const std::vector<Mark> marks = conversation.message_marks(whole);
    const std::vector<std::optional<ByteRange>> shown = extents_of(messages, marks);
    // The template's own text, from an offset up to the next message's.
    const auto gap_from = [&](size_t offset) -> ByteRange {
      const auto next = std::ranges::lower_bound(marks, offset, {}, &Mark::begin);
      return {offset, next != marks.end() ? next->begin : text.size()};
    };

    std::vector<LeadIn> known;
    if (conversation.variables().empty()) known.push_back({"user", after_user_});
    std::vector<ByteRange> answers;
    size_t anchor = kNowhere;  // the last message so far that shows
    size_t done = 0;
    for (size_t i = 0; i < shown.size(); ++i) {
      if (messages[i].is_answer()) {
        // A variable such as "enable_thinking" may add to the prompt what only the last answer shows.
        if (i + 1 == shown.size() && !conversation.variables().empty()) known.clear();
        const bool is_anchored = anchor != kNowhere && (!shown[i] || shown[anchor]->end <= shown[i]->begin);
        const ByteRange gap = gap_from(is_anchored ? shown[anchor]->end : 0);
        const size_t lead = lead_in(conversation, i, is_anchored ? anchor : kNowhere,
                                    text.substr(gap.begin, gap.end - gap.begin), known);
        const size_t begin = std::max(gap.begin + lead, done);
        const size_t last = std::max(begin, shown[i] ? shown[i]->end : 0);
        std::optional<size_t> end = find_end(text, gap_from(last));
        // Between a call's EOS token and its result, a template may repeat the call's name.
        if (!end && messages[i].calls_tools()) end = find_last_end(text, marks, {begin, last});
        done = end.value_or(last);
        if (begin < done && messages[i].is_labelled()) answers.push_back({begin, done});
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
    const std::string_view role = is_adjacent ? std::string_view(conversation.messages()[anchor].role) : "";
    for (const LeadIn& each : known) {
      if (is_adjacent && each.role == role && !each.text.empty() && gap.starts_with(each.text)) return each.text.size();
    }
    if (answer == 0) return opening_lead_in(conversation, gap);
    const size_t length = common_prefix(gap, after_message(conversation, run(conversation, answer, true).text, anchor));
    if (is_adjacent) known.push_back({role, gap.substr(0, length)});
    return length;
  }

  /// For an answer that opens a conversation. The template's own system message may come before its header, although
  /// an empty conversation gets none. Many templates refuse one, or write a prompt only after a message, and then the
  /// answer starts with its own text.
  [[nodiscard]] size_t opening_lead_in(const Conversation& conversation, std::string_view gap) const {
    try {
      const Text prompt = run(conversation, 0, true).text;
      const std::string_view header =
          prompt.view().substr(common_prefix(prompt.view(), run(conversation, 0, false).text.view()));
      const size_t at = gap.rfind(header);
      return at == kNowhere ? gap.size() : at + header.size();
    } catch (const InputError&) {
      return gap.size();
    }
  }

  jinja::Template template_;
  TemplateWords words_;
  std::vector<std::pair<std::string, Value>> named_;
  std::vector<std::string> ends_;
  /// The source, and what it makes of some samples.
  std::string own_text_;
  std::string after_user_;
  std::string end_of_turn_;
};

ChatTemplate::ChatTemplate(std::string_view jinja, Phrase source, const ChatTokens& tokens)
    : renderer_(std::make_shared<const Renderer>(jinja, std::move(source), tokens)) {}

RenderedChat ChatTemplate::render(std::span<const ChatMessage> messages, const ChatOptions& options) const {
  return renderer_->render(messages, options);
}

const std::string& ChatTemplate::end_of_turn() const { return renderer_->end_of_turn(); }

bool ChatTemplate::writes(std::string_view token) const { return renderer_->writes(token); }

bool ChatTemplate::names_role(std::string_view role) const { return renderer_->words().has_string(role); }

std::string_view default_chat_template() {
  return R"({%- if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}
{%- for message in messages %}
  {{- '<|' + message.role + '|>\n' + message.content + eos_token + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %})";
}

}  // namespace whelp
