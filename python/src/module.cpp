#include <exception>

#include "bindings.h"
#include "conversions.h"
#include "spelling.h"
#include "whelp/error.h"
#include "whelp/ranks.h"

namespace whelp::python {
namespace {

void translate(const std::exception_ptr& thrown, void* module) {
  const auto raise = [&](const char* type, const Error& error) {
    PyErr_SetObject(nb::handle(static_cast<PyObject*>(module)).attr(type).ptr(), spelled(error.message()).ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    raise("InputError", error);
  } catch (const RelayedError& error) {
    raise(error.is_input_error ? "InputError" : "Error", error);
  } catch (const Error& error) {
    raise("Error", error);
  }
}

void bind_errors(nb::module_& module) {
  const nb::object error = nb::steal(PyErr_NewExceptionWithDoc(
      "whelp.Error", "Any failure. The message names the cause and, where there is one, the remedy.", nullptr,
      nullptr));
  module.attr("Error") = error;
  module.attr("InputError") = nb::steal(PyErr_NewExceptionWithDoc(
      "whelp.InputError", "A failure that the caller can mend by giving other files, options or text.",
      nb::make_tuple(error, nb::handle(PyExc_ValueError)).ptr(), nullptr));
  // The translator outlives any other reference to the module.
  nb::register_exception_translator(translate, module.inc_ref().ptr());
}

}  // namespace
}  // namespace whelp::python

NB_MODULE(_core, module) {
  // Python never frees what a daemon thread holds, and a forked child must not free what it inherits.
  nanobind::set_leak_warnings(false);
  module.def("never_free", [](nanobind::handle object) { object.inc_ref(); });

  module.attr("__version__") = WHELP_VERSION;
  whelp::python::bind_errors(module);
  whelp::python::bind_settings(module);
  whelp::python::bind_training(module);
  whelp::python::bind_model(module);
  whelp::python::bind_tensors(module);
  whelp::python::bind_bench(module);
  whelp::python::bind_nn(module);
}
