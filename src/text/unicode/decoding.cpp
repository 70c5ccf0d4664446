#include "text/unicode/decoding.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/ascii.h"
#include "io/messages.h"

namespace whelp {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kUtf8 = "utf-8";
constexpr std::string_view kWindows1252 = "windows-1252";
constexpr std::string_view kLatin1 = "latin-1";

struct Mark {
  std::string_view bytes;
  std::string_view encoding;
};
/// The longest first.
constexpr auto kMarks = std::to_array<Mark>({{"\xff\xfe\0\0"sv, "utf-32le"},
                                             {"\0\0\xfe\xff"sv, "utf-32be"},
                                             {"\xef\xbb\xbf", kUtf8},
                                             {"\xff\xfe", "utf-16le"},
                                             {"\xfe\xff", "utf-16be"}});

Mark mark_of(std::string_view start) {
  const auto* const mark =
      std::ranges::find_if(kMarks, [&](const Mark& each) { return start.starts_with(each.bytes); });
  return mark != kMarks.end() ? *mark : Mark{};
}

std::string squeezed(std::string_view name) {
  std::string key = lower_case(name);
  std::erase_if(key, [](char letter) { return letter == '-' || letter == '_'; });
  return key;
}

/// Null if iconv does not know it. After a slash, a name could ask iconv to drop what is invalid.
std::unique_ptr<void, int (*)(void*)> open_converter(const std::string& encoding) {
  if (encoding.find('/') != std::string::npos) return {nullptr, nullptr};
  void* converter = iconv_open("utf-8", encoding == kLatin1 ? "iso-8859-1" : encoding.c_str());
  return {reinterpret_cast<intptr_t>(converter) != -1 ? converter : nullptr,
          [](void* opened) { return iconv_close(static_cast<iconv_t>(opened)); }};
}

std::string usual_name(std::string_view name) {
  const std::string key = squeezed(name);
  for (const Mark& mark : kMarks) {
    if (key == squeezed(mark.encoding)) return std::string(mark.encoding);
  }
  if (key == "windows1252" || key == "cp1252") return std::string(kWindows1252);
  if (key == "latin1" || key == "iso88591") return std::string(kLatin1);
  // As browsers read it. The standard's own table has a yen sign in place of the backslash.
  if (key == "shiftjis" || key == "sjis") return "cp932";
  if (key == "utf16" || key == "utf32" || key == "ucs2" || key == "ucs4") {
    refuse("name the byte order, as in {}; a file with a byte-order mark needs no {}", option("encoding", "utf-16le"),
           option("encoding"));
  }
  std::string spelled = lower_case(name);
  std::ranges::replace(spelled, '_', '-');
  if (!open_converter(spelled)) {
    refuse("unknown encoding {}: {} takes iconv's names, such as utf-8, utf-16le, windows-1252 or gb18030", quote(name),
           option("encoding"));
  }
  return spelled;
}

}  // namespace

TextDecoder::TextDecoder(const TextOptions& options)
    : encoding_(options.encoding.empty() ? "" : usual_name(options.encoding)), raw_(options.raw) {
  if (raw_ && !encoding_.empty()) {
    refuse("{} takes the bytes as they are, so it cannot go with {}", option("raw", true), option("encoding"));
  }
}

void TextDecoder::decode(std::string& bytes, std::string_view source, bool is_last) {
  bytes.insert(0, std::exchange(held_, {}));
  if (!has_started_ && !is_last && bytes.size() < kMarks[0].bytes.size()) return held_.swap(bytes);
  if (!std::exchange(has_started_, true) && !raw_) start(bytes);

  offset_ += std::ssize(bytes);
  const bool is_text = converter_ ? convert(bytes, is_last) : check_utf8(bytes, is_last);
  offset_ -= std::ssize(held_);
  if (!raw_) unify_line_ends(bytes);
  position_.advance(bytes);
  if (!is_text) refuse_held(source);
}

void TextDecoder::start(std::string& bytes) {
  if (const Mark mark = mark_of(bytes); !mark.bytes.empty()) {
    encoding_ = mark.encoding;
    changes_.byte_order_mark = true;
    offset_ = std::ssize(mark.bytes);
    bytes.erase(0, mark.bytes.size());
  }
  if (encoding_.empty() || encoding_ == kUtf8) return;
  converter_ = open_converter(encoding_);
  if (!converter_) fail("iconv cannot convert from {}", encoding_);
  changes_.converted_from = encoding_;
}

bool TextDecoder::check_utf8(std::string& bytes, bool is_last) {
  const std::string_view whole(bytes.data(), is_last ? bytes.size() : last_character_start(bytes));
  // UTF-16 with no mark can pass for UTF-8, but for its zeros.
  size_t end = encoding_.empty() && !raw_ ? whole.find('\0') : std::string::npos;
  if (end == std::string::npos) end = find_invalid_utf8(whole).value_or(whole.size());
  held_ = bytes.substr(end);
  bytes.resize(end);
  return end == whole.size();
}

bool TextDecoder::convert(std::string& bytes, bool is_last) {
  std::string text;
  // Gives errno. With no input, it lets out a letter that was waiting for its accent.
  const auto run = [&](char** input, size_t* left) {
    std::array<char, 4096> block;  // NOLINT(*-member-init): iconv fills it
    char* end = block.data();
    size_t room = block.size();
    const int error = iconv(static_cast<iconv_t>(converter_.get()), input, left, &end, &room) == SIZE_MAX ? errno : 0;
    text.append(block.data(), end);
    return error;
  };
  char* input = bytes.data();
  int error = 0;
  size_t left = bytes.size();
  while (left > 0 && (error == 0 || error == E2BIG)) {
    error = run(&input, &left);
    if (error != EILSEQ || encoding_ != kWindows1252) continue;
    // Its five gaps keep their values, as in browsers.
    append_utf8(text, static_cast<unsigned char>(*input++));
    --left;
    error = 0;
  }
  if (is_last) run(nullptr, nullptr);
  held_.assign(input, left);
  bytes = std::move(text);
  return left == 0 || (error == EINVAL && !is_last);
}

void TextDecoder::unify_line_ends(std::string& text) {
  if (text.empty()) return;
  if (std::exchange(is_after_carriage_return_, text.back() == '\r') && text[0] == '\n') text.erase(0, 1);
  size_t kept = text.find('\r');
  if (kept == std::string::npos) return;
  for (size_t i = kept; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] == '\n') continue;
    text[kept++] = text[i] == '\r' ? '\n' : text[i];
  }
  text.resize(kept);
  changes_.line_ends = true;
}

void TextDecoder::refuse_held(std::string_view source) const {
  const auto byte = static_cast<unsigned char>(held_[0]);
  if (converter_) {
    refuse("{} is not valid {}: there is no whole character at offset {} ({}); save it again as UTF-8", source,
           encoding_, offset_, position_);
  }
  if (byte == 0) {
    refuse(
        "{} is not plain text: it has a zero byte at offset {} ({}); if it is UTF-16 give {}, and to keep the zeros "
        "give {}",
        source, offset_, position_, option("encoding", offset_ % 2 == 0 ? "utf-16be" : "utf-16le"),
        option("encoding", "utf-8"));
  }
  refuse("{} is not valid UTF-8: byte 0x{:02X} at offset {} ({}); name its encoding, as in {}{}", source, byte, offset_,
         position_, option("encoding", kWindows1252), raw_ ? ", in place of " + option("raw", true) : "");
}

bool TextDecoder::looks_binary(std::string_view start) const {
  if (!mark_of(start).bytes.empty()) return false;
  const size_t unit = encoding_.starts_with("utf-32") ? 4 : (encoding_.starts_with("utf-16") ? 2 : 1);
  const std::string zero(unit, '\0');
  size_t at = start.find(zero);
  while (at != std::string_view::npos && at % unit != 0) at = start.find(zero, at + 1);
  return at != std::string_view::npos;
}

}  // namespace whelp
