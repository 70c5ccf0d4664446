#include "data/batches/batch.h"

#include <algorithm>
#include <span>

namespace whelp {

Batch Batch::blank(int64_t sequences, int64_t length) {
  const int64_t size = sequences * length;
  Batch batch{length, std::vector<int32_t>(size), std::vector<int32_t>(size), std::vector<int32_t>(size, kIgnored)};
  for (int64_t i = 0; i < size; ++i) batch.positions[i] = static_cast<int32_t>(i % length);
  batch.lengths.assign(size, static_cast<int32_t>(length));
  return batch;
}

void Batch::set_length(int64_t sequence, int64_t document_length) {
  std::fill_n(lengths.begin() + sequence * length, length, static_cast<int32_t>(document_length));
}

int64_t Batch::label_count() const { return std::ssize(targets) - std::ranges::count(targets, kIgnored); }

int64_t Batch::text_length(int64_t sequence) const {
  const std::span own = std::span(targets).subspan(sequence * length, length);
  return own.rend() - std::find_if(own.rbegin(), own.rend(), [](int32_t id) { return id != kIgnored; });
}

int64_t Batch::text_tokens() const {
  int64_t count = 0;
  for (int64_t sequence = 0; sequence < sequences(); ++sequence) count += text_length(sequence);
  return count;
}

Batch Batch::slice(int64_t first, int64_t count) const {
  Batch part = blank(count, length);
  const int64_t start = std::min(first, sequences()) * length;
  const int64_t size = std::min(count * length, std::ssize(tokens) - start);
  for (const auto field : kFields) {
    std::copy_n((this->*field).begin() + start, size, (part.*field).begin());
  }
  return part;
}

Batch Batch::chunk(int64_t first, int64_t count) const {
  Batch part = blank(sequences(), count);
  const int64_t size = std::min(count, length - first);
  for (const auto field : kFields) {
    for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
      std::copy_n((this->*field).begin() + sequence * length + first, size, (part.*field).begin() + sequence * count);
    }
  }
  return part;
}

}  // namespace whelp
