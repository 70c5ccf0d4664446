#include "data/batches/batch.h"

#include <algorithm>

namespace whelp {

Batch Batch::blank(int64_t sequences, int64_t length) {
  const int64_t size = sequences * length;
  Batch batch{length, std::vector<int32_t>(size), std::vector<int32_t>(size), std::vector<int32_t>(size, kIgnored)};
  for (int64_t i = 0; i < size; ++i) batch.positions[i] = static_cast<int32_t>(i % length);
  return batch;
}

int64_t Batch::label_count() const { return std::ssize(targets) - std::ranges::count(targets, kIgnored); }

Batch Batch::slice(int64_t first, int64_t count) const {
  Batch part = blank(count, length);
  const int64_t start = std::min(first, sequences()) * length;
  const int64_t size = std::min(count * length, std::ssize(tokens) - start);
  for (const auto field : {&Batch::tokens, &Batch::positions, &Batch::targets}) {
    std::copy_n((this->*field).begin() + start, size, (part.*field).begin());
  }
  return part;
}

Batch Batch::chunk(int64_t first, int64_t count) const {
  Batch part = blank(sequences(), count);
  for (const auto field : {&Batch::tokens, &Batch::positions, &Batch::targets}) {
    for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
      std::copy_n((this->*field).begin() + sequence * length + first, count, (part.*field).begin() + sequence * count);
    }
  }
  return part;
}

}  // namespace whelp
