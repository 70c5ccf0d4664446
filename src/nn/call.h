#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "core/error.h"
#include "nn/layer_graph.h"

namespace whelp::nn {

/// Of all the numbers that a value has for one token.
constexpr int64_t kMaxOutputs = 1 << 20;

/// A number in Step::details. It is rounded, since one that a user computes may differ in its last bits from one system
/// to another.
std::string detail(double number);
/// Of a norm, to follow its description. It is empty for 0.
std::string describe_offset(float offset);
/// As in "4 rows of 8".
std::string describe(const Rows& rows);

/// One call of a function of whelp/nn.h, on its way to becoming a step of a layer graph.
class Call {
 public:
  using Build = decltype(Step::build);

  /// The handles are the function's scope, if it has one, and its inputs.
  template <typename... Handles>
  explicit Call(std::string function, const Handles&... handles) : step{.function = std::move(function)} {
    (take(handles), ...);
  }

  /// Refuses a handle from another call of Definition::logits.
  void take(const Scope& scope);
  void take(const auto& input) {
    join(Access::layers(input));
    step.inputs.push_back(Access::index(input));
  }

  [[nodiscard]] const Sizes& sizes() const { return layers_->sizes_; }
  [[nodiscard]] const Step& input(int which) const { return layers_->steps_[step.inputs[which]]; }
  [[nodiscard]] Rows rows(int which = 0) const { return input(which).rows; }
  /// The name of `part` within the scope.
  [[nodiscard]] std::string inner_name(std::string_view part) const;

  /// A refusal begins with the function and its place.
  template <typename... Args>
  void require(bool holds, fmt::format_string<Args...> message, Args&&... args) const {
    if (!holds) refuse("{}: {}", place(), fmt::format(message, std::forward<Args>(args)...));
  }
  void require_size(std::string_view name, int64_t size, int64_t most) const;
  void require_rate(float rate) const;
  void require_norm(float epsilon, float offset) const;
  /// Of every input: that a token's numbers are not reshaped into several.
  void require_whole_rows() const;

  /// The parameters of the scope, or of a `part` of it, are those of a `layer`, which says all that they depend on but
  /// how they start.
  void claim(const std::string& layer, const Init& init = {}, std::string_view part = {});

  /// The name of the step's KV cache. Steps share one if they describe its `contents` alike.
  std::string cache_for(const std::string& contents);

  /// The result is an activation with this name.
  void label(std::string name) { label_ = std::move(name); }

  /// `details` are as in Step.
  template <typename Kind = Value>
  Kind gives(Rows rows, Build build, std::string details = {}) {
    step.is_table = std::is_same_v<Kind, Table>;
    return Access::make<Kind>(layers_, append(rows, std::move(build), std::move(details)));
  }
  /// For a step that changes nothing in a trained model.
  Value hands_on(Build build);
  Logits gives_logits(float soft_cap);
  Scope gives_scope(std::string_view part);

  /// Whatever the functions above do not fill in.
  Step step;

 private:
  void join(const std::shared_ptr<LayerGraph>& layers);
  int append(Rows rows, Build build, std::string details);
  [[nodiscard]] std::string place() const;

  std::shared_ptr<LayerGraph> layers_;
  std::string label_;
};

}  // namespace whelp::nn
