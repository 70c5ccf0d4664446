#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "whelp/error.h"
#include "whelp/options.h"

namespace whelp {

struct BenchOptions {
  /// A preset's name, "optimizer" or "decode".
  std::string workload;
  DeviceChoice device;
  /// 0 means the preset's, and for "decode" one sequence.
  int64_t batch_size = 0;
  bool recompute = false;
  bool profile = false;
  /// As train() takes it; empty means the preset's.
  std::string optimizer;
  /// For BDH: "int8", "ternary" or "binary"; empty means floats. For "decode": as in ModelOptions.
  std::string quant;
  /// The preset that "decode" runs; empty means gpt2-124m.
  std::string model;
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
  /// This and tokens_per_s are 0 for the workload "optimizer".
  int64_t batch_size = 0;
  /// The median of five rounds, after one to warm up. A round in which a step overflowed is run again.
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
/// The workload "optimizer" is an Optimizer's step alone, on gpt2-124m's parameters: unscaling, clipping, the update
/// and, in a 16-bit precision, the copy of the weights.
/// The workload "decode" generates as a Model does, with random weights: 256 greedy tokens after a new prompt of 16.
/// A step gives each sequence one token, and bears its share of the prompts' time.
BenchResult bench(const BenchOptions& options, const NoticeCallback& on_notice = {});

}  // namespace whelp
