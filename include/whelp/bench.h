#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "whelp/error.h"
#include "whelp/options.h"

namespace whelp {

class Definition;

struct BenchOptions {
  /// A preset's name, "finetune", "optimizer", "decode" or "prefill". The last takes the options of "decode".
  std::string workload;
  DeviceChoice device;
  /// 0 means the preset's, for "finetune" the sequences of 16,384 tokens, and for "decode" one sequence.
  int64_t batch_size = 0;
  bool recompute = false;
  bool profile = false;
  /// As train() takes it; empty means the preset's.
  std::string optimizer;
  /// For BDH: "int8", "ternary" or "binary"; empty means floats. For "finetune": blocks, such as "q4_k_m". For
  /// "decode" and "prefill": as in ModelOptions.
  std::string quant;
  /// For "finetune": one of finetune_shapes(), or the config.json of a model, or its folder; empty
  /// means qwen3-0.6b. For "decode": one of those shapes, a preset, or a model's path, which has a slash or ends in
  /// .gguf; empty means gpt2-124m.
  std::string model;

  // For "finetune" alone. The first four are as train() takes them.
  int64_t lora = 0;
  std::string lora_modules;
  double max_memory = 0;
  /// 0 means 2,048, or the length of the rows if that is more.
  int64_t context = 0;
  /// The tokens of every row. 0 means uneven rows, with a mean of 512.
  int64_t row_length = 0;

  /// Asked between rounds. If it says yes, bench() throws an Error.
  std::function<bool()> should_stop;
  /// With a preset's name: this is timed at that preset's sizes, in place of its architecture.
  std::shared_ptr<const Definition> definition;
};

/// The calls of one operation at one size, summed over a step.
struct OperationTime {
  std::string operation;
  int64_t calls = 0;
  double ms = 0;
  /// What its matmuls or its traffic would take at the device's best measured rate, whichever is longer.
  double floor_ms = 0;
};

/// What the workload "finetune" did, and how the planner fitted it into memory.
struct FinetuneFigures {
  /// The matmuls and the attention that the real tokens need, without anything that is computed twice.
  double model_tflops_per_s = 0;
  /// Its share of the timed steps, from 0 to 1.
  double padding = 0;
  int64_t context = 0;
  /// The micro-batches of a step, each of BenchResult::batch_size sequences.
  int64_t grad_accum = 0;
  /// The most tokens that the output head takes at once.
  int64_t loss_chunk = 0;
  int64_t recomputed_blocks = 0;
  /// Checkpointed activations that wait in the host's memory.
  double offloaded_gib = 0;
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
  /// Without padding.
  double tokens_per_s = 0;
  /// All the tensors and workspaces on the device.
  double peak_gib = 0;
  /// From the call, through opening the device, planning and tuning, to the end of the first step.
  double first_step_s = 0;
  std::optional<FinetuneFigures> finetune;
  /// If asked for; the slowest first.
  std::vector<OperationTime> profile;
};

/// Times the very step that train() runs (forward, backward, clipping and the optimizer), on random tokens.
/// The workload "finetune" is that step for a model with random bf16 weights, on packed rows of which the last 70% have
/// labels.
/// The workload "optimizer" is an Optimizer's step alone, on gpt2-124m's parameters: unscaling, clipping, the update
/// and, in a 16-bit precision, the copy of the weights.
/// The workload "decode" generates as a Model does: 256 greedy tokens after a new prompt of 16.
/// A step gives each sequence one token, and bears its share of the prompts' time.
/// The workload "prefill" gives the first token after a new prompt of 512, or of the context if that is less. A step is
/// the share of one token of each prompt.
BenchResult bench(const BenchOptions& options, const NoticeCallback& on_notice = {});

/// The published models whose sizes the workload "finetune" knows.
std::vector<std::string> finetune_shapes();

}  // namespace whelp
