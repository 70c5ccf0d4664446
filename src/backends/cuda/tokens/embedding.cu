#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "backends/cuda/quant/blocks.h"
#include "backends/cuda/runtime/vectors.cuh"
#include "graph/memory_planner.h"

// The gradient must not depend on the order of threads, so it uses no atomics. Tokens are sorted by id, and the sorted
// list is cut into equal chunks, so that a common id is shared among many threads. The chunk in which an id first
// appears adds its part to the table; later chunks leave theirs in scratch, and a second kernel adds those in order.

namespace whelp::cuda {
namespace {

constexpr int kChunk = 32;
constexpr int kRowsInFlight = 8;

/// Bound by memory.
template <typename T, int N>
__global__ void gather_kernel(const T* table, const int32_t* ids, T* y, int64_t entries, int64_t count, int64_t width) {
  const int64_t at = thread_in_grid() * N;
  if (at >= count) return;
  const int32_t id = ids[at / width];
  store(y + at, id >= 0 && id < entries ? load<N>(table + id * width + at % width) : filled<N>(0));
}

/// Ids outside the table become `entries`, which sorts last.
__global__ void number_kernel(const int32_t* ids, int tokens, uint32_t entries, uint32_t* keys, uint32_t* indices) {
  const int64_t token = thread_in_grid();
  if (token >= tokens) return;
  keys[token] = min(static_cast<uint32_t>(ids[token]), entries);
  indices[token] = token;
}

template <typename Out>
struct Scatter {
  const uint32_t* ids;      // sorted
  const uint32_t* indices;  // each one's token
  float* leftovers;         // [chunks, width]
  Out* dtable;
  int tokens;
  uint32_t entries;
  int width;

  template <int N>
  __device__ void add_to_table(uint32_t id, int column, Floats<N> sum) const {
    if (id == entries) return;
    Out* target = dtable + int64_t{id} * width + column;
    store(target, sum += load<N>(target));
  }
  __device__ bool continues(int at) const { return at > 0 && at < tokens && ids[at] == ids[at - 1]; }
};

/// A thread for each vector of each chunk. Bound by the latency of memory.
template <typename T, typename Out, int N>
__global__ void scatter_kernel(const T* dy, const Scatter<Out> p) {
  const int64_t chunk = thread_in_grid() * N / p.width;
  const int column = static_cast<int>(thread_in_grid() * N % p.width);
  if (chunk * kChunk >= p.tokens) return;
  const int first = static_cast<int>(chunk) * kChunk;
  const int end = min(first + kChunk, p.tokens);

  bool is_leftover = p.continues(first);
  Floats<N> sum = filled<N>(0);
  for (int base = first; base < end; base += kRowsInFlight) {
    Vector<T, N> rows[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (base + r < end) rows[r] = fetch<N>(dy + int64_t{p.indices[base + r]} * p.width + column);
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      const int at = base + r;
      if (at >= end) break;
      sum += cast<float>(rows[r]);
      if (at + 1 < end && p.continues(at + 1)) continue;
      if (is_leftover) {
        store(p.leftovers + chunk * p.width + column, sum);
      } else {
        p.add_to_table(p.ids[at], column, sum);
      }
      is_leftover = false;
      sum = filled<N>(0);
    }
  }
}

/// The first chunk with a leftover of an id adds all of that id's.
template <typename Out, int N>
__global__ void leftovers_kernel(const Scatter<Out> p) {
  const int64_t chunk = thread_in_grid() * N / p.width;
  const int column = static_cast<int>(thread_in_grid() * N % p.width);
  if (chunk * kChunk >= p.tokens) return;
  const int first = static_cast<int>(chunk) * kChunk;
  if (!p.continues(first)) return;
  const uint32_t id = p.ids[first];
  if (p.continues(first - kChunk) && p.ids[first - kChunk] == id) return;

  // Bisecting for the end first lets the loads below overlap.
  int64_t last = chunk;
  for (int64_t step = int64_t{1} << (31 - __clz(p.tokens / kChunk)); step > 0; step /= 2) {
    if ((last + step) * kChunk < p.tokens && p.ids[(last + step) * kChunk] == id) last += step;
  }
  Floats<N> sum = filled<N>(0);
#pragma unroll 8
  for (int64_t other = chunk; other <= last; ++other) sum += load<N>(p.leftovers + other * p.width + column);
  p.add_to_table(id, column, sum);
}

/// The scratch: four lists (ids and indices, before and after sorting), the leftovers, and the sort's own.
struct ScatterPlan {
  explicit ScatterPlan(const Instruction& call)
      : tokens(static_cast<int>(call.inputs[0].rows())),
        entries(static_cast<uint32_t>(call.outputs[0].rows())),
        chunks(ceil_div(tokens, kChunk)),
        list_bytes(round_up(tokens * size_of(DType::i32), kTensorAlignment)),
        leftover_bytes(round_up(chunks * call.inputs[0].columns() * size_of(DType::f32), kTensorAlignment)),
        scratch(pointer(call.scratch)) {
    sort(nullptr, nullptr);
  }

  uint32_t* list(int index) const {
    return scratch ? reinterpret_cast<uint32_t*>(scratch + index * list_bytes) : nullptr;
  }
  float* leftovers() const { return reinterpret_cast<float*>(list(4)); }
  int64_t sort_offset() const { return 4 * list_bytes + leftover_bytes; }

  /// Without `space`, it only sets sort_bytes.
  void sort(void* space, cudaStream_t stream) {
    check(cub::DeviceRadixSort::SortPairs(space, sort_bytes, list(0), list(2), list(1), list(3), tokens, 0,
                                          std::bit_width(entries), stream),
          "sorting tokens");
  }

  int tokens;
  uint32_t entries;
  int64_t chunks;
  int64_t list_bytes;
  int64_t leftover_bytes;
  std::byte* scratch;
  size_t sort_bytes = 0;
};

template <typename T, typename Out, int N>
Launch scatter(const ScatterPlan& plan, const Operand& dy, const Operand& dtable) {
  const Scatter<Out> arguments{plan.list(2),
                               plan.list(3),
                               plan.leftovers(),
                               pointer<Out>(dtable),
                               plan.tokens,
                               plan.entries,
                               static_cast<int>(dy.columns())};
  const Geometry geometry = threads_for(plan.chunks * dy.columns() / N);
  return in_order({launcher(scatter_kernel<T, Out, N>, geometry, pointer<T>(dy), arguments),
                   launcher(leftovers_kernel<Out, N>, geometry, arguments)});
}

}  // namespace

Launch compile(Context&, const op::Embedding&, const Instruction& call) {
  const Operand& table = call.inputs[0];
  const Operand& y = call.outputs[0];
  if (is_blocks(table.dtype)) return look_up_blocks(table, call.inputs[1], y);
  return with_vectors(y.dtype, y.columns(), [&]<typename T, int N>() {
    return launcher(gather_kernel<T, N>, threads_for(y.elements() / N), pointer<T>(table),
                    pointer<int32_t>(call.inputs[1]), pointer<T>(y), table.rows(), y.elements(), y.columns());
  });
}

int64_t scratch_bytes(Context&, const op::EmbeddingGrad&, const Instruction& call) {
  const ScatterPlan plan(call);
  return plan.sort_offset() + static_cast<int64_t>(plan.sort_bytes);
}

Launch compile(Context& context, const op::EmbeddingGrad&, const Instruction& call) {
  const Operand& dy = call.inputs[0];
  const Operand& dtable = call.outputs[0];
  const ScatterPlan plan(call);
  return in_order({dtable.accumulate ? Launch{} : compile(context, op::Zeros{}, call),
                   launcher(number_kernel, threads_for(plan.tokens), pointer<int32_t>(call.inputs[1]), plan.tokens,
                            plan.entries, plan.list(0), plan.list(1)),
                   [own = plan](cudaStream_t stream) mutable { own.sort(own.scratch + own.sort_offset(), stream); },
                   with_vectors(dy.dtype, dy.columns(), [&]<typename T, int N>() {
                     return dtable.dtype == DType::f32 ? scatter<T, float, N>(plan, dy, dtable)
                                                       : scatter<T, T, N>(plan, dy, dtable);
                   })});
}

}  // namespace whelp::cuda
