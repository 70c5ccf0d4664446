#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "nn/blueprint.h"

namespace whelp::nn {

/// One call of a function of whelp/nn.h, on its way to becoming a step of a blueprint.
class Call {
 public:
  using Rows = Blueprint::Rows;
  using Build = decltype(Blueprint::Step::build);

  /// The handles are the function's scope, if it has one, and its inputs. Refuses those of another call of logits.
  template <typename... Handles>
  explicit Call(std::string function, const Handles&... handles) : step_{.function = std::move(function)} {
    (take(handles), ...);
  }

  [[nodiscard]] const Sizes& sizes() const { return blueprint_->sizes(); }
  /// Of an input.
  [[nodiscard]] Rows rows(int input = 0) const { return blueprint_->step(step_.inputs[input]).rows; }

  /// A refusal begins with the function and its place.
  template <typename... Args>
  void require(bool holds, fmt::format_string<Args...> message, Args&&... args) const {
    if (!holds) refuse("{}: {}", place(), fmt::format(message, std::forward<Args>(args)...));
  }
  void require_size(std::string_view name, int64_t size, int64_t most) const;
  void require_rate(float rate) const;
  /// Of every input: that a token's numbers are not reshaped into several.
  void require_whole_rows() const;

  /// The scope's parameters are those of a `layer`, which says all that they depend on but how they start.
  void claim(const std::string& layer, const Init& init = {});

  /// `details` are as in Blueprint::Step.
  template <typename Kind = Value>
  Kind gives(Rows rows, Build build, std::string details = {}) {
    step_.rows = rows;
    step_.details = std::move(details);
    step_.build = std::move(build);
    return Access::make<Kind>(blueprint_, blueprint_->add_step(std::move(step_)));
  }
  /// For a step that changes nothing in a trained model.
  Value hands_on(Build build);

 private:
  void join(const std::shared_ptr<Blueprint>& blueprint);
  void take(const Scope& scope);
  void take(const auto& input) {
    join(Access::blueprint(input));
    step_.inputs.push_back(Access::index(input));
  }
  [[nodiscard]] std::string place() const;

  std::shared_ptr<Blueprint> blueprint_;
  Blueprint::Step step_;
};

}  // namespace whelp::nn
