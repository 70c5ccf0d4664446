#include "whelp/bench.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "device_flags.h"

namespace whelp::app {
namespace {

nlohmann::ordered_json as_json(const BenchResult& result) {
  nlohmann::ordered_json object{{"device", result.device},       {"hardware", result.hardware},
                                {"precision", result.precision}, {"batch_size", result.batch_size},
                                {"step_ms", result.step_ms},     {"tokens_per_s", result.tokens_per_s},
                                {"peak_gib", result.peak_gib},   {"first_step_s", result.first_step_s}};
  if (result.batch_size == 0) {
    object.erase("batch_size");
    object.erase("tokens_per_s");
  }
  for (const auto& [operation, calls, ms, floor_ms] : result.profile) {
    object["profile"].push_back({{"operation", operation}, {"calls", calls}, {"ms", ms}, {"floor_ms", floor_ms}});
  }
  return object;
}

std::string as_table(const std::vector<OperationTime>& profile) {
  OperationTime total{"total"};
  std::string table = fmt::format("\n{:>9} {:>9} {:>6}  {}\n", "ms", "floor ms", "calls", "operation");
  const auto add_line = [&](const OperationTime& row) {
    table += fmt::format("{:9.3f} {:9.3f} {:6}  {}\n", row.ms, row.floor_ms, row.calls, row.operation);
  };
  for (const OperationTime& row : profile) {
    add_line(row);
    total = {total.operation, total.calls + row.calls, total.ms + row.ms, total.floor_ms + row.floor_ms};
  }
  add_line(total);
  return table;
}

ExitStatus run_bench(const Arguments& arguments) {
  const bool json = arguments.on("json");
  const BenchResult result = bench({.workload = arguments.list("WORKLOAD").front(),
                                    .device = device_choice(arguments),
                                    .batch_size = arguments.integer("batch-size").value_or(0),
                                    .recompute = arguments.on("recompute"),
                                    .profile = arguments.on("profile"),
                                    .optimizer = arguments.text("optimizer").value_or(""),
                                    .quant = arguments.text("quant").value_or(""),
                                    .model = arguments.text("model").value_or("")},
                                   print_notice);
  if (json) {
    print_json(as_json(result));
    return kDone;
  }
  print_result(fmt::format("step        {:.3f} ms\n", result.step_ms));
  if (result.batch_size != 0) {
    print_result(fmt::format("speed       {} tokens/s\n", with_commas(static_cast<int64_t>(result.tokens_per_s))));
  }
  print_result(fmt::format("memory      {:.2f} GiB\nfirst step  {:.2f} s\n", result.peak_gib, result.first_step_s));
  if (!result.profile.empty()) print_result(as_table(result.profile));
  return kDone;
}

}  // namespace

Command bench_command() {
  return {.name = "bench",
          .summary = "Time a preset's training step on random tokens, the optimizer alone, or decoding",
          .positionals = {{"WORKLOAD", "A preset, such as gpt2-char, smollm2-135m or bdh-tiny; optimizer; or decode"}},
          .flags = with_device_flags({
              {"model", "PRESET", "For decode: the model, with random weights [gpt2-124m]"},
              {"batch-size", "N", "Sequences in a step; by default the preset's, and for decode 1"},
              {"optimizer", "NAME", "adamw, sgd, adagrad, lamb or muon; by default the preset's"},
              {"quant", "FORMAT", "For BDH: train for int8, ternary or binary weights. For decode: int8"},
              {"recompute", "", "Save memory by computing each block again in the backward pass"},
              {"profile", "", "Show each operation's time beside its floor"},
          }),
          .examples = {"whelp bench gpt2-124m --profile", "whelp bench bdh-25m --quant ternary",
                       "whelp bench optimizer", "whelp bench decode --model smollm2-135m --quant int8"},
          .run = run_bench};
}

}  // namespace whelp::app
