#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "whelp/error.h"
#include "whelp/options.h"

namespace whelp {

struct BenchOptions {
  /// A preset's name.
  std::string workload;
  DeviceChoice device;
  /// 0 means the preset's.
  int64_t batch_size = 0;
  bool recompute = false;
  bool profile = false;
};

/// The calls of one operation at one size, summed over a step.
struct OperationTime {
  std::string operation;
  int64_t calls = 0;
  double ms = 0;
  /// What its products or its traffic would take at the device's best measured rate, whichever is longer.
  double floor_ms = 0;
};

struct BenchResult {
  /// Its id, and the name of its hardware.
  std::string device;
  std::string hardware;
  std::string precision;
  int64_t batch_size = 0;
  /// The median of five rounds, after one to warm up.
  double step_ms = 0;
  double tokens_per_s = 0;
  /// All the tensors and workspaces on the device.
  double peak_gib = 0;
  /// From the call, through opening the device, planning and tuning, to the end of the first step.
  double first_step_s = 0;
  /// If asked for; the slowest first.
  std::vector<OperationTime> profile;
};

/// Times the very step that train() runs (forward, backward, clipping and the optimizer), on random tokens.
BenchResult bench(const BenchOptions& options, const NoticeCallback& on_notice = {});

}  // namespace whelp
