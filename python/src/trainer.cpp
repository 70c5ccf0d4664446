#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>

#include "arrays.h"
#include "generate_options.h"
#include "training.h"

namespace whelp::python {
namespace {

StepOptions step_options(const nb::dict& given) {
  StepOptions options;
  if (given.contains("ids")) {
    TrainBatch& batch = options.batch.emplace();
    read_option(given, "ids", batch.ids);
    read_option(given, "labels", batch.labels);
  }
  if (given.contains("lr")) read_option(given, "lr", options.lr.emplace());
  return options;
}

/// A Trainer whose calls run without the GIL. What Python raises meanwhile, in the callback or for Ctrl-C, finishes the
/// run, and is then raised again. The package makes one call at a time, and none after close().
class WatchedTrainer {
 public:
  WatchedTrainer(const nb::dict& given, const nb::dict& settings, nb::callable on_event, nb::callable poll)
      : watcher_(std::move(poll)), on_event_(std::move(on_event)) {
    const TrainOptions options = train_options(given, settings);
    const TrainCallbacks callbacks = train_callbacks(given, watcher_, on_event_);
    watcher_.run([&] { trainer_.emplace(options, callbacks); });
  }

  nb::dict plan() { return to_record(trainer().plan()); }
  int64_t steps_taken() { return trainer().steps_taken(); }
  bool has_failed() { return trainer().has_failed(); }
  std::vector<std::string> weight_names() { return trainer().weight_names(); }

  std::vector<int32_t> tokenize(const nb::dict& given) {
    std::string text;
    read_option(given, "text", text);
    return call(&Trainer::tokenize, text);
  }

  std::optional<nb::dict> step(const nb::dict& given) {
    const std::optional<TrainProgress> progress = call(&Trainer::step, step_options(given));
    return progress ? std::optional(to_record(*progress)) : std::nullopt;
  }
  bool queue_step(const nb::dict& given) { return call(&Trainer::queue_step, step_options(given)); }
  nb::dict evaluate() { return to_record(call(&Trainer::evaluate)); }

  std::string generate(const nb::dict& given) {
    const auto goes_on = [should_stop = watcher_.should_stop()](std::string_view) { return !should_stop(); };
    return call(&Trainer::generate, generate_options(given), goes_on).text;
  }

  NumpyArray weight(const std::string& name) { return to_numpy(call(&Trainer::weight, name)); }
  NumpyArray gradient(const std::string& name) { return to_numpy(call(&Trainer::gradient, name)); }

  void save() {
    run([&] { trainer().save(); });
  }
  void save_model(const std::filesystem::path& folder) {
    run([&] { trainer().save_model(folder); });
  }
  nb::dict finish() { return to_record(call(&Trainer::finish)); }

  /// Ranks wait here for one another.
  void close() {
    const nb::gil_scoped_release release;
    trainer_.reset();
  }

 private:
  Trainer& trainer() { return trainer_.value(); }

  void run(const std::function<void()>& work) {
    {
      const nb::gil_scoped_release release;
      try {
        work();
      } catch (const Error&) {
        if (!watcher_.has_raised()) throw;
      }
      // A failure to save matters more than what Python raised, and this throws it.
      if (watcher_.has_raised()) trainer().finish();
    }
    watcher_.raise();
  }

  template <typename Method, typename... Arguments>
  std::invoke_result_t<Method, Trainer&, const Arguments&...> call(Method method, const Arguments&... arguments) {
    std::invoke_result_t<Method, Trainer&, const Arguments&...> result{};
    run([&] { result = std::invoke(method, trainer(), arguments...); });
    return result;
  }

  Watcher watcher_;
  nb::callable on_event_;
  std::optional<Trainer> trainer_;
};

}  // namespace

void bind_trainer(nb::module_& module) {
  nb::class_<WatchedTrainer>(module, "Trainer")
      .def(nb::init<const nb::dict&, const nb::dict&, nb::callable, nb::callable>())
      .def("plan", &WatchedTrainer::plan)
      .def("steps_taken", &WatchedTrainer::steps_taken)
      .def("has_failed", &WatchedTrainer::has_failed)
      .def("weight_names", &WatchedTrainer::weight_names)
      .def("tokenize", &WatchedTrainer::tokenize)
      .def("step", &WatchedTrainer::step)
      .def("queue_step", &WatchedTrainer::queue_step)
      .def("evaluate", &WatchedTrainer::evaluate)
      .def("generate", &WatchedTrainer::generate)
      .def("weight", &WatchedTrainer::weight)
      .def("gradient", &WatchedTrainer::gradient)
      .def("save", &WatchedTrainer::save)
      .def("save_model", &WatchedTrainer::save_model)
      .def("finish", &WatchedTrainer::finish)
      .def("close", &WatchedTrainer::close);
}

}  // namespace whelp::python
