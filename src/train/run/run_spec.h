#pragma once

#include <string>

#include "data/batches/examples.h"
#include "train/config/settings.h"

namespace whelp {

/// In a fingerprint, the data's part comes first. These two come before that of LoRA's frozen weights, and before a
/// definition's checksum.
constexpr char kBaseMark = '+';
constexpr char kDefinitionMark = '/';

/// A run with nothing left open.
struct RunSpec {
  Settings settings;
  DataSet examples;
  /// Of all that a checkpoint does not hold: the data, LoRA's frozen weights, and a definition's computation.
  std::string fingerprint;
  /// With LoRA, that of the frozen weights alone. Finding it reads all of them.
  std::string base_fingerprint;
  /// One that the run had before, and that its checkpoints may still have: see V1Migration.
  std::string former_fingerprint;
};

}  // namespace whelp
