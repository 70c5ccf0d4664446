#include "nn/call.h"

#include <cmath>

namespace whelp::nn {

void Call::require_size(std::string_view name, int64_t size, int64_t most) const {
  require(size >= 1 && size <= most, "{} must be from 1 to {}, not {}", name, most, size);
}

void Call::require_rate(float rate) const {
  require(rate >= 0 && rate < 1, "the rate of dropout must be at least 0 and below 1, not {}", rate);
}

void Call::require_whole_rows() const {
  for (int input = 0; input < std::ssize(step_.inputs); ++input) {
    const auto [count, width] = rows(input);
    require(count == 1 || blueprint_->step(step_.inputs[input]).function == "table",
            "it takes one row for each token, not {} of {}: reshape them to a width of {}", count, width,
            count * width);
  }
}

void Call::claim(const std::string& layer, const Init& init) {
  require(!step_.scope.empty(), "its parameters need a name: give it a scope such as root / \"name\"");
  require(std::isfinite(init.mean) && std::isfinite(init.deviation) && init.deviation >= 0,
          "parameters cannot start with a mean of {} and a deviation of {}", init.mean, init.deviation);
  blueprint_->claim(step_.scope, layer);
}

Value Call::hands_on(Build build) {
  step_.is_identity = true;
  return gives(rows(), std::move(build));
}

void Call::join(const std::shared_ptr<Blueprint>& blueprint) {
  if (blueprint->is_finished() || (blueprint_ && blueprint_ != blueprint)) {
    refuse("{}: it was given a value, table or scope from another call of Definition::logits; keep none between calls",
           step_.title());
  }
  blueprint_ = blueprint;
}

void Call::take(const Scope& scope) {
  step_.scope = Access::blueprint(scope)->scope(Access::index(scope));
  join(Access::blueprint(scope));
}

std::string Call::place() const {
  if (!step_.scope.empty()) return step_.title();
  // A sum has no name, so the nearest layer before it says where it is.
  for (const Blueprint::Step* step = &step_; !step->inputs.empty();) {
    step = &blueprint_->step(step->inputs.back());
    if (!step->scope.empty()) return fmt::format("{} after {}", step_.title(), step->title());
  }
  return step_.title();
}

}  // namespace whelp::nn
