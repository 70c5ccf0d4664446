#include "data/batches/split.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"

namespace whelp {
namespace {

void check_text(std::string_view split, int64_t tokens, int64_t context, const Phrase& remedy) {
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

std::vector<uint64_t> distinct_rows(std::span<const uint64_t> hashes) {
  std::vector<uint64_t> sorted(hashes.begin(), hashes.end());
  std::ranges::sort(sorted);
  sorted.erase(std::ranges::unique(sorted).begin(), sorted.end());
  return sorted;
}

std::vector<bool> held_out_rows(std::span<const uint64_t> hashes, double validation_fraction) {
  const int64_t parts = share_parts(validation_fraction);
  std::vector<bool> held(hashes.size());
  if (parts == 0) return held;
  const std::vector<uint64_t> rows = distinct_rows(hashes);
  if (std::ssize(rows) * parts < kShareParts || rows.size() < 2) return held;
  // By chance a few rows may all fall on one side.
  const uint64_t share = std::numeric_limits<uint64_t>::max() / kShareParts * static_cast<uint64_t>(parts);
  const uint64_t bound = std::clamp(share, rows[1], rows.back());
  for (size_t row = 0; row < hashes.size(); ++row) held[row] = hashes[row] < bound;
  return held;
}

std::vector<bool> copied_rows(std::span<const uint64_t> validation, std::span<const uint64_t> training) {
  const std::vector<uint64_t> trained = distinct_rows(training);
  std::vector<bool> copied;
  for (const uint64_t hash : validation) copied.push_back(std::ranges::binary_search(trained, hash));
  return copied;
}

void check_training_text(const TokenChain& tokens, int64_t context) {
  check_text("training", tokens.size(), context, "give more text or a smaller " + option("context"));
}

void check_validation_text(const TokenChain& tokens, int64_t context) {
  check_text("validation", tokens.size(), context,
             phrase("give more text, a smaller {}, or more to validate on with {}", option("context"), option("val")));
}

}  // namespace whelp
