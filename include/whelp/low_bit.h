#pragma once

#include <cstdint>
#include <optional>

#include "whelp/tensor.h"

// BDH's integer matmuls, their gradients and its packed state, on the caller's tensors. B is the batch, T the tokens,
// D the hidden size and H the heads, each of N neurons, of which the first n are used. No size may be 0. Floats are in
// one of the device's precisions. Arguments are only read. docs/library.md has an example.

namespace whelp {

/// A tensor [..., columns] whose values are (code + offset) · scale.
struct Quantized {
  /// Packed, i32 [..., ⌈columns / 4⌉]: four codes in a word, the first in its low byte, and zeros after a row's last.
  /// Or unpacked, i8 [..., columns]. Every function takes both.
  Tensor codes;
  /// f32. [1] serves the whole tensor. Activations may instead have one for each row, [...], or for each token,
  /// [B, 1, T]; an encoder may have one for each head, [H].
  Tensor scales;
  int64_t columns = 0;
  /// 128 if the codes go above 127, and else 0.
  int offset = 0;
};

struct QuantizeOptions {
  /// Optional, in a shape that activations' scales may have. The result shares this tensor. Without it, each row's
  /// scale is max(max|x| / qmax, 1e-8).
  Tensor scales;
  /// From 1 to 127, or to 255 with `positive_only`.
  int qmax = 127;
  /// The lowest code is 0, and not −qmax.
  bool positive_only = false;
  /// For x [B, H, T, n] without given scales: finds one for each token over all its heads, as decoder_tail needs.
  bool per_token = false;
  bool packed = true;
};

/// code = clamp(round(x / scale)), in f32, with halves rounded away from zero. A scale that is not positive gives 0,
/// and so does a NaN.
Quantized quantize(const Tensor& x, const QuantizeOptions& options = {});

/// The scale is max|w| / 127 for int8 and mean|w| for the others, and never below 1e-8. Binary takes 0 as 1.
enum class LowBitFormat : uint8_t { int8, ternary, binary };

/// Takes an encoder [H, D, N], which gets a scale for each head, or a decoder [H · N, D], which gets one. The codes
/// keep that layout, and take a byte each in every format.
Quantized quantize_weights(const Tensor& w, LowBitFormat format, bool packed = true);

// The matmuls sum codes exactly, and then scale the sums into the float `type`. With i32 they give the sums
// themselves, of at most 65,536 terms, and need no scales. Weights have no offset and no code of −128.

/// x [B, 1 or H, T, D], w [H, D, N] → [B, H, T, n], for the first n `neurons` or else all.
Tensor projection(const Quantized& x, const Quantized& w, ElementType type = ElementType::f32,
                  std::optional<int64_t> neurons = {});

/// y [B, H, T, n] with one scale, or one for each token; w [H · N, D] → [B, 1, T, D]
Tensor decoder_tail(const Quantized& y, const Quantized& w, ElementType type = ElementType::f32);

// The gradients pass straight through both roundings. Each takes the float gradient `g` of a matmul's result, and then
// that matmul's operands. An input's has the type of g, and uses the float `master` weights in place of w's values if
// they are given. A weight's is f32, and 0 for the neurons past n.

Tensor projection_input_gradient(const Tensor& g, const Quantized& x, const Quantized& w, const Tensor& master = {});
Tensor projection_weight_gradient(const Tensor& g, const Quantized& x, const Quantized& w);
Tensor decoder_tail_input_gradient(const Tensor& g, const Quantized& y, const Quantized& w, const Tensor& master = {});
Tensor decoder_tail_weight_gradient(const Tensor& g, const Quantized& y, const Quantized& w);

/// A state whose elements are cut, in order, into blocks with a scale each. The last block may be short.
struct PackedState {
  /// i8, in the state's shape.
  Tensor codes;
  /// f32 [⌈elements / block⌉]: max(max|value| / 127, 1e-8)
  Tensor scales;
  int64_t block = 32;
};

/// Takes floats of any shape.
PackedState pack_state(const Tensor& state, int64_t block = 32);
Tensor unpack_state(const PackedState& packed, ElementType type = ElementType::f32);

}  // namespace whelp
