#include "data/batches/packing.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/random.h"

namespace whelp {
namespace {

/// Where a shuffle of 0 … count − 1 puts `index`, with no table: a Feistel network, repeated until it lands in range.
int64_t shuffled(int64_t index, int64_t count, const Random& key) {
  constexpr uint64_t kRounds = 6;
  const int half_bits = (static_cast<int>(std::bit_width(static_cast<uint64_t>(count))) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  while (true) {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t low = value & mask;
      value = low << half_bits | (((value >> half_bits) + key.fork(low * kRounds + round).bits()) & mask);
    }
    if (std::cmp_less(value, count)) return static_cast<int64_t>(value);
  }
}

/// The sequence of each piece: the fullest that has room. The pieces come longest first.
std::vector<uint32_t> best_fit(std::span<const Piece> pieces, const SequenceLayout& layout) {
  std::vector<uint32_t> homes;
  homes.reserve(pieces.size());
  std::map<int64_t, std::vector<uint32_t>> by_room;
  uint32_t sequences = 0;
  for (const Piece& piece : pieces) {
    int64_t room = layout.context;
    if (const auto fullest = by_room.lower_bound(piece.length); fullest == by_room.end()) {
      homes.push_back(sequences++);
    } else {
      room = fullest->first;
      homes.push_back(fullest->second.back());
      fullest->second.pop_back();
      if (fullest->second.empty()) by_room.erase(fullest);
    }
    if (layout.pack && room > piece.length) by_room[room - piece.length].push_back(homes.back());
  }
  return homes;
}

class PackedRows : public Examples {
 public:
  PackedRows(Prepared rows, std::vector<Piece> pieces, const SequenceLayout& layout)
      : rows_(std::move(rows)), pieces_(std::move(pieces)), length_(layout.context), packed_(layout.pack) {
    if (pieces_.size() > std::numeric_limits<uint32_t>::max()) refuse("there are too many rows: the limit is 2^32");
    std::ranges::sort(pieces_, {}, [](const Piece& piece) { return std::pair(-piece.length, piece.start); });
    for (const Piece& piece : pieces_) {
      tokens_ += piece.length;
      labels_ += piece.labels;
    }
    const std::vector<uint32_t> homes = best_fit(pieces_, layout);
    starts_.resize(std::ranges::max(homes) + 2);
    for (const uint32_t home : homes) ++starts_[home];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    places_.resize(homes.size());
    for (auto piece = static_cast<uint32_t>(homes.size()); piece-- > 0;) places_[--starts_[homes[piece]]] = piece;
  }

  [[nodiscard]] int64_t tokens() const override { return tokens_; }
  [[nodiscard]] int64_t label_count() const override { return labels_; }
  [[nodiscard]] int64_t sequences() const override { return std::ssize(starts_) - 1; }
  [[nodiscard]] bool packed() const override { return packed_; }
  [[nodiscard]] double steps_per_epoch(int64_t batch) const override {
    return static_cast<double>(ceil_div(sequences(), batch));
  }
  [[nodiscard]] double padding(int64_t batch) const override {
    return 1 - static_cast<double>(tokens_) / (steps_per_epoch(batch) * static_cast<double>(batch * length_));
  }

  [[nodiscard]] Batch training_batch(int64_t batch, uint64_t seed, int64_t step) const override {
    const int64_t steps = ceil_div(sequences(), batch);
    const Random epoch = Random(seed).fork("rows").fork(step / steps);
    // The steps share the sequences evenly, so that the last is not left with a few.
    const int64_t first = step % steps * sequences() / steps;
    const int64_t end = (step % steps + 1) * sequences() / steps;
    Batch result = Batch::blank(batch, length_);
    for (int64_t i = first; i < end; ++i) fill(result, i - first, shuffled(i, sequences(), epoch.fork(0)), epoch);
    return result;
  }

  [[nodiscard]] Batch evaluation_batch(int64_t batch, int64_t index) const override {
    Batch result = Batch::blank(batch, length_);
    const int64_t first = index * batch;
    for (int64_t i = first; i < std::min(first + batch, sequences()); ++i) fill(result, i - first, i, std::nullopt);
    return result;
  }

 private:
  /// The piece of the same length that takes this one's place in an epoch.
  [[nodiscard]] const Piece& stand_in(uint32_t piece, const Random& epoch) const {
    const int32_t length = pieces_[piece].length;
    const auto alike = std::ranges::equal_range(pieces_, length, std::greater(), &Piece::length);
    return alike[shuffled(piece - (alike.begin() - pieces_.begin()), std::ssize(alike), epoch.fork(length))];
  }

  void fill(Batch& batch, int64_t slot, int64_t sequence, const std::optional<Random>& epoch) const {
    int64_t at = slot * length_;
    for (uint32_t place = starts_[sequence]; place < starts_[sequence + 1]; ++place) {
      const Piece& piece = epoch ? stand_in(places_[place], *epoch) : pieces_[places_[place]];
      write_piece(batch, at, piece);
      at += piece.length;
    }
    // Padding is a document of its own, and is told from text by its targets alone.
    if (packed_) std::iota(batch.positions.begin() + at, batch.positions.begin() + (slot + 1) * length_, 0);
  }

  void write_piece(Batch& batch, int64_t at, const Piece& piece) const {
    std::vector<int32_t> ids(piece.length + 1);
    rows_.tokens.copy(piece.start, ids);
    const std::span<const int64_t> bounds = rows_.answers;
    auto passed = static_cast<size_t>(std::ranges::upper_bound(bounds, piece.start) - bounds.begin());
    for (int32_t i = 0; i < piece.length; ++i) {
      while (passed < bounds.size() && bounds[passed] <= piece.start + i + 1) ++passed;
      batch.tokens[at + i] = ids[i];
      batch.positions[at + i] = i;
      batch.lengths[at + i] = piece.length;
      if (passed % 2 == 1) batch.targets[at + i] = ids[i + 1];
    }
  }

  Prepared rows_;
  /// Longest first.
  std::vector<Piece> pieces_;
  /// The pieces of sequence s are places_[starts_[s] … starts_[s + 1] − 1].
  std::vector<uint32_t> starts_;
  std::vector<uint32_t> places_;
  int64_t length_;
  bool packed_;
  int64_t tokens_ = 0;
  int64_t labels_ = 0;
};

}  // namespace

std::unique_ptr<Examples> pack(const Prepared& rows, std::vector<Piece> pieces, const SequenceLayout& layout) {
  return std::make_unique<PackedRows>(rows, std::move(pieces), layout);
}

}  // namespace whelp
