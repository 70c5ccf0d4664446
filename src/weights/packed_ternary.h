#pragma once

#include <string>
#include <vector>

#include "weights/source.h"

// A ternary matrix as transformers packs it. Each byte holds a column's codes + 1 from four rows that lie a quarter of
// the matrix apart, the first in its lowest bits, and a second tensor holds one number to scale them by.

namespace whelp {

inline bool is_stored_as_codes(const Parameter& matrix) {
  return matrix.quantization.stored != Quantization::Stored::floats;
}

inline std::string ternary_scale_key(const std::string& key) { return key + "_scale"; }

/// Those two tensors. `key` is that of the codes.
std::vector<TensorSource::Entry> packed_ternary_entries(const Parameter& matrix, const std::string& key);

/// As a PackedMatrix. Refuses a code or a scale that no such matrix has.
StoredWeight read_packed_ternary(const Parameter& matrix, const TensorView& bytes, const TensorView& scale);

}  // namespace whelp
