#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "backends/cpu/simd/chip.h"
#include "core/dropout_mask.h"
#include "core/dtype.h"
#include "graph/ops/primitives.h"

// The SIMD code, as tables of routines with one table for each instruction set. A routine runs on one thread,
// computes in f32, and takes any length and any alignment unless it says otherwise.

namespace whelp::cpu {

/// A matrix of f32 whose rows are `stride` elements apart.
struct Floats {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

struct NormStatistics {
  float mean;
  float scale;
};

struct Exponentials {
  float top;
  float sum;
};

/// One row of LayerNormGrad. It adds to dweight and dbias.
struct NormGradRow {
  const void* dy;
  const void* x;
  const float* weight;  // or null
  NormStatistics statistics;
  void* dx;
  bool centered;
  bool add_to_dx;
  float* dweight;
  float* dbias;
};

/// A GEMM of a few rows `a` with a matrix `b` that is read once, in the order in which it is stored.
struct SkinnyGemm {
  Floats a;
  const void* b;
  int64_t b_stride;
  Floats sums;
  int64_t m, n, k;
};

/// A NaN shows in the sum, but may not in the largest.
struct Magnitudes {
  double squares;
  double largest;
};

/// Some elements of one of an optimizer's tensors, and what every rule needs for them. What a rule lacks is null.
struct UpdateRow {
  const float* gradient;
  float* weight;
  float* m;
  float* v;
  int64_t count;
  float gradient_factor;
  float lr;
  float decay;
};

/// average ← keep · average + take · x. Each is rounded on its own, since 1 − keep would lose the digits of take.
struct Averaging {
  float keep;
  float take;
};

/// The direction is m_scale · m / (v_scale · √v + epsilon).
struct AdamMoments {
  Averaging m, v;
  float m_scale, v_scale, epsilon;
};

struct Momentum {
  Averaging m;
  bool nesterov;
  /// SGD's first step, whose m is the gradient itself.
  bool is_first = false;
};

struct LambSquares {
  float weight;
  float update;
};

/// The routines for one storage type, which every `void*` points to. An output may be one of the inputs.
struct RowRoutines {
  void (*widen)(const void* x, float* y, int64_t count);
  /// y = factor · x
  void (*narrow)(const float* x, float factor, void* y, int64_t count);
  void (*add)(const void* a, const void* b, void* y, int64_t count);
  void (*multiply_elements)(const void* a, const void* b, void* y, int64_t count);
  /// y = factor · x, plus addend_factor · addend unless that is null
  void (*blend)(const float* x, float factor, const void* addend, float addend_factor, void* y, int64_t count);
  void (*add_to)(const void* x, float* sums, int64_t count);
  /// y = dropout(x), plus the residual unless it is null
  void (*dropout)(const void* x, DropoutRow mask, float scale, const void* residual, void* y, int64_t count);
  void (*gelu)(const void* x, void* y, int64_t count);
  void (*gelu_grad)(const void* dy, const void* x, void* dx, int64_t count);
  void (*silu_gate)(const void* gate, const void* up, void* y, int64_t count);
  /// y = weight · silu_gate(the first `count` of gate_up, the next `count`). The gradient returns the weight's.
  void (*swiglu)(const void* gate_up, float weight, void* y, int64_t count);
  float (*swiglu_grad)(const void* dy, const void* gate_up, float weight, void* dgate_up, int64_t count);
  /// Rotates element j of a head's first half, and of its second, as pair j.
  void (*rotate_halves)(const void* x, const float* cosines, const float* sines, void* y, int64_t pairs);
  /// The weight and the bias may be null.
  NormStatistics (*normalize)(const void* x, const float* weight, const float* bias, float epsilon, bool centered,
                              void* y, int64_t count);
  void (*normalize_grad)(NormGradRow row, int64_t count);
  /// The sum, or the largest.
  float (*reduce)(const void* x, bool is_max, int64_t count);
  /// y = cap · tanh(x / cap), and its derivative
  void (*soft_cap)(const void* x, float cap, float* y, float* slopes, int64_t count);
  /// y = exp(x − the largest x)
  Exponentials (*exponentiate)(const void* x, float* y, int64_t count);
  /// sums += a · b, for b [k, n]
  void (*mix_rows)(SkinnyGemm gemm);
  /// sums += a · bᵀ, for b [n, k]
  void (*dot_rows)(SkinnyGemm gemm);
  /// y = factor · the direction, from the m that muon_momentum left
  void (*muon_direction)(Momentum momentum, UpdateRow row, float factor, void* y);
  /// weight −= lr · (gain · direction + decay · weight)
  void (*descend)(const void* direction, float gain, UpdateRow row);
};

/// Attention takes this many queries at a time: two of the widest vectors.
constexpr int64_t kQueryBlock = 32;

template <typename T>
using PerQuery = std::array<T, kQueryBlock>;

/// What each query of a block sees. The block's scores are [end − begin, kQueryBlock]: a row for each key and a lane
/// for each query, so that a softmax never sums across a vector.
struct QueryBlock {
  PerQuery<int32_t> first_key;
  PerQuery<int32_t> end_key;
  /// The keys that any of the queries sees.
  int32_t begin;
  int32_t end;
  /// Each query's DropoutRow. A threshold of 0 keeps everything.
  PerQuery<uint32_t> offset;
  PerQuery<uint32_t> salt;
  uint32_t threshold;
  float kept_scale;
};

/// A GEMM of matrices that are in cache. n is a multiple of kQueryBlock.
struct SmallGemm {
  Floats a;
  bool transpose_a;
  Floats b;
  Floats c;
  int64_t m, n, k;
  bool accumulate;
  /// Of all that c holds afterwards.
  float factor = 1;
};

/// A formula takes up to this many elements at a time through all its steps.
constexpr int64_t kFormulaBlock = 128;

/// Its arguments and its result are indices of places.
struct FormulaStep {
  /// An argument that is the result of the step before, or a result that only the next step takes.
  static constexpr int kInRegisters = -1;

  Scalar function;
  std::array<int, 3> arguments;
  int result;
};

struct Routines {
  const char* target;
  RowRoutines f32;
  RowRoutines bf16;

  /// The steps of a formula, for a multiple of kFormulaBlock elements.
  void (*evaluate)(std::span<const FormulaStep> steps, float* const* places, int64_t count);
  void (*multiply)(SmallGemm gemm);
  /// Turns scores into exp(score − the query's top score), after dropout. The sums are from before dropout.
  void (*softmax)(const QueryBlock& block, float* scores, PerQuery<float>& tops, PerQuery<float>& sums);
  /// Turns scores into the probabilities after dropout, and the gradients of those into the gradients of the scores.
  void (*softmax_grad)(const QueryBlock& block, const PerQuery<float>& log_sums, float* scores, float* gradients);

  // Only casts, clipping and the optimizers' copies are ever in f16, and only clipping in f64.
  void (*widen_f16)(const void* x, float* y, int64_t count);
  void (*narrow_f16)(const float* x, float factor, void* y, int64_t count);
  Magnitudes (*measure)(const float* x, int64_t count);
  /// The sum of (factor · x)²
  double (*squares_f64)(const double* x, double factor, int64_t count);
  void (*scale_f64)(double* x, double factor, int64_t count);

  void (*adamw)(AdamMoments moments, UpdateRow row);
  void (*sgd)(Momentum momentum, UpdateRow row);
  void (*adagrad)(float epsilon, UpdateRow row);
  /// Updates m and v. The row's weights must then be as they were until lamb_weights.
  LambSquares (*lamb_moments)(AdamMoments moments, UpdateRow row);
  void (*lamb_weights)(AdamMoments moments, UpdateRow row);
  /// Updates m, and returns the sum of the squares of the direction.
  double (*muon_momentum)(Momentum momentum, UpdateRow row);

  [[nodiscard]] const RowRoutines& rows(DType dtype) const { return dtype == DType::bf16 ? bf16 : f32; }
  [[nodiscard]] auto widen(DType dtype) const { return dtype == DType::f16 ? widen_f16 : rows(dtype).widen; }
  [[nodiscard]] auto narrow(DType dtype) const { return dtype == DType::f16 ? narrow_f16 : rows(dtype).narrow; }
};

const Routines& choose_routines(Vectors vectors);

}  // namespace whelp::cpu
