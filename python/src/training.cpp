#include "training.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "definition.h"
#include "spelling.h"
#include "whelp/data.h"

namespace whelp::python {
namespace {

nb::tuple to_pairs(const std::vector<ExampleLine>& lines) {
  nb::list pairs;
  for (const ExampleLine& line : lines) pairs.append(nb::make_tuple(line.text, line.learned));
  return nb::tuple(pairs);
}

nb::dict describe(const DataReport& report) {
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

SettingValues setting_values(const nb::dict& settings) {
  SettingValues values;
  for (const auto [key, value] : settings) {
    const auto name = nb::cast<std::string>(key);
    if (!nb::try_cast(value, values[name], false)) throw InputError(name + " cannot be " + nb::repr(value).c_str());
  }
  return values;
}

/// Gives the result, and what Python raised or None. A failure to save matters more than either, so it is thrown.
nb::tuple run_training(const nb::dict& given, const nb::dict& settings, const nb::callable& on_event,
                       const nb::callable& poll) {
  const TrainOptions options = train_options(given, settings);
  Watcher watcher(poll);
  const TrainCallbacks callbacks = train_callbacks(given, watcher, on_event);
  const TrainResult result = [&] {
    const nb::gil_scoped_release release;
    return train(options, callbacks);
  }();
  return nb::make_tuple(to_record(result), watcher.raised());
}

nb::dict run_planning(const nb::dict& given, const nb::dict& settings, const nb::callable& on_event,
                      const nb::callable& poll) {
  const TrainOptions options = train_options(given, settings);
  Watcher watcher(poll);
  const TrainCallbacks callbacks = train_callbacks(given, watcher, on_event);
  TrainPlan plan;
  watcher.run([&] { plan = plan_training(options, callbacks); });
  return to_record(plan);
}

nb::dict run_report(const nb::dict& given, const nb::dict& settings, const nb::callable& on_event,
                    const nb::callable& poll) {
  DataReportOptions options{.settings = setting_values(settings)};
  read_option(given, "data", options.data);
  read_option(given, "limit", options.limit);
  Watcher watcher(poll);
  const TrainCallbacks callbacks = train_callbacks(given, watcher, on_event);
  DataReport report;
  watcher.run([&] { report = report_data(options, callbacks); });
  return describe(report);
}

std::vector<std::string> names_of(const std::vector<SettingInfo>& settings) {
  std::vector<std::string> names;
  names.reserve(settings.size());
  for (const SettingInfo& setting : settings) names.push_back(setting.name);
  return names;
}

}  // namespace

TrainOptions train_options(const nb::dict& given, const nb::dict& settings) {
  TrainOptions options;
  read_option(given, "data", options.data);
  read_option(given, "out", options.out);
  read_option(given, "config", options.config);
  read_option(given, "resume", options.resume);
  if (given.contains("definition")) options.definition = to_definition(given["definition"]);
  options.settings = setting_values(settings);
  return options;
}

TrainCallbacks train_callbacks(const nb::dict& given, Watcher& watcher, const nb::callable& on_event) {
  const auto teller_of = [&](const char* kind, auto fields_of) {
    return [&watcher, &on_event, kind, fields_of](const auto&... news) {
      watcher.with_python([&] { on_event(kind, fields_of(news...)); });
    };
  };
  const auto notice = [](const Notice& message) { return record(Field{"text", spelled(message)}); };
  const auto download = [](std::string_view file, int64_t bytes, int64_t total) {
    const std::optional known = total >= 0 ? std::optional(total) : std::nullopt;
    return record(Field{"file", file}, Field{"bytes", bytes}, Field{"total_bytes", known});
  };
  const auto sample = [](int64_t step, std::string_view text) {
    return record(Field{"step", step}, Field{"text", text});
  };
  const auto figures = [](const auto& news) { return to_record(news); };
  TrainCallbacks callbacks{.on_notice = teller_of("notice", notice),
                           .on_download = teller_of("download", download),
                           .on_start = teller_of("plan", figures),
                           .on_step = teller_of("step", figures),
                           .on_validation = teller_of("validation", figures),
                           .on_sample = teller_of("sample", sample),
                           .should_stop = watcher.should_stop()};
  read_option(given, "validation_awaits_model", callbacks.validation_awaits_model);
  return callbacks;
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

nb::dict to_record(const TrainProgress& progress) {
  return record(Field{"step", progress.step}, Field{"loss", progress.loss}, Field{"lr", progress.lr},
                Field{"grad_norm", progress.grad_norm}, Field{"tokens", progress.tokens},
                Field{"skipped", progress.skipped}, Field{"tokens_per_s", progress.tokens_per_s},
                Field{"seconds_left", progress.seconds_left});
}

nb::dict to_record(const Validation& validation) {
  return record(Field{"step", validation.step}, Field{"loss", validation.loss}, Field{"best", validation.best});
}

nb::dict to_record(const TrainResult& result) {
  return record(Field{"steps", result.steps}, Field{"train_loss", result.train_loss},
                Field{"best_val_loss", result.best_val_loss}, Field{"best_step", result.best_step},
                Field{"tokens_per_s", result.tokens_per_s}, Field{"interrupted", result.interrupted});
}

void bind_training(nb::module_& module) {
  module.def("train", run_training).def("plan_training", run_planning).def("report_data", run_report);
  module.def("data_setting_names", [] { return names_of(data_settings()); });
  module.def("rank", own_rank);
  bind_trainer(module);
}

}  // namespace whelp::python
