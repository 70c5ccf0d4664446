#include "text/tokenizer.h"

#include <fmt/format.h>

#include "io/messages.h"
#include "text/unicode/utf8.h"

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
    : InputError(fmt::format("{}: {}", TextPosition().advance(text.substr(0, offset)), cause_at(text, offset))),
      offset_(offset),
      cause_(cause_at(text, offset)) {}

std::string lost_bytes_notice(int64_t count) {
  return fmt::format("the tokenizer has no token for {} of the text, which the model does not see",
                     counted(count, "byte"));
}

TokenArray Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  TokenArray tokens(size());
  if (options.framed && !options.continues) tokens.append(roles().first);
  append_tokens(text, options, tokens);
  if (options.framed) tokens.append(roles().last);
  return tokens;
}

Encoding Tokenizer::encode_spans(std::span<const TextSpan> spans, const EncodeOptions& options) const {
  std::string text;
  std::vector<Range> literals;
  for (const TextSpan& span : spans) {
    if (span.literal && !span.text.empty()) literals.emplace_back(text.size(), text.size() + span.text.size());
    text += span.text;
  }
  Encoding encoding;
  if (options.framed && !options.continues) encoding.ids = roles().first;
  encoding.offsets.resize(encoding.ids.size(), 0);
  append_located(text, literals, options, encoding);
  if (options.framed) encoding.ids.insert(encoding.ids.end(), roles().last.begin(), roles().last.end());
  encoding.offsets.resize(encoding.ids.size(), text.size());
  return encoding;
}

void Tokenizer::append_located(std::string_view text, std::span<const Range> /*literals*/, const EncodeOptions& options,
                               Encoding& encoding) const {
  TokenArray tokens(size());
  append_tokens(text, options, tokens);
  size_t offset = 0;
  for (const int32_t id : tokens.span().ids()) {
    encoding.ids.push_back(id);
    encoding.offsets.push_back(offset);
    offset += bytes(id).size();
  }
}

}  // namespace whelp
