#include "backends/reference/kernels.h"
#include "backends/reference/softmax.h"

namespace whelp::reference {
namespace {

/// One head of one token.
struct Query {
  int64_t token;
  int head;
  HeadSizes sizes;
  int64_t size = sizes.head_size;
  /// The head's first column among the queries, and the first of its keys and of its values in a row of qkv.
  int64_t column = head * size;
  int64_t kv_column = sizes.width() + sizes.kv_column(head);
  int64_t value_column = kv_column + sizes.kv_width();
  double scale = 1 / std::sqrt(static_cast<double>(size));

  /// Its score against a row of `keys`, in which its own start at `start`.
  [[nodiscard]] double score(const Array& qkv, const Array& keys, int64_t row, int64_t start) const {
    double sum = 0;
    for (int64_t d = 0; d < size; ++d) sum += scale * qkv(token, column + d) * keys(row, start + d);
    return sum;
  }

  /// Against the tokens from `first` to its own.
  [[nodiscard]] std::vector<double> scores(const Array& qkv, int64_t first) const {
    std::vector<double> result;
    for (int64_t key = first; key <= token; ++key) result.push_back(score(qkv, qkv, key, kv_column));
    return result;
  }
};

/// The first token that `token` sees.
int64_t first_seen(const op::Attention& attention, int64_t token, const Array& positions) {
  const auto t = static_cast<int32_t>(token % attention.length);
  return token - t + attention.first_key(t, positions ? static_cast<int32_t>(positions[token]) : t);
}

}  // namespace

void run(const op::Attention& attention, const Instruction& call) {
  using Op = op::Attention;
  const auto& [heads, length, dropout, group, window] = attention;
  const Array qkv = load(call.inputs[Op::kQkv]);
  const Array positions = load(call.inputs[Op::kPositions]);
  Array y(call.outputs[Op::kY]);
  Array log_sums(call.outputs[Op::kLogSums]);
  const HeadSizes sizes(attention, call);

  for (int64_t token = 0; token < y.rows; ++token) {
    for (int head = 0; head < heads; ++head) {
      const Query query{token, head, sizes};
      const int64_t first = first_seen(attention, token, positions);
      std::vector<double> p = query.scores(qkv, first);
      log_sums(token / length * heads + head, token % length) = softmax(p);
      for (int64_t key = first; key <= token; ++key) {
        const double kept = p[key - first] * dropout_factor(dropout, call.inputs[Op::kKey], token, head, key % length);
        for (int64_t d = 0; d < query.size; ++d) y(token, query.column + d) += kept * qkv(key, query.value_column + d);
      }
    }
  }
  store(y, call.outputs[Op::kY]);
  store(log_sums, call.outputs[Op::kLogSums]);
}

void run(const op::AttentionGrad& grad, const Instruction& call) {
  using Op = op::AttentionGrad;
  const auto& [heads, length, dropout, group, window] = grad.attention;
  const Array qkv = load(call.inputs[Op::kQkv]);
  const Array positions = load(call.inputs[Op::kPositions]);
  const Array dy = load(call.inputs[Op::kDy]);
  Array dqkv(call.outputs[0]);
  const HeadSizes sizes(grad.attention, call);

  for (int64_t token = 0; token < dy.rows; ++token) {
    for (int head = 0; head < heads; ++head) {
      const Query query{token, head, sizes};
      const int64_t first = first_seen(grad.attention, token, positions);
      std::vector<double> p = query.scores(qkv, first);
      softmax(p);

      std::vector<double> dp(p.size());
      double mean_dp = 0;
      for (int64_t key = first; key <= token; ++key) {
        const double factor = dropout_factor(dropout, call.inputs[Op::kKey], token, head, key % length);
        for (int64_t d = 0; d < query.size; ++d) {
          dp[key - first] += factor * dy(token, query.column + d) * qkv(key, query.value_column + d);
          dqkv(key, query.value_column + d) += factor * p[key - first] * dy(token, query.column + d);
        }
        mean_dp += p[key - first] * dp[key - first];
      }
      for (int64_t key = first; key <= token; ++key) {
        const double dscore = query.scale * p[key - first] * (dp[key - first] - mean_dp);
        for (int64_t d = 0; d < query.size; ++d) {
          dqkv(token, query.column + d) += dscore * qkv(key, query.kv_column + d);
          dqkv(key, query.kv_column + d) += dscore * qkv(token, query.column + d);
        }
      }
    }
  }
  store(dqkv, call.outputs[0]);
}

void run(const op::CachedAttention& attention, const Instruction& call) {
  using Op = op::CachedAttention;
  const Array qkv = load(call.inputs[Op::kQkv]);
  const Array positions = load(call.inputs[Op::kPositions]);
  const Array tables = load(call.inputs[Op::kBlockTables]);
  Array pool = load(call.inputs[Op::kPool]);
  Array y(call.outputs[0]);
  const int64_t width = y.columns;

  const auto row_of = [&](int64_t token, int64_t position) {
    const double block = tables(token / (y.rows / tables.rows), position / Op::kBlockTokens);
    return static_cast<int64_t>(block) * Op::kBlockTokens + position % Op::kBlockTokens;
  };
  const auto for_each_token = [&](auto visit) {
    for (int64_t token = 0; token < y.rows; ++token) {
      const auto position = static_cast<int32_t>(positions[token]);
      if (position < 0 || position / Op::kBlockTokens >= tables.columns) continue;
      if (const int64_t row = row_of(token, position); row >= 0 && row < pool.rows) visit(token, position);
    }
  };
  for_each_token([&](int64_t token, int32_t position) {
    for (int64_t c = 0; c < pool.columns; ++c) pool(row_of(token, position), c) = qkv(token, width + c);
  });
  for_each_token([&](int64_t token, int32_t position) {
    const int64_t first = attention.first_key(position);
    for (int head = 0; head < attention.heads; ++head) {
      const Query query{token, head, {attention, call}};
      std::vector<double> p;
      for (int64_t key = first; key <= position; ++key) {
        p.push_back(query.score(qkv, pool, row_of(token, key), query.kv_column - width));
      }
      softmax(p);
      for (int64_t key = first; key <= position; ++key) {
        const int64_t row = row_of(token, key);
        for (int64_t d = 0; d < query.size; ++d) {
          y(token, query.column + d) += p[key - first] * pool(row, query.value_column - width + d);
        }
      }
    }
  });
  store(pool, call.inputs[Op::kPool]);
  store(y, call.outputs[0]);
}

}  // namespace whelp::reference
