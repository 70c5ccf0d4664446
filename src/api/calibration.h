#pragma once

#include <filesystem>
#include <memory>

#include "weights/model_store.h"
#include "whelp/divergence.h"
#include "whelp/export.h"

namespace whelp {

/// The data of a calibrated export, and the blocks that it gives. The device holds one layer of the model at a time.
class Calibration {
 public:
  /// Reads ExportOptions::calibrate or, if that is empty, the data of a tuned run. Gives null for any other model, and
  /// with a notice for a run whose data is no longer at hand. `weights` are those to export, with any adapter merged.
  /// The source and the options outlive the result.
  static std::unique_ptr<Calibration> open(ModelStore& source, StoredWeights weights, BlockTypes types,
                                           const ExportOptions& options, const NoticeCallback& on_notice);
  Calibration(const Calibration&) = delete;
  Calibration& operator=(const Calibration&) = delete;
  ~Calibration();

  /// Its blocks, or else the weight as it was given. The first call does all the work, and leaves the blocks in a
  /// nameless file beside ExportOptions::out.
  StoredWeight weight(const Parameter& parameter);

  /// Runs the written file and the source on what was held out or, if nothing was, on what it was calibrated on.
  Divergence compare(const std::filesystem::path& written);
  [[nodiscard]] bool has_held_out() const;

 private:
  struct State;
  explicit Calibration(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace whelp
