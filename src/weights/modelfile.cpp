#include "weights/modelfile.h"

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"
#include "io/checksum.h"
#include "io/files.h"
#include "io/messages.h"
#include "text/chat/encoding.h"
#include "weights/generation_config.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostBytes = 1 << 20;

/// What a chat template writes around the messages, if that does not depend on them.
struct Framing {
  /// Before the first question, without and with a system message.
  std::string start, before_system, after_system;
  std::string before_answer, after_answer;
  /// After the last question.
  std::string prompt;

  [[nodiscard]] std::string render(std::span<const ChatMessage> chat) const {
    const bool has_system = chat.front().role == "system";
    std::string text = has_system ? before_system + chat.front().content + after_system : start;
    for (const ChatMessage& message : chat.subspan(has_system ? 1 : 0)) {
      text += message.is_answer() ? before_answer + message.content + after_answer : message.content;
    }
    return text + prompt;
  }
};

std::vector<ChatMessage> sample_chat(bool has_system, int answers) {
  std::vector<ChatMessage> chat;
  const auto add = [&](const char* role) { chat.push_back({role, fmt::format("Sample{}Of{}", chat.size(), answers)}); };
  if (has_system) add("system");
  add("user");
  for (int turn = 0; turn < answers; ++turn) {
    add("assistant");
    add("user");
  }
  return chat;
}

/// The texts before, between and after the messages. Some are empty if it leaves one out.
std::vector<std::string> gaps(const ChatTemplate& jinja, std::span<const ChatMessage> chat) {
  std::string rest = jinja.render(chat, {.add_generation_prompt = true}).text;
  std::vector<std::string> found;
  for (const ChatMessage& message : chat) {
    found.push_back(rest.substr(0, rest.find(message.content)));
    rest.erase(0, found.back().size() + message.content.size());
  }
  found.push_back(rest);
  return found;
}

/// Learns it from two chats, and checks it on others.
std::optional<Framing> framing_of(const ChatTemplate& jinja) {
  const std::vector<std::string> gap = gaps(jinja, sample_chat(true, 1));
  Framing framing{gaps(jinja, sample_chat(false, 0)).front(), gap[0], gap[1], gap[2], gap[3], gap[4]};
  for (const bool has_system : {false, true}) {
    for (const int answers : {0, 3}) {
      const std::vector<ChatMessage> chat = sample_chat(has_system, answers);
      if (framing.render(chat) != jinja.render(chat, {.add_generation_prompt = true}).text) return std::nullopt;
    }
  }
  return framing;
}

/// Means itself, both in a Modelfile's quotes and in a Go template.
bool is_plain(char letter) { return letter >= ' ' && letter <= '~' && letter != '"' && letter != '{'; }

/// A Go template that prints the text.
std::string literal(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto stays = [](char letter) { return is_plain(letter) || letter == '\n'; };
    const std::string_view plain(text.begin(), std::ranges::find_if_not(text, stays));
    text.remove_prefix(plain.size());
    result += plain;
    std::string escaped;
    for (; !text.empty() && !stays(text.front()); text.remove_prefix(1)) {
      escaped += fmt::format("\\x{:02x}", static_cast<uint8_t>(text.front()));
    }
    if (!escaped.empty()) result += "{{ \"" + escaped + "\" }}";
  }
  return result;
}

/// `added` is what the tokenizer puts before any text, so that the template must not.
std::string go_template(const Framing& framing, std::string_view added) {
  const auto opening = [&](std::string_view text) {
    return literal(text.substr(text.starts_with(added) ? added.size() : 0));
  };
  return "{{ if .System }}" + opening(framing.before_system) + "{{ .System }}" + literal(framing.after_system) +
         "{{ else }}" + opening(framing.start) + "{{ end }}" +
         "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}" +
         "{{ if eq .Role \"user\" }}{{ .Content }}{{ if $last }}" + literal(framing.prompt) + "{{ end }}" +
         "{{ else if eq .Role \"assistant\" }}" + literal(framing.before_answer) + "{{ .Content }}{{ if not $last }}" +
         literal(framing.after_answer) + "{{ end }}{{ end }}{{ end }}";
}

/// Empty if Go cannot say what the template does.
std::string chat_lines(const Tokenizer& tokenizer) {
  try {
    const ChatTemplate jinja = chat_template_of(tokenizer);
    const std::optional<Framing> framing = framing_of(jinja);
    if (!framing) return "";
    std::string added;
    for (const int32_t id : tokenizer.roles().first) added += tokenizer.spelling(id);
    std::string lines = R"(TEMPLATE """)" + go_template(*framing, added) + "\"\"\"\n";
    std::set<std::string_view> stops{jinja.end_of_turn()};
    for (const int32_t id : tokenizer.roles().ends) stops.insert(tokenizer.spelling(id));
    for (const std::string_view stop : stops) {
      if (!stop.empty() && std::ranges::all_of(stop, is_plain)) lines += fmt::format("PARAMETER stop \"{}\"\n", stop);
    }
    return lines;
  } catch (const InputError&) {
    return "";
  }
}

std::string sampling_lines(const SamplingDefaults& sampling) {
  std::string lines;
  if (sampling.top_k) lines += fmt::format("PARAMETER top_k {}\n", *sampling.top_k);
  // By itself Ollama penalizes repetition, and only within the latest 64 tokens.
  const double penalty = sampling.repetition_penalty.value_or(1);
  for (const auto& [name, value] : {std::pair{"temperature", sampling.temperature},
                                    {"top_p", sampling.top_p},
                                    {"min_p", sampling.min_p},
                                    {"repeat_penalty", penalty}}) {
    if (value) lines += fmt::format("PARAMETER {} {}\n", name, *value);
  }
  return penalty == 1 ? lines : lines + "PARAMETER repeat_last_n -1\n";
}

std::string with_checksum(std::string_view body) {
  return fmt::format("# From whelp, which replaces this file unless you edit it. Checksum {:08x}\n{}", crc32_of(body),
                     body);
}

/// Ollama counts a path from the Modelfile's folder.
std::string path_line(std::string_view command, const fs::path& file, const fs::path& beside) {
  const fs::path folder = fs::proximate(fs::absolute(file).parent_path(), fs::absolute(beside).parent_path());
  const std::string name = (folder / file.filename()).lexically_normal().generic_string();
  if (name.ends_with(' ') || std::ranges::any_of(name, [](uint8_t byte) { return byte < ' ' || byte == 0x7f; })) {
    refuse("Ollama cannot read the name {}", quote(name));
  }
  return fmt::format("{} ./{}\n", command, name);
}

bool can_be_written(const fs::path& path, std::string_view from_line) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (!fs::is_regular_file(status)) return status.type() == fs::file_type::not_found;
  const std::string old = read_file_start(path, kMostBytes);
  const std::string_view body = std::string_view(old).substr(old.find('\n') + 1);
  return body.starts_with(from_line) && old == with_checksum(body);
}

}  // namespace

std::optional<fs::path> write_modelfile(const fs::path& gguf, const Tokenizer& tokenizer,
                                        const NoticeCallback& on_notice, const fs::path& base) try {
  const std::string name = gguf.filename().string();
  const std::string from_line =
      base.empty() ? path_line("FROM", gguf, gguf) : path_line("FROM", base, gguf) + path_line("ADAPTER", gguf, gguf);
  const std::array paths{gguf.parent_path() / "Modelfile", gguf.parent_path() / (name + ".Modelfile")};
  const auto* path = std::ranges::find_if(paths, [&](const fs::path& each) { return can_be_written(each, from_line); });
  if (path == paths.end()) refuse("{} and {} are taken", quote_path(paths[0]), quote_path(paths[1]));

  const std::string chat = tokenizer.chat_template() ? chat_lines(tokenizer) : "";
  write_file(*path, with_checksum(from_line + chat + sampling_lines(sampling_defaults(tokenizer))));
  if (tokenizer.chat_template() && chat.empty()) {
    notify(on_notice,
           "{} has no TEMPLATE, since whelp cannot put this model's in Go's syntax; add one to chat in Ollama",
           quote_path(*path));
  }
  return *path;
} catch (const InputError& error) {
  notify(on_notice, "no Modelfile was written: {}", error);
  return std::nullopt;
}

}  // namespace whelp
