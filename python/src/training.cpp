#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "conversions.h"
#include "watcher.h"
#include "whelp/data.h"
#include "whelp/train.h"

namespace whelp::python {
namespace {

nb::tuple to_pairs(const std::vector<ExampleLine>& lines) {
  nb::list pairs;
  for (const ExampleLine& line : lines) pairs.append(nb::make_tuple(line.text, line.learned));
  return nb::tuple(pairs);
}

nb::dict to_record(const DataReport& report) {
  nb::list rows;
  for (const Example& row : report.rows) {
    rows.append(record(Field{"ids", row.ids}, Field{"labels", row.labels}, Field{"lines", to_pairs(row.lines)},
                       Field{"cut_tokens", row.cut_tokens}));
  }
  nb::list lengths;
  for (const LengthBin& bin : report.lengths)
    lengths.append(nb::make_tuple(bin.least_tokens, bin.most_tokens, bin.examples));
  const DataCounts& all = report.counts;
  const nb::dict counts =
      record(Field{"rows", all.rows}, Field{"examples", all.examples}, Field{"skipped", all.skipped},
             Field{"cut", all.cut}, Field{"duplicates", all.duplicates}, Field{"held_out", all.held_out},
             Field{"tokens", all.tokens}, Field{"labels", all.labels});
  return record(Field{"rows", rows}, Field{"counts", counts}, Field{"context", report.context},
                Field{"lengths", lengths});
}

nb::dict to_record(const TrainPlan& plan) {
  return record(Field{"model", plan.model}, Field{"device", plan.device}, Field{"precision", plan.precision},
                Field{"parameters", plan.parameters}, Field{"trainable_parameters", plan.trainable_parameters},
                Field{"vocabulary", plan.vocabulary}, Field{"train_tokens", plan.train_tokens},
                Field{"val_tokens", plan.val_tokens}, Field{"steps", plan.steps}, Field{"epochs", plan.epochs},
                Field{"context", plan.context}, Field{"batch_size", plan.batch_size},
                Field{"grad_accum", plan.grad_accum}, Field{"ranks", plan.ranks},
                Field{"memory_bytes", plan.memory.total}, Field{"recomputed_blocks", plan.recomputed_blocks},
                Field{"offloaded_bytes", plan.memory.offloaded}, Field{"first_row", to_pairs(plan.first_row)});
}

SettingValues setting_values(const nb::dict& settings) {
  SettingValues values;
  for (const auto [key, value] : settings) {
    const auto name = nb::cast<std::string>(key);
    if (!nb::try_cast(value, values[name], false)) throw InputError(name + " cannot be " + nb::repr(value).c_str());
  }
  return values;
}

TrainOptions train_options(const nb::dict& given, const nb::dict& settings) {
  TrainOptions options;
  read_option(given, "data", options.data);
  read_option(given, "out", options.out);
  read_option(given, "config", options.config);
  read_option(given, "resume", options.resume);
  options.settings = setting_values(settings);
  return options;
}

/// Each becomes `on_event(kind, fields)`.
TrainCallbacks train_callbacks(Watcher& watcher, const nb::callable& on_event) {
  const auto tell = [&watcher, &on_event](const char* kind, const auto&... fields) {
    watcher.with_python([&] { on_event(kind, record(fields...)); });
  };
  TrainCallbacks callbacks;
  callbacks.on_notice = [&](std::string_view text) {
    watcher.with_python([&] { on_event("notice", record(Field{"text", to_str(text)})); });
  };
  callbacks.on_download = [tell](std::string_view file, int64_t bytes, int64_t total) {
    const std::optional known = total >= 0 ? std::optional(total) : std::nullopt;
    tell("download", Field{"file", file}, Field{"bytes", bytes}, Field{"total_bytes", known});
  };
  callbacks.on_start = [&](const TrainPlan& plan) { watcher.with_python([&] { on_event("plan", to_record(plan)); }); };
  callbacks.on_step = [tell](const TrainProgress& progress) {
    tell("step", Field{"step", progress.step}, Field{"loss", progress.loss},
         Field{"tokens_per_s", progress.tokens_per_s}, Field{"seconds_left", progress.seconds_left});
  };
  callbacks.on_validation = [tell](const Validation& validation) {
    tell("validation", Field{"step", validation.step}, Field{"loss", validation.loss}, Field{"best", validation.best});
  };
  callbacks.on_sample = [tell](int64_t step, std::string_view text) {
    tell("sample", Field{"step", step}, Field{"text", text});
  };
  callbacks.should_stop = watcher.should_stop();
  return callbacks;
}

/// Gives the result, and what Python raised or None. A failure to save matters more than either, so it is thrown.
nb::tuple run_training(const nb::dict& given, const nb::dict& settings, const nb::callable& on_event,
                       const nb::callable& poll) {
  const TrainOptions options = train_options(given, settings);
  Watcher watcher(poll);
  TrainCallbacks callbacks = train_callbacks(watcher, on_event);
  read_option(given, "validation_awaits_model", callbacks.validation_awaits_model);
  const TrainResult result = [&] {
    const nb::gil_scoped_release release;
    return train(options, callbacks);
  }();
  return nb::make_tuple(record(Field{"steps", result.steps}, Field{"train_loss", result.train_loss},
                               Field{"best_val_loss", result.best_val_loss}, Field{"best_step", result.best_step},
                               Field{"tokens_per_s", result.tokens_per_s}, Field{"interrupted", result.interrupted}),
                        watcher.raised());
}

nb::dict run_planning(const nb::dict& given, const nb::dict& settings, const nb::callable& on_event,
                      const nb::callable& poll) {
  const TrainOptions options = train_options(given, settings);
  Watcher watcher(poll);
  TrainPlan plan;
  watcher.run([&] { plan = plan_training(options, train_callbacks(watcher, on_event)); });
  return to_record(plan);
}

nb::dict run_report(const nb::dict& given, const nb::dict& settings, const nb::callable& on_event,
                    const nb::callable& poll) {
  DataReportOptions options{.settings = setting_values(settings)};
  read_option(given, "data", options.data);
  read_option(given, "limit", options.limit);
  Watcher watcher(poll);
  DataReport report;
  watcher.run([&] { report = report_data(options, train_callbacks(watcher, on_event)); });
  return to_record(report);
}

std::vector<std::string> names_of(const std::vector<SettingInfo>& settings) {
  std::vector<std::string> names;
  names.reserve(settings.size());
  for (const SettingInfo& setting : settings) names.push_back(setting.name);
  return names;
}

}  // namespace

void bind_training(nb::module_& module) {
  module.def("train", run_training).def("plan_training", run_planning).def("report_data", run_report);
  module.def("setting_names", [] { return names_of(training_settings()); });
  module.def("data_setting_names", [] { return names_of(data_settings()); });
  module.def("rank", own_rank);
}

}  // namespace whelp::python
