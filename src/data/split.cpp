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

/// Each round is one-to-one, so texts that differ in one token never agree.
uint64_t mixed(uint64_t hash, int64_t value) {
  hash = (hash + static_cast<uint64_t>(value) + 1) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32);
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

std::string fingerprint(const TokenChain& tokens, const std::function<void()>& between_blocks) {
  auto hash = static_cast<uint64_t>(tokens.size());
  tokens.scan([&](TokenSpan block) {
    if (between_blocks) between_blocks();
    uint64_t running = hash;
    for (int64_t i = 0, size = block.size(); i < size; ++i) running = mixed(running, block[i]);
    hash = running;
  });
  return fmt::format("{:016x}", hash);
}

std::string rows_fingerprint(const Prepared& rows) {
  uint64_t hash = rows.row_ends.size();
  for (const int64_t end : rows.row_ends) hash = mixed(hash, end);
  for (const int64_t bound : rows.answers) hash = mixed(hash, bound);
  return fmt::format("{:016x}", hash);
}

}  // namespace whelp
