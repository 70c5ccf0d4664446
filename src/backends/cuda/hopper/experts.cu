#include "backends/cuda/elementwise/swiglu.cuh"
#include "backends/cuda/hopper/experts.h"
#include "backends/cuda/hopper/wide_gemm.cuh"

// Bound by the tensor cores. The tokens' rows are gathered on the way in, LoRA's term is one more slice along k, and
// SwiGLU and its gradient are epilogues.

namespace whelp::cuda::hopper {
namespace wide {
namespace {

constexpr int kGate = 0;
constexpr int kUp = 1;
constexpr int kPieces = Consumer::kPiecesOfABox;

constexpr int slices_of(int length) { return (length + kBox - 1) / kBox; }

/// What the three jobs with a row for each slot share. With two parts, a tile is 128 columns of the gate beside the
/// same columns of up.
template <bool kTransposed, int kParts = 1>
struct Grouped {
  struct Tile : SlotTile {
    /// In each part.
    int column;
  };

  struct Product {
    Product(const GroupedMatmul::Product& product, const GroupedMatmul& p) : x(product.x, p.routes) {
      const int64_t k = product.x.columns;
      if (k == 0) return;
      const int64_t rows = kTransposed ? k : p.n / kParts;
      const int64_t columns = kTransposed ? p.n : k;
      const MatrixGrid::Axis experts{p.routes.experts, k * p.n};
      matrices = tensor_map(
          {product.matrices, DType::bf16, columns, {rows, columns}, {kParts, rows * columns}, experts}, kBox);
    }

    __device__ void load(const Tile& tile, Producer& producer) const {
      const Producer::Slots upper(x, tile.first, tile.end);
      const Producer::Slots lower(x, tile.first + kBox, tile.end);
      for (int k = 0; k < x.rows.columns; k += kBox) {
        producer.fill([&] {
#pragma unroll
          for (int box = 0; box < kBBoxes; ++box) {
            const int column = tile.column + box % (kBBoxes / kParts) * kBox;
            const int part = box / (kBBoxes / kParts);
            producer.load(kABoxes + box, matrices,
                          {kTransposed ? column : k, kTransposed ? k : column, part, tile.expert});
          }
          upper.load(producer, 0, k);
          lower.load(producer, 1, k);
        });
      }
    }

    SlotOperand x;
    CUtensorMap matrices{};
  };

  explicit Grouped(const GroupedMatmul& p)
      : first(p.first, p),
        lora(p.lora, p),
        routes(p.routes),
        tiles(p.tiles),
        across(static_cast<int>(tiles_across(p))),
        most_tiles(p.most_tiles()),
        length(static_cast<int>(p.has_lora() ? round_up(p.first.x.columns, kBox) + p.lora.x.columns
                                             : p.first.x.columns)) {}

  __device__ bool locate(int index, Tile& tile) const {
    if (index / across >= most_tiles) return false;
    tile = {tiles[index / across], index % across * (kWideColumns / kParts)};
    return tile.first < tile.end;
  }

  __device__ void load(const Tile& tile, Producer& producer) const {
    first.load(tile, producer);
    lora.load(tile, producer);
  }

  /// A warpgroup that has no slots leaves the tensor cores to the other.
  __device__ bool sits_out(const Tile& tile, Consumer& consumer, int more_stages = 0) const {
    if (__all_sync(kAllLanes, tile.first + consumer.group_top() < tile.end)) return false;
    consumer.skip(slices_of(length) + more_stages);
    return true;
  }

  __device__ void multiply(Consumer& consumer, Consumer::Sums& sums) const {
    consumer.multiply<false, kTransposed>(sums, length);
  }

  /// Of this lane's two rows.
  __device__ static int slot(const Tile& tile, const Consumer& consumer, int half) {
    return tile.first + consumer.top() + 8 * half + lane() / 4;
  }

  __device__ Floats<2> own_weights(const float* weights, const Tile& tile, const Consumer& consumer) const {
    const auto of = [&](int half) { return weights[routes.choices[min(slot(tile, consumer, half), tile.end - 1)]]; };
    return {of(0), of(1)};
  }

  __device__ static void store(const Tile& tile, Consumer& consumer, const SlotResult& result, int box, int part,
                               const Fragments (&pieces)[kPieces]) {
    consumer.store(result, {tile.column + box * kBox, tile.first + consumer.top(), part, 0}, tile.end, pieces);
  }

  Product first, lora;
  Routes routes;
  const SlotTile* tiles;
  int across, most_tiles;
  /// Along k, of both products.
  int length;
};

template <bool kTransposed>
struct Plain : Grouped<kTransposed> {
  __device__ void finish(const typename Plain::Tile& tile, Consumer& consumer) const {
    if (this->sits_out(tile, consumer)) return;
    Consumer::Sums sums;
    this->multiply(consumer, sums);
#pragma unroll
    for (int box = 0; box < kBBoxes; ++box) {
      Fragments pieces[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) pieces[i] = Consumer::rounded(sums, box * kPieces + i);
      this->store(tile, consumer, y, box, 0, pieces);
    }
  }

  SlotResult y;
};

struct SwiGlu : Grouped<false, 2> {
  __device__ void finish(const Tile& tile, Consumer& consumer) const {
    if (sits_out(tile, consumer)) return;
    const Floats<2> own = own_weights(weights, tile, consumer);
    Consumer::Sums sums;
    multiply(consumer, sums);
#pragma unroll
    for (int box = 0; box < kBBoxes / 2; ++box) {
      Fragments gates[kPieces], ups[kPieces], results[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        gates[i] = Consumer::rounded(sums, box * kPieces + i);
        ups[i] = Consumer::rounded(sums, (kBBoxes / 2 + box) * kPieces + i);
      }
      if (gate_up.start != nullptr) {
        store(tile, consumer, gate_up, box, kGate, gates);
        store(tile, consumer, gate_up, box, kUp, ups);
      }
#pragma unroll
      for (int i = 0; i < 4 * kPieces; ++i) {
        const float2 gate = unpacked(gates[i / 4][i % 4]);
        const float2 up = unpacked(ups[i / 4][i % 4]);
        results[i / 4][i % 4] = packed(own[i % 2] * silu_gate(gate.x, up.x), own[i % 2] * silu_gate(gate.y, up.y));
      }
      store(tile, consumer, y, box, 0, results);
    }
  }

  SlotResult y, gate_up;
  const float* weights;
};

/// The gate and up come through the stages too, behind the operands, 64 columns of each at a time.
struct SwiGluGrad : Grouped<true> {
  __device__ void load(const Tile& tile, Producer& producer) const {
    Grouped::load(tile, producer);
    for (int column = tile.column; column < tile.column + kWideColumns; column += kBox) {
      producer.fill([&] {
#pragma unroll
        for (int box = 0; box < 2 * kABoxes; ++box) {
          producer.load(box, gate_up, {column, tile.first + box % kABoxes * kBox, box / kABoxes, 0});
        }
      });
    }
  }

  __device__ void finish(const Tile& tile, Consumer& consumer) const {
    if (sits_out(tile, consumer, kBBoxes)) return;
    const Floats<2> own = own_weights(weights, tile, consumer);
    Consumer::Sums sums;
    multiply(consumer, sums);
    Floats<2> dots{};
#pragma unroll
    for (int box = 0; box < kBBoxes; ++box) {
      Fragments gates[kPieces], ups[kPieces];
      consumer.read([&] {
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          gates[i] = consumer.piece(kGate * kABoxes, i);
          ups[i] = consumer.piece(kUp * kABoxes, i);
        }
      });
#pragma unroll
      for (int i = 0; i < 4 * kPieces; ++i) {
        const float2 gate = unpacked(gates[i / 4][i % 4]);
        const float2 up = unpacked(ups[i / 4][i % 4]);
        const auto left = silu_gate_gradients(sums[8 * kPieces * box + 2 * i], gate.x, up.x);
        const auto right = silu_gate_gradients(sums[8 * kPieces * box + 2 * i + 1], gate.y, up.y);
        dots[i % 2] = fmaf(left.dup, up.x, fmaf(right.dup, up.y, dots[i % 2]));
        gates[i / 4][i % 4] = packed(own[i % 2] * left.dgate, own[i % 2] * right.dgate);
        ups[i / 4][i % 4] = packed(own[i % 2] * left.dup, own[i % 2] * right.dup);
      }
      store(tile, consumer, dgate_up, box, kGate, gates);
      store(tile, consumer, dgate_up, box, kUp, ups);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float dot = lanes_sum<4>(dots[half]);
      const int row = slot(tile, consumer, half);
      if (lane() % 4 == 0 && row < tile.end)
        dweights[int64_t{tile.column / kWideColumns} * routes.slot_count + row] = dot;
    }
  }

  CUtensorMap gate_up;
  SlotResult dgate_up;
  const float* weights;
  float* dweights;
};

/// k runs along an expert's slots.
struct OuterProducts {
  struct Tile {
    int expert, top, left, first, end;

    /// An expert that nobody chose multiplies zeros.
    [[nodiscard]] __device__ int length() const { return max(end - first, 1); }
  };

  __device__ bool locate(int index, Tile& tile) const {
    const int expert = index / (down * across);
    if (expert >= p.routes.experts) return false;
    tile = {expert, index / across % down * kABoxes * kBox, index % across * kWideColumns, p.routes.offsets[expert],
            p.routes.offsets[expert + 1]};
    return true;
  }

  __device__ void load(const Tile& tile, Producer& producer) const {
    for (int first = tile.first; first < tile.first + tile.length(); first += kBox) {
      const Producer::Slots a(dy, first, tile.end);
      const Producer::Slots b(x, first, tile.end);
      producer.fill([&] {
#pragma unroll
        for (int box = 0; box < kABoxes; ++box) a.load(producer, box, tile.top + box * kBox);
#pragma unroll
        for (int box = 0; box < kBBoxes; ++box) b.load(producer, kABoxes + box, tile.left + box * kBox);
      });
    }
  }

  __device__ void finish(const Tile& tile, Consumer& consumer) const {
    constexpr int kBatch = 16;
    Consumer::Sums sums;
    consumer.multiply<true, true>(sums, tile.length());
    const int left = tile.left + lane() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.top + consumer.top() + 8 * half + lane() / 4;
      if (row >= p.dy.columns) continue;
      float* const own = p.result + (int64_t{tile.expert} * p.dy.columns + row) * p.x.columns + left;
#pragma unroll
      for (int first = 0; first < kWideColumns / 8; first += kBatch) {
        Floats<2> totals[kBatch] = {};
#pragma unroll
        for (int j = first; j < first + kBatch; ++j) {
          if (p.accumulate && left + 8 * j < p.x.columns) totals[j - first] = cuda::load<2>(own + 8 * j);
        }
#pragma unroll
        for (int j = first; j < first + kBatch; ++j) {
          totals[j - first] += Floats<2>{p.factor * sums[4 * j + 2 * half], p.factor * sums[4 * j + 2 * half + 1]};
          if (left + 8 * j < p.x.columns) store(own + 8 * j, totals[j - first]);
        }
      }
    }
  }

  SlotOperand dy, x;
  GroupedOuterProducts p;
  int down, across;
};

}  // namespace
}  // namespace wide

Launch grouped_matmul(const Context& context, const GroupedMatmul& problem) {
  const wide::SlotResult y(problem.y, problem.routes, problem.n);
  return problem.transposed ? wide::over_tiles(context, wide::Plain<true>{wide::Grouped<true>(problem), y})
                            : wide::over_tiles(context, wide::Plain<false>{wide::Grouped<false>(problem), y});
}

Launch grouped_swiglu(const Context& context, const GroupedMatmul& problem, const float* weights, void* activation) {
  return wide::over_tiles(context, wide::SwiGlu{wide::Grouped<false, 2>(problem),
                                                {activation, problem.routes, problem.n / 2},
                                                {problem.y, problem.routes, problem.n / 2, 2},
                                                weights});
}

int64_t tiles_across(const GroupedMatmul& problem) { return ceil_div(problem.n, wide::kWideColumns); }

Launch grouped_swiglu_grad(const Context& context, const GroupedMatmul& problem, const float* weights, void* gate_up,
                           float* dweights) {
  return wide::over_tiles(context, wide::SwiGluGrad{wide::Grouped<true>(problem),
                                                    wide::slot_map(gate_up, problem.routes, problem.n, 2, wide::kBox),
                                                    {problem.y, problem.routes, problem.n, 2},
                                                    weights,
                                                    dweights});
}

Launch outer_products(const Context& context, const GroupedOuterProducts& problem) {
  return wide::over_tiles(
      context, wide::OuterProducts{{problem.dy, problem.routes},
                                   {problem.x, problem.routes},
                                   problem,
                                   static_cast<int>(ceil_div(problem.dy.columns, wide::kABoxes * wide::kBox)),
                                   static_cast<int>(ceil_div(problem.x.columns, wide::kWideColumns))});
}

}  // namespace whelp::cuda::hopper
