#pragma once

#include "backends/cpu/simd/simd.h"
#include "graph/ops/recurrent.h"

// The SIMD code of the convolution and the delta rule, on the terms of simd.h.

namespace whelp::cpu {

template <typename T>
using PerTap = std::array<T, op::Convolution::kMaxTaps>;

/// Some channels of one token. Rows of x and of the weights are indexed by how far back they are.
struct Taps {
  PerTap<const void*> x;
  int reach;
  Floats weights;
  const float* bias;  // or null
  bool silu;
  int64_t count;
};

/// What a token's gradient is added to.
struct TapSums {
  PerTap<float*> dx;
  Floats dweights;
  float* dbias;
};

/// The columns of a state do not affect each other, so this many go through all tokens while they are in the L1 cache.
constexpr int64_t kStripColumns = 32;

/// factor · left · rightᵀ, where `left` has an element for each row of a strip, and `right` for each column.
struct OuterProduct {
  const float* left;
  const float* right;
  float factor;
};

/// sums = stripᵀ · weights
struct StripReading {
  const float* weights;
  float* sums;
};

/// strip ← decay · (strip + the writes), and then the readings, all in one pass.
template <int kWrites, int kReadings>
struct StripStep {
  float* strip;
  int64_t rows;
  float decay;
  std::array<OuterProduct, kWrites> writes;
  std::array<StripReading, kReadings> readings;
};

struct ConvolutionRoutines {
  void (*forward)(const Taps& taps, void* y);
  void (*backward)(const Taps& taps, const void* dy, const TapSums& sums);
};

struct RecurrentRoutines {
  ConvolutionRoutines f32;
  ConvolutionRoutines bf16;
  void (*step_forward)(const StripStep<1, 2>& step);
  void (*step_back)(const StripStep<2, 1>& step);

  [[nodiscard]] const ConvolutionRoutines& convolution(DType dtype) const { return dtype == DType::bf16 ? bf16 : f32; }
};

const RecurrentRoutines& choose_recurrent_routines(Vectors vectors);

}  // namespace whelp::cpu
