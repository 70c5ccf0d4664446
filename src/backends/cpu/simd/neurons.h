#pragma once

#include "backends/cpu/simd/simd.h"
#include "core/low_bit.h"

// The SIMD code for BDH's neurons, and for turning floats into codes and back, on the terms of simd.h.

namespace whelp::cpu {

/// The lanes of the widest vector. Some routines may read or write up to the next multiple.
constexpr int64_t kMostLanes = 16;

/// For each neuron, the cosine of its pair's angle, and the sine with the sign that its partner is taken with.
struct CosSin {
  float* cosines;
  float* sines;
};

/// Some rows of a matrix, each with a factor.
struct ChosenRows {
  int32_t* indices;
  float* factors;
  int64_t count;
};

/// A state in blocks of codes, and the element of it at which the rows to choose from begin.
struct PackedRows {
  const int8_t* codes;
  const float* scales;
  int64_t block;
  int64_t first;
};

/// A NaN shows in both.
struct AbsoluteValues {
  double sum;
  float largest;
};

struct NeuronRowRoutines {
  /// Returns how many of u are above 0.
  int64_t (*relu_rotate)(const void* u, CosSin cos_sin, void* keys, int64_t count);
  void (*relu_rotate_grad)(const void* dkeys, const void* u, CosSin cos_sin, bool accumulate, void* du, int64_t count);
  /// A threshold of 0 keeps everything.
  void (*relu_gate)(const void* v, const void* u, DropoutRow mask, float scale, void* y, int64_t count);
  void (*relu_gate_grad)(const void* dy, const void* u, const void* y, float scale, void* du, void* dv, int64_t count);

  /// These list the elements of x that are not 0, or above it. The lists need room for count + kMostLanes.
  ChosenRows (*choose_nonzero)(const void* x, int64_t count, ChosenRows lists);
  ChosenRows (*choose_positive)(const void* x, int64_t count, ChosenRows lists);
  /// dots[index] = that row · x
  void (*dot_chosen)(ChosenRows rows, const void* matrix, const float* x, float* dots, int64_t width);
  /// sums += factor · row
  void (*mix_chosen)(ChosenRows rows, const void* matrix, float* sums, int64_t width);

  /// A NaN is the largest.
  float (*largest_magnitude)(const void* x, int64_t count);
  /// code_of(), less the range's offset
  void (*quantize)(const void* x, float scale, CodeRange range, int8_t* codes, int64_t count);
  void (*dequantize)(const int8_t* codes, int offset, float scale, void* x, int64_t count);
  /// y = scale · column_scales · sums, plus the addend unless it is null
  void (*scale_sums)(const int32_t* sums, float scale, const float* column_scales, const float* addend, void* y,
                     int64_t count);
};

struct NeuronRoutines {
  NeuronRowRoutines f32;
  NeuronRowRoutines bf16;

  /// From the halves of turns_per_position(). All four arrays have room for a multiple of kMostLanes pairs.
  void (*cos_sin_at)(const uint32_t* high, const uint32_t* low, uint32_t position, CosSin cos_sin, int64_t pairs);
  /// sums += factor · row, and then row += factor · x
  void (*recall_and_learn)(ChosenRows rows, float* state, const float* x, float* sums, int64_t width);
  /// sums += factor · row
  void (*recall_packed)(ChosenRows rows, PackedRows state, float* sums, int64_t width);
  AbsoluteValues (*absolute_values)(const float* x, int64_t count);
  void (*pack_blocks)(const float* x, int64_t block, int8_t* codes, float* scales, int64_t count);
  void (*unpack_blocks)(const int8_t* codes, const float* scales, int64_t block, float* x, int64_t count);

  [[nodiscard]] const NeuronRowRoutines& rows(DType dtype) const { return dtype == DType::bf16 ? bf16 : f32; }
};

const NeuronRoutines& choose_neuron_routines(Vectors vectors);

}  // namespace whelp::cpu
