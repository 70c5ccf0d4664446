#include "data/split.h"

#include <cmath>

#include "core/error.h"
#include "formats/messages.h"

namespace whelp {
namespace {

void check_text(std::string_view split, int64_t tokens, int64_t context, std::string_view remedy) {
  if (tokens > context) return;
  refuse("the {} split has {}, but a context of {} needs at least {}; {}", split, counted(tokens, "token"), context,
         context + 1, remedy);
}

}  // namespace

int64_t share_parts(double validation_fraction) {
  if (!(validation_fraction >= 0 && validation_fraction < 1)) {
    refuse("the validation fraction must be at least 0 and below 1, not {}", validation_fraction);
  }
  return std::llround(validation_fraction * kShareParts);
}

Split split_tokens(const TokenChain& tokens, double validation_fraction) {
  const int64_t cut = tokens.size() * (kShareParts - share_parts(validation_fraction)) / kShareParts;
  return {tokens.subspan(0, cut), tokens.subspan(cut, tokens.size() - cut)};
}

void check_training_text(const TokenChain& tokens, int64_t context) {
  check_text("training", tokens.size(), context, "give more text or a smaller --context");
}

void check_validation_text(const TokenChain& tokens, int64_t context) {
  check_text("validation", tokens.size(), context,
             "give more text, a smaller --context, or more to validate on with --val");
}

}  // namespace whelp
