#include "train/run/unlearned_tokens.h"

#include <algorithm>
#include <set>

#include "core/arithmetic.h"
#include "models/trainable_tokens.h"
#include "weights/token_rows.h"

namespace whelp {
namespace {

constexpr int64_t kMostTokensScanned = 4 << 20;
constexpr int64_t kMostRowsAveraged = 8192;
/// As a share of a usual row's length. In SmolLM2 135M the two tokens of ChatML lie within 0.02 of another row before
/// instruction tuning, and 0.12 or more from any after it. Words are 0.3 or more apart.
constexpr double kLeastDistance = 0.05;

void read_row(const TensorView& table, int64_t index, std::span<float> row) {
  convert(table.elements(index * std::ssize(row), std::ssize(row)).bytes.data(), table.type.dtype, row.data(),
          DType::f32, std::ssize(row));
}

struct UsualRow {
  explicit UsualRow(const TensorView& table) : mean(table.type.columns()) {
    const int64_t stride = ceil_div(table.type.rows(), kMostRowsAveraged);
    const auto share = 1 / static_cast<float>(ceil_div(table.type.rows(), stride));
    std::vector<float> row(mean.size());
    for (int64_t index = 0; index < table.type.rows(); index += stride) {
      read_row(table, index, row);
      for (size_t i = 0; i < row.size(); ++i) {
        mean[i] += share * row[i];
        squared_length += share * row[i] * row[i];
      }
    }
  }

  std::vector<float> mean;
  double squared_length = 0;
};

/// Most pairs part within their first few elements.
bool are_within(double squared_distance, std::span<const float> a, std::span<const float> b) {
  for (size_t i = 0; i < a.size() && squared_distance >= 0; ++i) squared_distance -= (a[i] - b[i]) * (a[i] - b[i]);
  return squared_distance >= 0;
}

}  // namespace

std::vector<int32_t> added_tokens_in(const Examples& examples, const Tokenizer& tokenizer) {
  const std::vector<TokenKind> kinds = tokenizer.vocabulary().kinds;
  std::set<int32_t> found;
  const auto note = [&](int32_t token) {
    if (token == kIgnored || token >= std::ssize(kinds)) return;
    if (kinds[token] == TokenKind::kSpecial || kinds[token] == TokenKind::kAdded) found.insert(token);
  };
  int64_t scanned = 0;
  for (int64_t index = 0; index < examples.sequences() && scanned < kMostTokensScanned; ++index) {
    const Batch sequence = examples.evaluation_batch(1, index);
    // What follows the last label is padding, or changes no loss.
    int64_t end = sequence.length;
    while (end > 0 && sequence.targets[end - 1] == kIgnored) --end;
    std::for_each_n(sequence.tokens.begin(), end, note);
    std::for_each_n(sequence.targets.begin(), end, note);
    scanned += sequence.length;
  }
  return {found.begin(), found.end()};
}

std::vector<int32_t> indistinct_rows(const TensorView& table, std::span<const int32_t> tokens) {
  if (tokens.empty()) return {};
  const UsualRow usual(table);
  const HostTensor rows = gather_rows(table, tokens);
  std::set<int32_t> found;
  const auto compare_with = [&](std::span<const float> other, int64_t its_token = -1) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      const std::span own = rows.as<float>().subspan(i * other.size(), other.size());
      if (tokens[i] != its_token && are_within(kLeastDistance * kLeastDistance * usual.squared_length, own, other)) {
        found.insert(tokens[i]);
      }
    }
  };
  std::vector<float> other(table.type.columns());
  compare_with(other);
  compare_with(usual.mean);
  for (int64_t token = 0; token < table.type.rows(); ++token) {
    read_row(table, token, other);
    compare_with(other, token);
  }
  return {found.begin(), found.end()};
}

}  // namespace whelp
