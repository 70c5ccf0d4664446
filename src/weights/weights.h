#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "device/runtime.h"

// Moving a model's weights to and from a runtime whose plans have been reserved.

namespace whelp {

inline bool is_low_bit(const Parameter& parameter) { return parameter.quantization.weights != WeightFormat::floats; }

/// Gives a parameter's floats, in its own shape.
using WeightReader = std::function<HostTensor(const Parameter&)>;

/// A low-bit matrix as core/low_bit.h defines it.
struct PackedMatrix {
  /// i8 [rows, packed_row_bytes]
  HostTensor codes;
  /// f32 [matrices]. A matrix with a weight that is not finite has such a scale.
  HostTensor scales;
};

/// A parameter as a model's files hold it: floats in its stored_shape, blocks in its shape_of_blocks, or else the codes
/// of a PackedMatrix.
struct StoredWeight : TensorView {
  /// Its bytes are mapped.
  StoredWeight(TensorView mapped) : TensorView(std::move(mapped)) {}  // NOLINT(google-explicit-constructor)
  /// Its bytes are mapped as long as `file` lasts, so that a CPU can use blocks in place.
  StoredWeight(TensorView mapped, std::shared_ptr<const void> file)
      : TensorView(std::move(mapped)), owner_(std::move(file)) {}
  /// It had to be computed, and lasts as long as this or a copy.
  StoredWeight(HostTensor computed)  // NOLINT(google-explicit-constructor)
      : TensorView(computed), owner_(std::make_shared<HostTensor>(std::move(computed))) {}

  explicit StoredWeight(PackedMatrix computed) : StoredWeight(std::move(computed.codes)) {
    scales_owner_ = std::make_shared<HostTensor>(std::move(computed.scales));
    scales = *scales_owner_;
  }

  /// Null if the bytes last only as long as their source.
  [[nodiscard]] const std::shared_ptr<const void>& owner() const { return owner_; }

  /// Set beside codes.
  std::optional<TensorView> scales;

 private:
  std::shared_ptr<const void> owner_;
  std::shared_ptr<const HostTensor> scales_owner_;
};

/// In the parameter's own shape. Codes and blocks become f32, and floats keep their type unless they have to be
/// transposed.
HostTensor floats_of(const Parameter& parameter, const StoredWeight& stored);

/// Rounds a matrix that is in the parameter's own shape, as a runtime keeps its blocks.
HostTensor blocks_of(const Parameter& matrix, const TensorView& weights, DType type);

/// It copies nothing that has the type already and is moved in.
HostTensor converted(HostTensor tensor, DType dtype);

/// A matrix without a low-bit format gets int8.
PackedMatrix pack_matrix(const Parameter& parameter, const TensorView& weights);

/// Writes the weight, its working copy, its packed codes, its rows for inference or its blocks, whichever the
/// runtime has.
void write_weight(Runtime& runtime, const Parameter& parameter, const TensorView& tensor);

using StoredWeights = std::function<StoredWeight(const Parameter&)>;
/// Streams parameters to a runtime one by one, and converts each to whatever form that holds it in.
void load_weights(Runtime& runtime, std::span<const Parameter> parameters, const StoredWeights& read);

/// Packs the master weights again, for those whose packed codes the runtime has. A training step does not.
void refresh_codes(Runtime& runtime, std::span<const Parameter> parameters);

/// The master weight, without padding.
HostTensor read_weight(const Runtime& runtime, const Parameter& parameter);

/// In f32. Of a matrix, or of each of several that lie one below the other.
HostTensor transposed(const TensorView& matrix, int64_t matrices = 1);

/// A model's files hold some matrices transposed: see Parameter::transposed_as. The last two give f32 for those.
/// Experts have a dimension of their own there.
Shape stored_shape(const Parameter& parameter);
HostTensor to_stored_layout(const Parameter& parameter, HostTensor tensor);
HostTensor from_stored_layout(const Parameter& parameter, HostTensor tensor);

/// Samples each from a stream of its own name, so that the same seed gives the same model on every device.
void initialize_weights(Runtime& runtime, std::span<const Parameter> parameters, uint64_t seed);

int64_t count_elements(std::span<const Parameter> parameters);

}  // namespace whelp
