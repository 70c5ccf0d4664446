#include "data/files/text_reader.h"

#include <algorithm>
#include <functional>

#include "core/error.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

constexpr size_t kLongestMark = 4;

}  // namespace

void TextPosition::advance(std::string_view text) {
  if (const size_t last = text.rfind('\n'); last != std::string_view::npos) {
    for (size_t at = text.find('\n'); at <= last; at = text.find('\n', at + 1)) ++line;
    column = 1;
    text.remove_prefix(last + 1);
  }
  column += std::ranges::count_if(text, std::not_fn(continues_character));
}

TextReader::TextReader(const Input& input, const TextOptions& options, size_t block_bytes)
    : input_(input), options_(options), decoder_(options), block_bytes_(block_bytes), bytes_(input) {
  bytes_.append_to(unread_, kLongestMark);
  if (!options.raw) read_mark();
}

void TextReader::read_mark() {
  const size_t mark = mark_length(unread_);
  lead_ = unread_.substr(0, mark) + "  ";
  unread_.erase(0, mark);
  offset_ = static_cast<int64_t>(mark);
  std::string decoded = lead_;
  changes_ = decoder_.decode(decoded, input_.name);
  decoded_lead_bytes_ = decoded.size();
}

size_t TextReader::whole_characters() const {
  if (!changes_.converted_from.starts_with("utf-16")) {
    const size_t end = last_character_start(unread_);
    return end > 0 && unread_[end - 1] == '\r' && unread_[end] == '\n' ? end - 1 : end;
  }
  const size_t end = unread_.size() / 2 * 2;
  if (end == 0) return 0;
  const bool big = changes_.converted_from.ends_with("be");
  const auto high = static_cast<unsigned char>(unread_[end - (big ? 2 : 1)]);
  const bool goes_on = (high & 0xfc) == 0xd8 || (high == 0 && unread_[end - (big ? 1 : 2)] == '\r');
  return goes_on ? end - 2 : end;
}

bool TextReader::next(std::string& text) {
  if (!more_) return false;
  more_ = bytes_.append_to(unread_, block_bytes_);
  const std::string_view block(unread_.data(), more_ ? whole_characters() : unread_.size());
  text.assign(lead_).append(block);
  try {
    changes_.line_ends = decoder_.decode(text, input_.name).line_ends || changes_.line_ends;
  } catch (const InputError&) {
    refuse_block(block);
  }
  text.erase(0, decoded_lead_bytes_);
  position_.advance(text);
  offset_ += std::ssize(block);
  unread_.erase(0, block.size());
  return true;
}

void TextReader::refuse_block(std::string_view bytes) const {
  const size_t mark = mark_length(lead_);
  std::string again = lead_.substr(0, mark).append(bytes);
  if (offset_ == static_cast<int64_t>(mark)) decoder_.decode(again, input_.name);

  // The decoder counts from the start of what it is given, so a later block needs words of its own.
  if (!changes_.converted_from.empty()) {
    refuse("{} is not valid {}: it has half a character between offsets {} and {}; save it again as UTF-8", input_.name,
           changes_.converted_from, offset_, offset_ + std::ssize(bytes));
  }
  const std::optional<size_t> invalid = find_invalid_utf8(bytes);
  const size_t at = invalid.value_or(bytes.find('\0'));
  TextPosition position = position_;
  position.advance(bytes.substr(0, at));
  refuse("{} is not {}: byte 0x{:02X} at offset {} (line {}, column {}); {}{}", input_.name,
         invalid ? "valid UTF-8" : "plain text", static_cast<unsigned char>(bytes.at(at)), offset_ + at, position.line,
         position.column,
         invalid ? "name its encoding, as in --encoding windows-1252" : "to keep the zeros give --encoding utf-8",
         options_.raw ? ", in place of --raw" : "");
}

void TextReader::report(Notes& notes) const {
  const std::string& name = input_.name;
  if (!changes_.converted_from.empty()) notes.add(name, fmt::format("converted from {}", changes_.converted_from));
  if (changes_.byte_order_mark) notes.add(name, "dropped the byte-order mark");
  if (changes_.line_ends) {
    const bool is_text = input_.format == DataFormat::kText;
    notes.add(name, fmt::format("changed CRLF or CR line ends to LF{}", is_text ? " (--raw keeps them)" : ""));
  }
}

}  // namespace whelp
