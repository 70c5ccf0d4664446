#include "whelp/bench.h"

#include <nanobind/stl/string.h>

#include "bindings.h"
#include "conversions.h"
#include "definition.h"
#include "spelling.h"
#include "watcher.h"

namespace whelp::python {
namespace {

BenchOptions bench_options(const nb::dict& given) {
  BenchOptions options;
  read_option(given, "workload", options.workload);
  options.device = device_choice(given);
  read_option(given, "batch_size", options.batch_size);
  read_option(given, "recompute", options.recompute);
  read_option(given, "profile", options.profile);
  read_option(given, "optimizer", options.optimizer);
  read_option(given, "quant", options.quant);
  read_option(given, "model", options.model);
  read_option(given, "lora", options.lora);
  read_option(given, "lora_modules", options.lora_modules);
  read_option(given, "max_memory", options.max_memory);
  read_option(given, "context", options.context);
  read_option(given, "row_length", options.row_length);
  if (given.contains("definition")) options.definition = to_definition(given["definition"]);
  return options;
}

nb::dict describe(const BenchResult& result) {
  nb::list profile;
  for (const auto& [operation, calls, ms, floor_ms] : result.profile) {
    profile.append(
        record(Field{"operation", operation}, Field{"calls", calls}, Field{"ms", ms}, Field{"floor_ms", floor_ms}));
  }
  nb::dict fields = record(Field{"device", result.device}, Field{"hardware", result.hardware},
                           Field{"precision", result.precision}, Field{"batch_size", result.batch_size},
                           Field{"step_ms", result.step_ms}, Field{"tokens_per_s", result.tokens_per_s},
                           Field{"peak_gib", result.peak_gib}, Field{"first_step_s", result.first_step_s});
  fields["profile"] = profile;
  if (const auto& figures = result.finetune) {
    fields.update(record(Field{"model_tflops_per_s", figures->model_tflops_per_s}, Field{"padding", figures->padding},
                         Field{"context", figures->context}, Field{"grad_accum", figures->grad_accum},
                         Field{"loss_chunk", figures->loss_chunk},
                         Field{"recomputed_blocks", figures->recomputed_blocks},
                         Field{"offloaded_gib", figures->offloaded_gib}));
  }
  return fields;
}

nb::dict run_bench(const nb::dict& given, const nb::callable& on_notice, const nb::callable& poll) {
  BenchOptions options = bench_options(given);
  Watcher watcher(poll);
  options.should_stop = watcher.should_stop();
  const auto tell = [&](const Notice& notice) { watcher.with_python([&] { on_notice(spelled(notice)); }); };
  BenchResult result;
  watcher.run([&] { result = bench(options, tell); });
  return describe(result);
}

}  // namespace

void bind_bench(nb::module_& module) { module.def("bench", run_bench); }

}  // namespace whelp::python
