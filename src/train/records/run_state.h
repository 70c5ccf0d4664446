#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "device/device.h"

namespace whelp {

constexpr double kNoLoss = std::numeric_limits<double>::quiet_NaN();

/// All that a run carries from step to step, other than tensors. Batches, dropout and the learning rate follow from
/// `step`.
struct RunState {
  /// How many steps are done.
  int64_t step = 0;
  /// The step after which the last whole validation ran.
  int64_t validated_step = 0;
  double train_loss = kNoLoss;
  /// Of the steps since that validation which were not skipped.
  double loss_sum = 0;
  int64_t loss_count = 0;
  /// Of the validations or, with nothing held out, of the mean training losses between them.
  double best_loss = kNoLoss;
  int64_t validations_since_best = 0;
  /// Without the overflows that a lower loss scale may cure.
  int64_t skipped_in_a_row = 0;
  /// Those that took the caller's own batch or learning rate, which do not follow from `step`.
  int64_t custom_steps = 0;

  /// Sequences that the device takes at once.
  int64_t micro_batch = 1;
  /// See PassShape::loss_chunk. A checkpoint need not say.
  std::optional<int64_t> loss_chunk;
  int64_t ranks = 1;
  /// See RunSpec::fingerprint.
  std::string fingerprint;
  /// In words, whatever else decides how the run rounds: the device, its precision, its threads.
  std::string platform;
  KernelPicks picks;
  /// See BaseModel::tokens_to_train.
  std::vector<int32_t> trainable_tokens;
};

}  // namespace whelp
