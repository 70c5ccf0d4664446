#include "text/unicode/decoding.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/error.h"
#include "io/ascii.h"
#include "io/messages.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kUtf8 = "utf-8";
constexpr std::string_view kUtf16Le = "utf-16le";
constexpr std::string_view kUtf16Be = "utf-16be";
constexpr std::string_view kWindows1252 = "windows-1252";
constexpr std::string_view kLatin1 = "latin-1";
constexpr std::string_view kUtf32 = "utf-32";

/// Why some bytes are not text, as the end of a sentence about their file.
using Problem = std::optional<std::string>;

std::string_view encoding_named(std::string_view name) {
  std::string key = lower_case(name);
  std::erase_if(key, [](char letter) { return letter == '-' || letter == '_'; });
  if (key == "utf8") return kUtf8;
  if (key == "utf16le") return kUtf16Le;
  if (key == "utf16be") return kUtf16Be;
  if (key == "windows1252" || key == "cp1252") return kWindows1252;
  if (key == "latin1" || key == "iso88591") return kLatin1;
  refuse(
      "unknown encoding {}: --encoding takes utf-8, utf-16le, utf-16be, windows-1252 or latin-1; convert others with: "
      "iconv -f ENCODING -t utf-8 FILE",
      quote(name));
}

struct Marked {
  std::string_view encoding;
  size_t mark_bytes = 0;
};

Marked read_mark(std::string_view bytes, std::string_view unmarked) {
  if (bytes.starts_with("\xef\xbb\xbf")) return {kUtf8, 3};
  if (bytes.starts_with("\xff\xfe\0\0"sv) || bytes.starts_with("\0\0\xfe\xff"sv)) return {kUtf32, 4};
  if (bytes.starts_with("\xff\xfe")) return {kUtf16Le, 2};
  if (bytes.starts_with("\xfe\xff")) return {kUtf16Be, 2};
  return {unmarked.empty() ? kUtf8 : unmarked, 0};
}

Problem check_utf8(std::string_view bytes) {
  const std::optional<size_t> offset = find_invalid_utf8(bytes);
  if (!offset) return std::nullopt;
  return fmt::format(
      "is not valid UTF-8: byte 0x{:02X} at offset {} ({}); name its encoding, as in --encoding windows-1252",
      static_cast<unsigned char>(bytes[*offset]), *offset, line_and_column(bytes, *offset));
}

/// UTF-16 with no mark can pass for UTF-8, but for its zeros.
Problem check_no_zeros(std::string_view bytes) {
  const size_t offset = bytes.find('\0');
  if (offset == std::string_view::npos) return std::nullopt;
  return fmt::format(
      "is not plain text: it has a zero byte at offset {}; if it is UTF-16 give --encoding {}, and to keep the zeros "
      "give --encoding utf-8",
      offset, offset % 2 == 0 ? kUtf16Be : kUtf16Le);
}

Problem convert_utf16(std::string& bytes, const Marked& marked) {
  const size_t high = marked.encoding == kUtf16Be ? 0 : 1;
  const auto unit = [&](size_t offset) -> char32_t {
    return static_cast<unsigned char>(bytes[offset + high]) << 8 | static_cast<unsigned char>(bytes[offset + 1 - high]);
  };
  const auto invalid = [&](std::string_view cause, size_t offset) {
    return fmt::format("is not valid {}: {} at offset {}; save it again as UTF-8", marked.encoding, cause, offset);
  };
  if (bytes.size() % 2 != 0) return invalid("it ends with half a character", bytes.size() - 1);

  std::string text;
  text.reserve(bytes.size() / 2);
  for (size_t offset = marked.mark_bytes; offset < bytes.size(); offset += 2) {
    char32_t code_point = unit(offset);
    if (code_point >= 0xd800 && code_point < 0xe000) {
      const char32_t next = offset + 2 < bytes.size() ? unit(offset + 2) : 0;
      if (code_point >= 0xdc00 || next < 0xdc00 || next >= 0xe000) return invalid("there is a lone surrogate", offset);
      code_point = 0x10000 + ((code_point - 0xd800) << 10) + (next - 0xdc00);
      offset += 2;
    }
    append_utf8(text, code_point);
  }
  bytes = std::move(text);
  return std::nullopt;
}

void convert_single_bytes(std::string& bytes, bool windows) {
  // Windows-1252 differs from Latin-1 in 0x80 … 0x9f alone. Its five gaps keep their values, as in browsers.
  constexpr std::u32string_view kWindowsRow = U"€\x81‚ƒ„…†‡ˆ‰Š‹Œ\x8dŽ\x8f\x90‘’“”•–—˜™š›œ\x9džŸ";
  static_assert(kWindowsRow.size() == 32);
  std::string text;
  text.reserve(bytes.size());
  for (const char byte : bytes) {
    const char32_t value = static_cast<unsigned char>(byte);
    append_utf8(text, windows && value >= 0x80 && value < 0xa0 ? kWindowsRow[value - 0x80] : value);
  }
  bytes = std::move(text);
}

Problem convert_to_utf8(std::string& bytes, const Marked& marked) {
  if (marked.encoding == kUtf32) return "is UTF-32; convert it with: iconv -f utf-32 -t utf-8 FILE";
  if (marked.encoding == kUtf16Le || marked.encoding == kUtf16Be) return convert_utf16(bytes, marked);
  if (marked.encoding != kUtf8) {
    convert_single_bytes(bytes, marked.encoding == kWindows1252);
    return std::nullopt;
  }
  Problem problem = check_utf8(bytes);
  if (!problem) bytes.erase(0, marked.mark_bytes);
  return problem;
}

/// Turns "\r\n" and a lone "\r" into "\n". Says whether there were any.
bool unify_line_ends(std::string& text) {
  size_t kept = text.find('\r');
  if (kept == std::string::npos) return false;
  for (size_t i = kept; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] == '\n') continue;
    text[kept++] = text[i] == '\r' ? '\n' : text[i];
  }
  text.resize(kept);
  return true;
}

}  // namespace

size_t mark_length(std::string_view start) { return read_mark(start, {}).mark_bytes; }

TextDecoder::TextDecoder(const TextOptions& options)
    : encoding_(options.encoding.empty() ? "" : encoding_named(options.encoding)), raw_(options.raw) {
  if (raw_ && !encoding_.empty()) refuse("--raw takes the bytes as they are, so it cannot go with --encoding");
}

TextChanges TextDecoder::decode(std::string& bytes, std::string_view source) const {
  if (raw_) {
    if (const Problem problem = check_utf8(bytes)) refuse("{} {}, in place of --raw", source, *problem);
    return {};
  }
  const Marked marked = read_mark(bytes, encoding_);
  Problem problem = encoding_.empty() && marked.mark_bytes == 0 ? check_no_zeros(bytes) : std::nullopt;
  if (!problem) problem = convert_to_utf8(bytes, marked);
  if (problem) refuse("{} {}", source, *problem);
  return {.converted_from = marked.encoding == kUtf8 ? "" : marked.encoding,
          .byte_order_mark = marked.mark_bytes > 0,
          .line_ends = unify_line_ends(bytes)};
}

bool TextDecoder::looks_binary(std::string_view start) const {
  const Marked marked = read_mark(start, encoding_);
  if (marked.mark_bytes > 0) return false;
  if (marked.encoding != kUtf16Le && marked.encoding != kUtf16Be) return start.find('\0') != std::string_view::npos;
  for (size_t offset = 0; offset + 1 < start.size(); offset += 2) {
    if (start[offset] == 0 && start[offset + 1] == 0) return true;
  }
  return false;
}

}  // namespace whelp
