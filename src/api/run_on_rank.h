#pragma once

#include <optional>
#include <type_traits>

#include "api/open_device.h"
#include "distributed/process_group.h"
#include "train/run/planned_run.h"
#include "whelp/train.h"

namespace whelp {

/// One rank's part in a run, up to its first step. The members end in reverse, so the process group keeps watch while
/// the device is released.
class RunOnRank {
 public:
  /// Joins the other ranks.
  RunOnRank(const TrainOptions& options, const TrainCallbacks& callbacks);
  RunOnRank(const RunOnRank&) = delete;
  RunOnRank& operator=(const RunOnRank&) = delete;
  ~RunOnRank() = default;

  /// Whatever ends the work on one rank ends it on all.
  template <typename Work>
  std::invoke_result_t<Work> together(const Work& work) {
    try {
      return work();
    } catch (const std::exception& error) {
      abort_for(error);
      throw;
    } catch (...) {
      abort_for(Error("a callback has thrown"));
      throw;
    }
  }

  // In this order, of which a dry run takes only the second.
  void claim_folder();
  const PlannedRun& plan();
  void begin_folder();

  [[nodiscard]] const RunFolder& folder() const { return folder_; }
  /// Other ranks than 0 have only should_stop.
  [[nodiscard]] const TrainCallbacks& callbacks() const { return callbacks_; }

 private:
  void abort_for(const std::exception& error);

  TrainOptions options_;
  RunFolder folder_;
  ProcessGroup group_;
  TrainCallbacks callbacks_;
  std::optional<RunRequest> request_;
  ChosenDevice chosen_;
  std::optional<PlannedRun> run_;
};

/// Whether it only says that should_stop has ended some work, on this rank or another.
bool is_stop(const std::exception& error);

}  // namespace whelp
