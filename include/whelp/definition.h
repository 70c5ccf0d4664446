#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>

#include "whelp/nn.h"

namespace whelp {

/// The first alternative is Python's None.
using Hyperparameter = std::variant<std::monostate, bool, int64_t, double, std::string>;
using Hyperparameters = std::map<std::string, Hyperparameter>;

/// An architecture of the caller's own. Give it to train() as TrainOptions::definition, and with the run's folder
/// as ModelOptions::definition or ExportOptions::definition.
class Definition {
 public:
  Definition() = default;
  Definition(const Definition&) = default;
  Definition& operator=(const Definition&) = default;
  virtual ~Definition() = default;

  /// Its name in config.json: up to 64 of a-z, 0-9, `_` and `-`, and not that of a model that whelp has.
  [[nodiscard]] virtual std::string model_type() const = 0;

  /// Describes the way from a token to the logits of the next one. It must describe the same whenever the sizes are the
  /// same. It is called before any work begins, on the thread of train() or of Model's constructor, and what it throws
  /// leaves them unchanged.
  [[nodiscard]] virtual nn::Logits logits(const nn::Scope& root, const nn::Sizes& sizes) const = 0;

  /// Whatever `logits` depends on beside the sizes, such as this object's members. config.json keeps them, and a run
  /// resumes, or a model opens, only with the same.
  [[nodiscard]] virtual Hyperparameters hyperparameters() const { return {}; }

  /// May give a definition that has the hyperparameters of a stored model, which then opens it in place of this one.
  [[nodiscard]] virtual std::shared_ptr<const Definition> restored(const Hyperparameters& /*stored*/) const {
    return nullptr;
  }
};

}  // namespace whelp
