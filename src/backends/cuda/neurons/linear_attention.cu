#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/strided_gemm.h"
#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/runtime/vectors.cuh"

// Bound by the two GEMMs over the neurons: the scores, and the keys' gradient. Scores are [token, head, key], so all
// of a sequence's heads meet its values in one GEMM.

namespace whelp::cuda {
namespace {

using View = StridedGemm::View;

constexpr int kTile = 32;
constexpr int kTileRows = 8;

struct Causality {
  const int32_t* positions;  // or null
  int heads;
  int length;

  /// `token` counts over all sequences, and `key` within its own.
  __device__ bool sees(int64_t token, int t, int key) const {
    return key < t && (positions == nullptr || key >= t - max(positions[token], 0));
  }
};

/// A warp for each row. It only writes.
template <typename T>
__global__ void mask_kernel(T* scores, Causality causality, int64_t rows) {
  const int64_t row = thread_in_grid() / kWarp;
  if (row >= rows) return;
  const int64_t token = row / causality.heads;
  const auto t = static_cast<int>(token % causality.length);
  for (int key = threadIdx.x % kWarp; key < causality.length; key += kWarp) {
    if (!causality.sees(token, t, key)) scores[row * causality.length + key] = 0.F;
  }
}

/// Masks the scores' gradient and mirrors it, since a key is also a query. A block takes a tile below the diagonal.
template <typename T>
__global__ void mirror_kernel(T* dscores, Causality causality) {
  if (blockIdx.z > blockIdx.y) return;
  __shared__ float tile[kTile][kTile + 1];
  const int length = causality.length;
  const int64_t first_token = int64_t{blockIdx.x} / causality.heads * length;
  const auto element = [&](int t, int key) -> T& {
    return dscores[((first_token + t) * causality.heads + blockIdx.x % causality.heads) * length + key];
  };
  const int first_t = blockIdx.y * kTile;
  const int first_key = blockIdx.z * kTile;
  for (int y = threadIdx.y; y < kTile; y += kTileRows) {
    const int t = first_t + y;
    const int key = first_key + threadIdx.x;
    tile[y][threadIdx.x] =
        t < length && causality.sees(first_token + t, t, key) ? static_cast<float>(element(t, key)) : 0;
  }
  __syncthreads();
  for (int y = threadIdx.y; y < kTile; y += kTileRows) {
    const int x = threadIdx.x;
    if (first_t == first_key) {
      if (first_t + max(x, y) < length) element(first_t + y, first_t + x) = tile[y][x] + tile[x][y];
    } else {
      if (first_t + y < length) element(first_t + y, first_key + x) = tile[y][x];
      if (first_t + x < length) element(first_key + y, first_t + x) = tile[x][y];
    }
  }
}

/// The ways to see an instruction's tensors as matrices.
struct Views {
  Views(const Instruction& call, int head_count, int64_t sequence_length)
      : sequences(call.inputs[0].rows() / sequence_length), heads(head_count), length(sequence_length) {}

  [[nodiscard]] std::array<int64_t, 2> by_head() const { return {sequences, heads}; }
  [[nodiscard]] std::array<int64_t, 2> by_sequence() const { return {sequences, 1}; }

  /// One head's part of what has the heads side by side for each token: keys, head vectors or scores.
  [[nodiscard]] View head_of(const Operand& x) const {
    const int64_t per_token = x.elements() / (sequences * length);
    return {x, length, per_token / heads, per_token, {length * per_token, per_token / heads}};
  }
  [[nodiscard]] View sequence_of(const Operand& x) const {
    return {x, x.rows() / sequences, x.columns(), x.columns(), {x.elements() / sequences, 0}};
  }
  [[nodiscard]] View state(const Operand& x) const {
    const int64_t size = x.elements() / sequences / heads;
    return {x, size / x.columns(), x.columns(), x.columns(), {heads * size, size}};
  }

  int64_t sequences, heads, length;
};

View added_to(View side) {
  side.tensor.accumulate = true;
  return side;
}

/// `count` tokens of each sequence, from its `first` on.
View tokens_of(View side, int64_t first, int64_t count) {
  const int64_t skipped = first * side.row_stride;
  side.tensor.pieces[0].offset += skipped * size_of(side.tensor.dtype);
  side.tensor.shape = {side.tensor.elements() - skipped};
  side.rows = count;
  return side;
}

/// keys · keysᵀ. In long sequences, the first half of the tokens leaves out the second, which it cannot see.
Launch scores_gemm(Context& context, const Views& views, const View& keys, const View& scores, Address workspace) {
  constexpr int64_t kBand = 256;
  const auto band = [&](int64_t first, int64_t end) {
    View result = tokens_of(scores, first, end - first);
    result.columns = end;
    return compile(
        context,
        {{.transpose_b = true}, views.by_head(), tokens_of(keys, first, end - first), tokens_of(keys, 0, end), result},
        workspace);
  };
  const int64_t half = views.length / 2 / kBand * kBand;
  return in_order({half > 0 ? band(0, half) : Launch{}, band(half, views.length)});
}

Causality causality_of(const op::LinearAttention& attention, const Instruction& call) {
  return {pointer<int32_t>(call.inputs[op::LinearAttention::kPositions]), attention.heads,
          static_cast<int>(attention.length)};
}

/// A LinearAttentionGrad up to its last GEMM, dkeys = dscores · keys.
struct ScoresGradient {
  /// It also writes dvalues.
  Launch launch;
  /// In the scratch; masked, and mirrored about the diagonal.
  Operand dscores;
};

ScoresGradient scores_gradient(Context& context, const op::LinearAttention& attention, const Instruction& call) {
  using Op = op::LinearAttentionGrad;
  const Views views(call, attention.heads, attention.length);
  const auto gemm = [&](const op::Matmul& layout, const Operand& a, const Operand& b, const Operand& result) {
    return compile(context,
                   {layout, views.by_sequence(), views.sequence_of(a), views.sequence_of(b), views.sequence_of(result)},
                   call.scratch);
  };
  const Operand& scores = call.inputs[Op::kScores];
  const Operand& d_o = call.inputs[Op::kDo];
  Operand dscores = scores;
  dscores.pieces = {{call.scratch.buffer, call.scratch.offset + Cublas::kWorkspaceBytes}};
  dscores.transient = true;
  const auto tiles = static_cast<unsigned>(ceil_div(views.length, kTile));
  const Geometry geometry{dim3(views.sequences * views.heads, tiles, tiles), dim3(kTile, kTileRows)};

  return {in_order({gemm({.transpose_a = true}, scores, d_o, call.outputs[Op::kDvalues]),
                    gemm({.transpose_b = true}, d_o, call.inputs[Op::kValues], dscores),
                    with_type(scores.dtype,
                              [&]<typename T>() {
                                return launcher(mirror_kernel<T>, geometry, pointer<T>(dscores),
                                                causality_of(attention, call));
                              })}),
          dscores};
}

}  // namespace

int64_t scratch_bytes(Context&, const op::LinearAttention&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::LinearAttention& attention, const Instruction& call) {
  using Op = op::LinearAttention;
  const Views views(call, attention.heads, attention.length);
  const auto gemm = [&](const StridedGemm& which) { return compile(context, which, call.scratch); };
  const View keys = views.head_of(call.inputs[Op::kKeys]);
  const Operand& scores = call.outputs[Op::kScores];
  const Operand& o = call.outputs[Op::kO];
  const Operand& state = call.inputs[Op::kState];

  return in_order(
      {scores_gemm(context, views, keys, views.head_of(scores), call.scratch),
       with_type(scores.dtype,
                 [&]<typename T>() {
                   return launcher(mask_kernel<T>, threads_for(scores.rows() * kWarp), pointer<T>(scores),
                                   causality_of(attention, call), scores.rows());
                 }),
       gemm({{},
             views.by_sequence(),
             views.sequence_of(scores),
             views.sequence_of(call.inputs[Op::kValues]),
             views.sequence_of(o)}),
       state ? gemm({{}, views.by_head(), keys, views.state(state), added_to(views.head_of(o))}) : Launch{}});
}

int64_t scratch_bytes(Context&, const op::LinearAttentionGrad&, const Instruction& call) {
  return Cublas::kWorkspaceBytes + call.inputs[op::LinearAttentionGrad::kScores].bytes();
}

Launch compile(Context& context, const op::LinearAttentionGrad& grad, const Instruction& call) {
  using Op = op::LinearAttentionGrad;
  const Views views(call, grad.attention.heads, grad.attention.length);
  const auto gemm = [&](const StridedGemm& which) { return compile(context, which, call.scratch); };
  const View d_o = views.head_of(call.inputs[Op::kDo]);
  const View dkeys = views.head_of(call.outputs[Op::kDkeys]);
  const Operand& state = call.inputs[Op::kState];
  const auto [launch, dscores] = scores_gradient(context, grad.attention, call);
  return in_order(
      {launch, gemm({{}, views.by_head(), views.head_of(dscores), views.head_of(call.inputs[Op::kKeys]), dkeys}),
       state ? gemm({{.transpose_b = true}, views.by_head(), d_o, views.state(state), added_to(dkeys)}) : Launch{}});
}

int64_t scratch_bytes(Context& context, const op::ProjectedAttentionGrad& fused, const Instruction& call) {
  return scratch_bytes(context, fused.grad, call);
}

Launch compile(Context& context, const op::ProjectedAttentionGrad& fused, const Instruction& call) {
  const auto [launch, dscores] = scores_gradient(context, fused.grad.attention, call);
  return in_order({launch, hopper::rotate_grad(context, fused, dscores, call)});
}

int64_t scratch_bytes(Context&, const op::KeyValueSums&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::KeyValueSums& sums, const Instruction& call) {
  const Views views(call, sums.heads, sums.length);
  return compile(context,
                 {{.transpose_a = true},
                  views.by_head(),
                  views.head_of(call.inputs[0]),
                  views.sequence_of(call.inputs[1]),
                  views.state(call.outputs[0])},
                 call.scratch);
}

}  // namespace whelp::cuda
