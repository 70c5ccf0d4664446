#include "data/split.h"

#include <cmath>

#include "core/error.h"
#include "formats/messages.h"

namespace whelp {

Split split_tokens(TokenSpan tokens, double validation_fraction) {
  if (!(validation_fraction > 0 && validation_fraction < 1)) {
    refuse("the validation fraction must be above 0 and below 1, not {}", validation_fraction);
  }
  constexpr int64_t kParts = 1'000'000;
  const int64_t cut = tokens.size() * (kParts - std::llround(validation_fraction * kParts)) / kParts;
  return {tokens.subspan(0, cut), tokens.subspan(cut, tokens.size() - cut)};
}

void check_split(const Split& split, int64_t context) {
  const auto check = [&](std::string_view name, TokenSpan tokens, std::string_view remedy) {
    if (tokens.size() > context) return;
    refuse("the {} split has {}, but a context of {} needs at least {}; {}", name, counted(tokens.size(), "token"),
           context, context + 1, remedy);
  };
  check("training", split.training, "give more text or a smaller --context");
  check("validation", split.validation, "give more text, a smaller --context, or more to validate on with --val");
}

std::string fingerprint(TokenSpan tokens) {
  // Each round is one-to-one, so texts that differ in one token never agree.
  auto hash = static_cast<uint64_t>(tokens.size());
  for (int64_t i = 0, size = tokens.size(); i < size; ++i) {
    hash = (hash + static_cast<uint64_t>(tokens[i]) + 1) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace whelp
