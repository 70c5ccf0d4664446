#pragma once

#include <filesystem>
#include <span>

#include "device/runtime.h"
#include "io/safetensors.h"
#include "train/records/run_state.h"
#include "whelp/error.h"

namespace whelp {

/// A checkpoint that is whole, but from a later whelp.
class NewerCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

/// One safetensors file of these weights and the optimizer's state, with `state` in its metadata, and a checksum. It is
/// written atomically, and holds no time and no path. See write_safetensors for the queue.
void write_checkpoint(const std::filesystem::path& path, const RunState& state, const Runtime& runtime,
                      std::span<const Parameter> parameters, WorkQueue* queue = nullptr);

class Checkpoint {
 public:
  /// Reads all of the file, and refuses a damaged one.
  explicit Checkpoint(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }
  [[nodiscard]] const RunState& state() const { return state_; }
  /// Only a run in f16 saves one.
  [[nodiscard]] bool has_loss_scale() const;

  /// The runtime has reserved a training step's plans. Refuses tensors of another model.
  void restore(Runtime& runtime, std::span<const Parameter> parameters) const;

 private:
  SafetensorsFile file_;
  RunState state_;
};

}  // namespace whelp
