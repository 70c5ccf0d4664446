#include "text/streams.h"

namespace whelp {

TokenArray StreamEncoder::push(std::string_view text) {
  pending_ += text;
  if (pending_.size() < next_search_) return TokenArray(tokenizer_->size());
  const size_t cut = tokenizer_->safe_cut(pending_);
  next_search_ = 2 * (pending_.size() - cut);
  return cut == 0 ? TokenArray(tokenizer_->size()) : take(cut, false);
}

TokenArray StreamEncoder::take(size_t bytes, bool last) {
  // A part that continues gets no first tokens, but any framed part would get the last ones.
  const bool opens = options_.framed && !options_.continues;
  EncodeOptions options = options_;
  options.framed = false;

  TokenArray tokens(tokenizer_->size());
  if (opens) tokens.append(tokenizer_->roles().first);
  tokens.append(tokenizer_->encode(std::string_view(pending_).substr(0, bytes), options));
  if (options_.framed && last) tokens.append(tokenizer_->roles().last);

  pending_.erase(0, bytes);
  encoded_bytes_ += bytes;
  options_.continues = true;
  return tokens;
}

std::string Detokenizer::push(int32_t id) {
  std::string_view bytes = tokenizer_->bytes(id);
  if (!bytes.empty() && std::exchange(drops_space_, false) && bytes.front() == ' ') bytes.remove_prefix(1);
  return characters_.push(bytes);
}

}  // namespace whelp
