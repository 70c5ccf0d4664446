#include "data/files/text_reader.h"

#include "core/mentions.h"

namespace whelp {

bool TextReader::next(std::string& text) {
  if (!more_) return false;
  text.clear();
  more_ = bytes_.append_to(text, block_bytes_);
  decoder_.decode(text, input_.name, !more_);
  return true;
}

void TextReader::report(Notes& notes) const {
  const TextChanges& changes = decoder_.changes();
  const std::string& name = input_.name;
  if (!changes.converted_from.empty()) notes.add(name, fmt::format("converted from {}", changes.converted_from));
  if (changes.byte_order_mark) notes.add(name, "dropped the byte-order mark");
  if (changes.line_ends) {
    const bool is_text = input_.format == DataFormat::kText;
    notes.add(name,
              "changed CRLF or CR line ends to LF" + (is_text ? phrase(" ({} keeps them)", option("raw", true)) : ""));
  }
}

}  // namespace whelp
