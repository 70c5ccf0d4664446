#include "console.h"

#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <system_error>

#include "spelling.h"
#include "system.h"
#include "whelp/error.h"

namespace whelp::app {
namespace {

bool put(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
}

}  // namespace

bool print_result(std::string_view text) {
  if (put(stdout, is_terminal(stdout) ? harmless(text) : std::string(text))) return true;
  if (errno == EPIPE) return false;
  throw Error("cannot write to standard output: " + std::generic_category().message(errno));
}

bool print_json(const nlohmann::ordered_json& object) {
  return print_result(object.dump(-1, ' ', true, nlohmann::ordered_json::error_handler_t::replace) + '\n');
}

void print_line(std::string_view text) { put(stderr, harmless(text) + '\n'); }
void print_notice(const Phrase& message) { print_line("note: " + spelled(message)); }
void print_error(const Phrase& message) { print_line("error: " + spelled(message)); }
void print_prompt(std::string_view text) { put(stderr, harmless(text)); }

void print_example(std::FILE* stream, std::span<const ExampleLine> lines) {
  const bool colour = takes_colour(stream);
  for (const auto& [text, learned] : lines) {
    std::string shown = harmless(text);
    if (shown.ends_with('\n')) shown.replace(shown.size() - 1, 1, "↵");
    shown = fmt::format("  {:<7} | {}", learned ? "learned" : "masked", shown);
    put(stream, colour ? fmt::format("\x1b[{}m{}\x1b[0m\n", learned ? "32" : "2", shown) : shown + '\n');
  }
}

std::string harmless(std::string_view text) {
  const auto byte = [&](size_t index) { return index < text.size() ? static_cast<unsigned char>(text[index]) : 0; };
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    if (byte(i) < 0x20 && text[i] != '\n' && text[i] != '\t') {
      shown += {'\xe2', '\x90', static_cast<char>(0x80 + byte(i))};  // its picture, from U+2400 on
    } else if (byte(i) == 0x7f) {
      shown += "␡";
    } else if (byte(i) == 0xc2 && byte(i + 1) >= 0x80 && byte(i + 1) < 0xa0) {
      shown += "�";
      ++i;
    } else {
      shown += text[i];
    }
  }
  return shown;
}

std::string with_commas(int64_t count) { return fmt::to_string(fmt::group_digits(count)); }

std::string abbreviated(double amount) {
  if (amount < 999.5) return fmt::format("{:.0f}", amount);
  return amount < 999'950 ? fmt::format("{:.1f}k", amount / 1e3) : fmt::format("{:.2f}M", amount / 1e6);
}

std::string memory_size(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  return size < 0x1p30 ? fmt::format("{:.2f} MiB", size / 0x1p20) : fmt::format("{:.2f} GiB", size / 0x1p30);
}

}  // namespace whelp::app
