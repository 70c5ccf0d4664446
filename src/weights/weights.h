#pragma once

#include <functional>
#include <span>

#include "device/runtime.h"

// Moving a model's weights to and from a runtime whose plans have been reserved.

namespace whelp {

inline bool is_low_bit(const Parameter& parameter) { return parameter.quantization.weights != WeightFormat::floats; }

/// Gives a parameter's floats, in its own shape.
using WeightSource = std::function<HostTensor(const Parameter&)>;

/// It copies nothing that has the type already and is moved in.
HostTensor converted(HostTensor tensor, DType dtype);

/// A low-bit matrix as core/low_bit.h defines it.
struct PackedMatrix {
  /// i8 [rows, packed_row_bytes]
  HostTensor codes;
  /// f32 [matrices]. A matrix with a weight that is not finite has such a scale.
  HostTensor scales;
};

/// A matrix without a low-bit format gets int8.
PackedMatrix pack_matrix(const Parameter& parameter, const TensorView& weights);
void write_codes(Runtime& runtime, const Parameter& parameter, const PackedMatrix& matrix);

/// Writes the weight, its working copy, its packed codes and its rows for inference, whichever the runtime has.
void write_weight(Runtime& runtime, const Parameter& parameter, const TensorView& tensor);
/// Likewise, from the layout of a model's files.
void write_stored_weight(Runtime& runtime, const Parameter& parameter, const TensorView& tensor);

/// Gives a parameter as a model's files hold it. The views outlive the call that takes this.
using StoredViews = std::function<TensorView(const Parameter&)>;
/// Streams all these to a runtime that trains them, or keeps them frozen. Those that it keeps in fp8 are rounded.
void load_weights(Runtime& runtime, std::span<const Parameter> parameters, const StoredViews& view_of);

/// Packs the master weights again, for those whose packed codes the runtime has. A training step does not.
void refresh_codes(Runtime& runtime, std::span<const Parameter> parameters);

/// The master weight, without padding.
HostTensor read_weight(const Runtime& runtime, const Parameter& parameter);

/// Of a matrix, in f32.
HostTensor transposed(const TensorView& matrix);

/// A model's files hold some matrices transposed: see Parameter::transposed_as. The last two give f32 for those.
Shape stored_shape(const Parameter& parameter);
HostTensor to_stored_layout(const Parameter& parameter, HostTensor tensor);
HostTensor from_stored_layout(const Parameter& parameter, HostTensor tensor);

/// Draws each from a stream of its own name, so that the same seed gives the same model on every device.
void initialize_weights(Runtime& runtime, std::span<const Parameter> parameters, uint64_t seed);

int64_t count_elements(std::span<const Parameter> parameters);

}  // namespace whelp
