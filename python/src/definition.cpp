#include "definition.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include <utility>

namespace whelp::python {
namespace {

namespace nb = nanobind;

/// Over a `Recorder` of _definition.py.
class PythonDefinition final : public Definition {
 public:
  explicit PythonDefinition(nb::object recorder)
      : model_type_(nb::cast<std::string>(recorder.attr("model_type"))),
        hyperparameters_(nb::cast<Hyperparameters>(recorder.attr("hyperparameters"), false)),
        recorder_(recorder.release()) {}
  PythonDefinition(const PythonDefinition&) = delete;
  PythonDefinition& operator=(const PythonDefinition&) = delete;

  /// A thread that holds the GIL may be waiting for this one, so the interpreter lets go of the object when it can.
  ~PythonDefinition() override {
    const auto let_go = [](void* object) {
      Py_DecRef(static_cast<PyObject*>(object));
      return 0;
    };
    if (nb::is_alive()) Py_AddPendingCall(let_go, recorder_.ptr());
  }

  [[nodiscard]] std::string model_type() const override { return model_type_; }
  [[nodiscard]] Hyperparameters hyperparameters() const override { return hyperparameters_; }

  [[nodiscard]] nn::Logits logits(const nn::Scope& root, const nn::Sizes& sizes) const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<nn::Logits>(recorder_.attr("logits")(nn::Scope(root), nn::Sizes(sizes)));
  }

  [[nodiscard]] std::shared_ptr<const Definition> restored(const Hyperparameters& stored) const override {
    const nb::gil_scoped_acquire gil;
    nb::object recorder = recorder_.attr("restored")(stored);
    return recorder.is_none() ? nullptr : std::make_shared<PythonDefinition>(std::move(recorder));
  }

 private:
  std::string model_type_;
  Hyperparameters hyperparameters_;
  /// It owns a reference.
  nb::handle recorder_;
};

}  // namespace

std::shared_ptr<const Definition> to_definition(nb::handle given) {
  if (given.is_none()) return nullptr;
  return std::make_shared<PythonDefinition>(nb::module_::import_("whelp._definition").attr("Recorder")(given));
}

}  // namespace whelp::python
