#pragma once

#include "conversions.h"
#include "watcher.h"
#include "whelp/train.h"

// What train and Trainer share.

namespace whelp::python {

TrainOptions train_options(const nb::dict& given, const nb::dict& settings);
/// Each becomes `on_event(kind, fields)`. They refer to the watcher and to `on_event`.
TrainCallbacks train_callbacks(const nb::dict& given, Watcher& watcher, const nb::callable& on_event);

nb::dict to_record(const TrainPlan& plan);
nb::dict to_record(const TrainProgress& progress);
nb::dict to_record(const Validation& validation);
nb::dict to_record(const TrainResult& result);

void bind_trainer(nb::module_& module);

}  // namespace whelp::python
