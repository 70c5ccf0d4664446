#include <cmath>

#include "backends/cuda/recurrent/delta_run.cuh"
#include "backends/cuda/runtime/overlap.cuh"

// The delta rule as it is defined, with the state in a block's registers. One token is bound by memory, as it reads and
// writes the state; many are bound by the latency of each.

namespace whelp::cuda::delta {
namespace {

/// A thread has a patch of the state. The threads side by side make a band.
constexpr int kRows = 8;
constexpr int kColumns = 4;
constexpr int kBands = op::DeltaRule::kMaxHeadSize / kRows;
/// A state's columns are independent, so the forward pass shares them out over blocks.
constexpr int kForwardLanes = 8;

/// A patch's part of a token, with q and k normalized.
struct Token {
  Floats<kRows> query, key;
  Floats<kColumns> value;
  float decay, beta;
};

struct Patch {
  Floats<kColumns> rows[kRows];

  /// Calls `visit(element, r, c)`.
  template <typename Visitor>
  __device__ void for_each(Visitor visit) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) visit(rows[r][c], r, c);
    }
  }
};

/// Of a vector of `size` elements, N from `first` on. What it lacks is 0.
template <int N, typename T>
__device__ Floats<N> load_part(const T* vector, int first, int size) {
  Floats<N> part;
#pragma unroll
  for (int i = 0; i < N; ++i) part[i] = first + i < size ? static_cast<float>(vector[first + i]) : 0;
  return part;
}

template <typename T, int N>
__device__ void store_part(T* vector, int first, int size, const Floats<N>& part) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (first + i < size) vector[first + i] = static_cast<T>(part[i]);
  }
}

/// By a whole warp.
template <typename T>
__device__ float sum_of_squares(const T* vector, int size) {
  constexpr int kEach = op::DeltaRule::kMaxHeadSize / kWarp;
  const Floats<kEach> part = load_part<kEach>(vector, threadIdx.x % kWarp * kEach, size);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) sum += part[i] * part[i];
  return lanes_sum(sum);
}

/// A thread of a block whose bands are kLanes wide.
template <typename T, int kLanes>
struct Stepper {
  __device__ Stepper(const Run& its_run, int first_column)
      : run(its_run), rule(run.p.rule), column(first_column + threadIdx.x % kLanes * kColumns) {}

  /// Null stands for zeros.
  __device__ Patch read(const float* state) const {
    Patch patch = {};
    for_rows(state, [&](const float* in_row, int r) {
      patch.rows[r] =
          is_aligned() ? load<kColumns>(in_row + column) : load_part<kColumns>(in_row, column, rule.value_size);
    });
    return patch;
  }

  __device__ void write(float* state, const Patch& patch) const {
    for_rows(state, [&](float* in_row, int r) {
      if (is_aligned()) {
        store(in_row + column, patch.rows[r]);
      } else {
        store_part(in_row, column, rule.value_size, patch.rows[r]);
      }
    });
  }

  __device__ Token token(int t) const {
    const T* qkv = static_cast<const T*>(run.p.qkv);
    const float log_decay = run.p.log_decay[run.gate(t)];
    Token x{.query = load_part<kRows>(qkv + run.query(t), row, rule.key_size),
            .key = load_part<kRows>(qkv + run.key(t), row, rule.key_size),
            .value = load_part<kColumns>(qkv + run.value(t), column, rule.value_size),
            .decay = run.starts_document(t) ? 0 : expf(log_decay),
            .beta = run.p.beta[run.gate(t)]};
    const float of_query = query_scale(sum_of_squares(qkv + run.query(t), rule.key_size), rule.key_size);
    const float of_key = key_scale(sum_of_squares(qkv + run.key(t), rule.key_size));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      x.query[r] *= of_query;
      x.key[r] *= of_key;
    }
    return x;
  }

  /// Over the bands. Each gets the sums of its columns.
  __device__ static Floats<kColumns> column_sums(Floats<kColumns> terms) {
    constexpr int kWarps = kBands * kLanes / kWarp;
    __shared__ Floats<kColumns> of_warps[kWarps][kLanes];
#pragma unroll
    for (int c = 0; c < kColumns; ++c) terms[c] = lanes_sum<kWarp / kLanes, kLanes>(terms[c]);
    __syncthreads();
    if (threadIdx.x % kWarp < kLanes) of_warps[threadIdx.x / kWarp][threadIdx.x % kLanes] = terms;
    __syncthreads();
    Floats<kColumns> sums = {};
#pragma unroll 4
    for (int warp = 0; warp < kWarps; ++warp) sums += of_warps[warp][threadIdx.x % kLanes];
    return sums;
  }

  /// Sᵀ vector
  __device__ static Floats<kColumns> recall(Patch& state, const Floats<kRows>& vector) {
    Floats<kColumns> terms = {};
    state.for_each([&](float s, int r, int c) { terms[c] += s * vector[r]; });
    return column_sums(terms);
  }

  /// Decays the state, and returns v - Sᵀ k.
  __device__ static Floats<kColumns> meet(Patch& state, const Token& x) {
    state.for_each([&](float& s, int, int) { s *= x.decay; });
    Floats<kColumns> error = recall(state, x.key);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) error[c] = x.value[c] - error[c];
    return error;
  }

  __device__ static void advance(Patch& state, const Token& x) {
    const Floats<kColumns> error = meet(state, x);
    state.for_each([&](float& s, int r, int c) { s += x.key[r] * (x.beta * error[c]); });
  }

  __device__ bool is_aligned() const { return rule.value_size % kColumns == 0; }

  template <typename Float, typename Visitor>
  __device__ void for_rows(Float* state, Visitor visit) const {
    if (state == nullptr || column >= rule.value_size) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (row + r < rule.key_size) visit(state + (row + r) * rule.value_size, r);
    }
  }

  const Run& run;
  const op::DeltaRule& rule;
  /// The patch's first.
  int column, row = static_cast<int>(threadIdx.x / kLanes * kRows);
};

constexpr int forward_blocks(const op::DeltaRule& rule) {
  return static_cast<int>(ceil_div(rule.value_size, kForwardLanes * kColumns));
}

template <typename T>
__global__ __launch_bounds__(kBands* kForwardLanes) void forward_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const int blocks = forward_blocks(p.rule);
  const Run run(p, blockIdx.x / blocks);
  const Stepper<T, kForwardLanes> stepper(run, blockIdx.x % blocks * kForwardLanes * kColumns);
  Patch state = stepper.read(run.first_state);
  for (int t = 0; t < p.length; ++t) {
    Floats<kColumns> y = {};
    if (t < run.tokens) {
      const Token x = stepper.token(t);
      stepper.advance(state, x);
      y = stepper.recall(state, x.query);
    }
    if (stepper.row == 0) store_part(static_cast<T*>(p.y) + run.result(t), stepper.column, p.rule.value_size, y);
  }
  stepper.write(run.last_state, state);
}

/// The gradient needs every token's state, last first. It keeps the first of each segment, and makes a segment's others
/// again when it gets there.
struct BackwardScratch {
  explicit BackwardScratch(const Problem& p)
      : segment(static_cast<int>(std::ceil(std::sqrt(p.length)))),
        state_floats(p.rule.key_size * p.rule.value_size),
        all_states_floats(p.runs() * 2 * segment * state_floats),
        bytes((all_states_floats + p.runs() * p.length * 2 * p.rule.key_size) * int64_t{sizeof(float)}) {}

  __device__ float* state_before_segment(const Run& run, int t) const { return state(run, t / segment); }
  __device__ float* state_before_token(const Run& run, int t) const { return state(run, segment + t % segment); }
  __device__ float* state(const Run& run, int index) const {
    return reinterpret_cast<float*>(run.p.scratch) + (run.index * 2 * segment + index) * state_floats;
  }
  /// A value head's gradient of the normalized q, then that of k.
  __device__ float* dqk(const Run& run, int t) const {
    return reinterpret_cast<float*>(run.p.scratch) + all_states_floats + run.gate(t) * 2 * run.p.rule.key_size;
  }

  int segment, state_floats;
  int64_t all_states_floats, bytes;
};

/// Takes the state's gradient from after token t to before it. A band is a warp.
template <typename T>
__device__ void step_back(const Stepper<T, kWarp>& stepper, const BackwardScratch& scratch, int t, Patch& dstate) {
  const Run& run = stepper.run;
  const Problem& p = run.p;
  const Token x = stepper.token(t);
  const auto dy = load_part<kColumns>(static_cast<const T*>(p.dy) + run.result(t), stepper.column, p.rule.value_size);
  Patch state = stepper.read(scratch.state_before_token(run, t));
  const Floats<kColumns> error = stepper.meet(state, x);
  dstate.for_each([&](float& ds, int r, int c) { ds += x.query[r] * dy[c]; });
  Floats<kColumns> dv = stepper.recall(dstate, x.key);
  float dbeta = 0;
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    dbeta += dv[c] * error[c];
    dv[c] *= x.beta;
  }

  Floats<kRows> dq = {};
  Floats<kRows> dk = {};
  Floats<kColumns> decay_terms = {};
  dstate.for_each([&](float& ds, int r, int c) {
    const float s = state.rows[r][c];
    const float update = x.beta * error[c];
    dq[r] += (s + x.key[r] * update) * dy[c];
    dk[r] += ds * update - s * dv[c];
    ds -= x.key[r] * dv[c];
    decay_terms[c] += ds * s;
    ds *= x.decay;
  });
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    dq[r] = lanes_sum(dq[r]);
    dk[r] = lanes_sum(dk[r]);
  }
  if (stepper.column == 0) {
    store_part(scratch.dqk(run, t), stepper.row, p.rule.key_size, dq);
    store_part(scratch.dqk(run, t) + p.rule.key_size, stepper.row, p.rule.key_size, dk);
  }
  decay_terms = stepper.column_sums(decay_terms);
  if (stepper.row > 0) return;
  store_part(static_cast<T*>(p.dqkv) + run.value(t), stepper.column, p.rule.value_size, dv);
  const float dlog_decay = lanes_sum(decay_terms[0] + decay_terms[1] + decay_terms[2] + decay_terms[3]);
  dbeta = lanes_sum(dbeta);
  if (stepper.column > 0) return;
  p.dlog_decay[run.gate(t)] = dlog_decay;
  p.dbeta[run.gate(t)] = dbeta;
}

template <typename T>
__global__ __launch_bounds__(kBands* kWarp) void backward_kernel(const __grid_constant__ Problem p,
                                                                 const BackwardScratch scratch) {
  const Run run(p, blockIdx.x);
  const Stepper<T, kWarp> stepper(run, 0);
  Patch state = {};
  for (int t = 0; t < p.length; ++t) {
    if (t % scratch.segment == 0) stepper.write(scratch.state_before_segment(run, t), state);
    stepper.advance(state, stepper.token(t));
  }

  Patch dstate = {};
  for (int first = (p.length - 1) / scratch.segment * scratch.segment; first >= 0; first -= scratch.segment) {
    const int end = min(first + scratch.segment, p.length);
    state = stepper.read(scratch.state_before_segment(run, first));
    for (int t = first; t < end; ++t) {
      stepper.write(scratch.state_before_token(run, t), state);
      stepper.advance(state, stepper.token(t));
    }
    for (int t = end - 1; t >= first; --t) step_back(stepper, scratch, t, dstate);
  }
}

/// A warp for each query and key: sums its value heads' gradients, and takes them back through the norm.
template <typename T>
__global__ void norm_grad_kernel(const __grid_constant__ Problem p, const BackwardScratch scratch) {
  constexpr int kEach = op::DeltaRule::kMaxHeadSize / kWarp;
  const int64_t vector = thread_in_grid() / kWarp;
  const bool is_key = vector % 2 == 1;
  const auto t = static_cast<int>(vector / 2 % p.length);
  const int64_t first_run = vector / 2 / p.length * p.rule.group();
  if (first_run >= p.runs()) return;
  const Run run(p, first_run);
  const int size = p.rule.key_size;
  const auto first = static_cast<int>(threadIdx.x % kWarp * kEach);
  const int64_t place = is_key ? run.key(t) : run.query(t);
  const T* source = static_cast<const T*>(p.qkv) + place;

  Floats<kEach> dx = {};
  for (int head = 0; head < p.rule.group(); ++head) {
    dx += load_part<kEach>(scratch.dqk(run, t) + (2 * head + is_key) * size, first, size);
  }
  const Floats<kEach> x = load_part<kEach>(source, first, size);
  float along = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) along += x[i] * dx[i];
  const float squares = sum_of_squares(source, size);
  along = lanes_sum(along) / (squares + op::DeltaRule::kEpsilon);
  const float scale = is_key ? key_scale(squares) : query_scale(squares, size);
#pragma unroll
  for (int i = 0; i < kEach; ++i) dx[i] = scale * (dx[i] - along * x[i]);
  store_part(static_cast<T*>(p.dqkv) + place, first, size, dx);
}

}  // namespace

Launch stepped_forward(const Context& context, const Problem& p) {
  const Geometry geometry{static_cast<unsigned>(p.runs() * forward_blocks(p.rule)), kBands * kForwardLanes};
  return with_type(p.dtype,
                   [&]<typename T>() { return overlapping_launcher(context, forward_kernel<T>, geometry, p); });
}

int64_t stepped_backward_scratch_bytes(const Problem& p) { return BackwardScratch(p).bytes; }

Launch stepped_backward(const Problem& p) {
  const BackwardScratch scratch(p);
  const int64_t vectors = int64_t{2} * p.sequences * p.length * p.rule.key_heads;
  return with_type(p.dtype, [&]<typename T>() {
    return in_order({launcher(backward_kernel<T>, {static_cast<unsigned>(p.runs()), kBands * kWarp}, p, scratch),
                     launcher(norm_grad_kernel<T>, threads_for(vectors * kWarp), p, scratch)});
  });
}

}  // namespace whelp::cuda::delta
