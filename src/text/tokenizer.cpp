#include "text/tokenizer.h"

#include <fmt/format.h>

#include "formats/messages.h"
#include "text/utf8.h"

namespace whelp {
namespace {

std::string cause_at(std::string_view text, size_t offset) {
  const auto [code_point, length] = first_character(text.substr(offset));
  if (length == 0) return fmt::format("byte 0x{:02X} is not valid UTF-8", static_cast<unsigned char>(text[offset]));
  return fmt::format("{} (U+{:04X}) is not in the model's vocabulary", quote(text.substr(offset, length)),
                     uint32_t{code_point});
}

}  // namespace

UnknownText::UnknownText(std::string_view text, size_t offset)
    : InputError(fmt::format("{}: {}", line_and_column(text, offset), cause_at(text, offset))),
      offset_(offset),
      cause_(cause_at(text, offset)) {}

}  // namespace whelp
