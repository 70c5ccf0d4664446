#include "whelp/bench.h"

#include <fmt/ranges.h>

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
  if (const auto& figures = result.finetune) {
    object.update({{"model_tflops_per_s", figures->model_tflops_per_s},
                   {"padding", figures->padding},
                   {"context", figures->context},
                   {"grad_accum", figures->grad_accum},
                   {"loss_chunk", figures->loss_chunk},
                   {"recomputed_blocks", figures->recomputed_blocks},
                   {"offloaded_gib", figures->offloaded_gib}});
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

std::string describe(const FinetuneFigures& figures, int64_t batch_size) {
  return fmt::format(
      "compute     {:.4g} model TFLOP/s\n"
      "batches     {} of {} x {} tokens, {:.1f}% padding\n"
      "recomputed  {} blocks, with {:.2f} GiB offloaded\n",
      figures.model_tflops_per_s, figures.grad_accum, batch_size, figures.context, 100 * figures.padding,
      figures.recomputed_blocks, figures.offloaded_gib);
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
                                    .model = arguments.text("model").value_or(""),
                                    .lora = arguments.integer("lora").value_or(0),
                                    .lora_modules = arguments.text("lora-modules").value_or(""),
                                    .max_memory = arguments.number("max-memory").value_or(0),
                                    .context = arguments.integer("context").value_or(0),
                                    .row_length = arguments.integer("row-length").value_or(0)},
                                   print_notice);
  if (json) {
    print_json(as_json(result));
    return kDone;
  }
  print_result(fmt::format("step        {:.3f} ms\n", result.step_ms));
  if (result.batch_size != 0) {
    print_result(fmt::format("speed       {} tokens/s\n", with_commas(static_cast<int64_t>(result.tokens_per_s))));
  }
  if (result.finetune) print_result(describe(*result.finetune, result.batch_size));
  print_result(fmt::format("memory      {:.2f} GiB\nfirst step  {:.2f} s\n", result.peak_gib, result.first_step_s));
  if (!result.profile.empty()) print_result(as_table(result.profile));
  return kDone;
}

}  // namespace

Command bench_command() {
  return {
      .name = "bench",
      .summary = "Time fine-tuning, a preset's training step, the optimizer, decoding or prefill",
      .positionals = {{"WORKLOAD", "finetune; a preset, such as gpt2-char or bdh-tiny; optimizer; decode; or prefill"}},
      .flags = with_device_flags({
          {"model", "SHAPE",
           fmt::format("For finetune: {}, or a config.json [qwen3-0.6b]. For decode and prefill: such a shape, a "
                       "preset, or a model's path [gpt2-124m]. All but the last get random weights",
                       fmt::join(finetune_shapes(), ", "))},
          {"batch-size", "N",
           "Sequences in a step; by default the preset's, for finetune 16,384 tokens, and for decode 1"},
          {"optimizer", "NAME", "adamw, sgd, adagrad, lamb or muon; by default the preset's"},
          {"quant", "FORMAT",
           "For BDH: train for int8, ternary or binary weights. For finetune, decode and prefill: blocks, such as "
           "q4_k_m. For the last two also int8"},
          {"recompute", "", "Gradient checkpointing for every layer"},
          {"profile", "", "Show each operation's time beside its floor"},
          {"lora", "N", "Train an adapter of this rank; 0 trains all the weights", "Fine-tuning"},
          {"lora-modules", "NAMES", "Its target modules, as in q_proj,v_proj; by default all in the layers",
           "Fine-tuning"},
          {"context", "N", "Tokens in a sequence; by default 2,048, or a row if that is longer", "Fine-tuning"},
          {"row-length", "N", "Tokens in every row; by default the rows are uneven, with a mean of 512", "Fine-tuning"},
          {"max-memory", "X", "GiB of the device's memory to stay within; 0 means no cap", "Fine-tuning"},
      }),
      .examples = {"whelp bench finetune --model qwen3-0.6b --lora 16", "whelp bench gpt2-124m --profile",
                   "whelp bench bdh-25m --quant ternary", "whelp bench optimizer",
                   "whelp bench decode --model smollm2-135m --quant int8", "whelp bench prefill --model model.gguf"},
      .run = run_bench};
}

}  // namespace whelp::app
