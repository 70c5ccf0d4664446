#pragma once

#include <nanobind/nanobind.h>

// The parts of the module whelp._core.

namespace whelp::python {

void bind_settings(nanobind::module_& module);
void bind_training(nanobind::module_& module);
void bind_model(nanobind::module_& module);
void bind_tensors(nanobind::module_& module);
void bind_bench(nanobind::module_& module);
void bind_nn(nanobind::module_& module);

}  // namespace whelp::python
