#include "api/bench/chats.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "core/random.h"
#include "data/batches/packing.h"

namespace whelp {
namespace {

constexpr double kMeanLength = 512;
constexpr float kLogDeviation = 0.6F;
constexpr double kPromptShare = 0.3;
/// Enough rows to pack as tightly as a data set's do.
constexpr int64_t kEpochTokens = 1 << 19;

int64_t uneven_length(const Random& random) {
  float log_ratio = 0;
  random.fill_normal({&log_ratio, 1}, -kLogDeviation * kLogDeviation / 2, kLogDeviation);
  return std::max<int64_t>(std::llround(kMeanLength * std::exp(log_ratio)), 1);
}

/// All its sequences, shuffled. They fill one step at least.
Batch random_epoch(const Settings& settings, int64_t vocabulary, int64_t row_length) {
  Random random(settings.seed);
  TokenArray tokens(vocabulary);
  std::vector<int64_t> answers;
  std::vector<Piece> pieces;
  for (int64_t left = std::max(kEpochTokens, settings.tokens_per_step()); left > 0; left -= pieces.back().length) {
    const int64_t wanted = row_length > 0 ? row_length : uneven_length(random.fork(pieces.size()));
    const auto length = static_cast<int32_t>(std::min(wanted, settings.context));
    const auto prompt = static_cast<int32_t>(kPromptShare * length);
    const int64_t start = tokens.size();
    // The last is only a label.
    for (int32_t i = 0; i <= length; ++i) tokens.push_back(static_cast<int32_t>(random.below(vocabulary)));
    answers.insert(answers.end(), {start + prompt + 1, tokens.size()});
    pieces.push_back({start, length, length - prompt});
  }
  const auto rows = pack({.tokens = tokens.span(), .answers = answers}, std::move(pieces), {settings.context});
  return rows->training_batch(rows->sequences(), settings.seed, 0);
}

}  // namespace

double RandomChats::Counts::keys(int64_t window) const {
  double sum = 0;
  int64_t position = 0;
  for (const double count : tokens_by_position) sum += count * static_cast<double>(std::min(++position, window));
  return sum;
}

RandomChats::RandomChats(const Settings& settings, int64_t vocabulary, int64_t row_length)
    : sequences_per_step_(settings.sequences_per_step()),
      epoch_(random_epoch(settings, vocabulary, row_length)),
      sums_{.tokens_by_position = std::vector<double>(settings.context)} {}

Batch RandomChats::next_batch() {
  const int64_t step = steps_++ % (epoch_.sequences() / sequences_per_step_);
  Batch batch = epoch_.slice(step * sequences_per_step_, sequences_per_step_);
  count(batch);
  return batch;
}

RandomChats::Counts RandomChats::mean_counts() const {
  const auto steps = static_cast<double>(steps_);
  Counts mean{sums_.tokens / steps, sums_.labels / steps, sums_.tokens_by_position};
  for (double& count : mean.tokens_by_position) count /= steps;
  return mean;
}

void RandomChats::count(const Batch& batch) {
  sums_.labels += static_cast<double>(batch.label_count());
  for (int64_t first = 0; first < std::ssize(batch.tokens); first += batch.length) {
    int64_t length = batch.length;
    while (length > 0 && batch.targets[first + length - 1] == kIgnored) --length;
    sums_.tokens += static_cast<double>(length);
    for (const int32_t position : std::span(batch.positions).subspan(first, length))
      ++sums_.tokens_by_position[position];
  }
}

}  // namespace whelp
