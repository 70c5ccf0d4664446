#pragma once

#include <string>
#include <string_view>

#include "models/architecture.h"

// A name such as q4_k_m is a mix: it gives each matrix of a model a type of blocks, as llama-quantize does. Training,
// inference and export all ask here, so what is trained is what is exported.

namespace whelp {

struct Mix {
  std::string_view name;
  /// Of most matrices.
  DType type;
  /// GGUF's general.file_type
  int file_type;
  /// Whether some of the matrices of values, and of those that end an MLP, get more bits.
  bool is_medium = false;
};

/// Null if no mix has this name.
const Mix* find_mix(std::string_view name);
/// For a refusal, as in "q8_0, q6_k or q4_0".
std::string mix_names();

/// For Architecture::with_blocks. It leaves out the parameters that stay floats. Where rows are not whole blocks of 256
/// they get blocks of 32. A model that llama.cpp cannot run has more bits only in its head.
BlockTypes block_types(const Architecture& model, const Mix& mix);

}  // namespace whelp
