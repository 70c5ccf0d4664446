#include "backends/cuda/quant/blocks.cuh"
#include "backends/cuda/runtime/global_stores.cuh"

// Both kernels are bound by writing the floats.

namespace whelp::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;
/// Of a thread. All are read before any is written.
constexpr int kRuns = 4;
constexpr int kPerThreadBlock = kThreads * kRuns * kRun;

/// Rows are whole blocks with no gaps, so a matrix is one long row.
template <typename T>
__global__ __launch_bounds__(kThreads) void dequantize_kernel(DType type, const std::byte* source, T* y,
                                                              int64_t count) {
  const int64_t first = int64_t{blockIdx.x} * kPerThreadBlock;
  const auto length = static_cast<uint32_t>(min(count - first, int64_t{kPerThreadBlock}));
  const auto column = [](int run) { return (run * kThreads + threadIdx.x) * kRun; };
  Vector<T, kRun> weights[kRuns];
  visit_blocks(type, [&]<typename Block>(Block) {
    constexpr int64_t kBytes = bytes_of(Block::kType, kPerThreadBlock);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      // Past the end, a thread reads the first block. Its place within a block stays the same throughout.
      constexpr uint32_t kWeights = block_of(Block::kType);
      const uint32_t block = column(run) < length ? column(run) / kWeights : 0;
      const std::byte* start = source + blockIdx.x * kBytes + block * sizeof(Block);
      weights[run] = cast<T>(BlockRun<kRun, Block>(start, column(0) % kWeights).weights());
    }
  });
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (column(run) < length) store_global(y + first + column(run), weights[run]);
  }
}

template <typename T>
__global__ void look_up_kernel(const BlockMatrix table, const int32_t* ids, T* y, int64_t entries, int64_t count,
                               int64_t width) {
  const int64_t at = thread_in_grid() * kRun;
  if (at >= count) return;
  const int32_t id = ids[at / width];
  const auto column = static_cast<int>(at % width);
  store_global(y + at, id >= 0 && id < entries ? weights_at(table.type, table.row(id), column) : filled<kRun>(0));
}

}  // namespace

Launch dequantize_rows(const BlockMatrix& matrix, int64_t first_row, const Operand& result) {
  const Geometry geometry{static_cast<unsigned>(ceil_div(result.elements(), kPerThreadBlock)), kThreads};
  return with_type(result.dtype, [&]<typename T>() {
    return launcher(dequantize_kernel<T>, geometry, matrix.type, matrix.row(first_row), pointer<T>(result),
                    result.elements());
  });
}

Launch look_up_blocks(const Operand& table, const Operand& ids, const Operand& y) {
  return with_type(y.dtype, [&]<typename T>() {
    return launcher(look_up_kernel<T>, threads_for(y.elements() / kRun), BlockMatrix(table), pointer<int32_t>(ids),
                    pointer<T>(y), table.rows(), y.elements(), y.columns());
  });
}

Launch compile(Context& context, const op::DequantizeBlocks&, const Instruction& call) {
  std::vector<Launch> launches;
  Operand part = call.outputs[0];
  for (const Operand& matrix : call.inputs) {
    part.shape = matrix.shape;
    launches.push_back(is_blocks(matrix.dtype) ? dequantize_rows(BlockMatrix(matrix), 0, part)
                                               : compile(context, op::Cast{}, {op::Cast{}, {matrix}, {part}}));
    part.pieces.front().offset += part.bytes();
  }
  return in_order(std::move(launches));
}

}  // namespace whelp::cuda
