#include "nn/call.h"

#include <algorithm>
#include <cmath>

#include "io/messages.h"
#include "nn/limits.h"

namespace whelp::nn {
namespace {

constexpr size_t kMaxSteps = 64 * kMaxLayers;
constexpr size_t kLongestName = 200;

bool is_plain(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' || c == '-' || c == '.';
}

}  // namespace

std::string detail(double number) { return fmt::format("{:.4e}", number); }

std::string describe_offset(float offset) { return offset == 0 ? "" : fmt::format(" with an offset of {}", offset); }

std::string describe(const Rows& rows) {
  return rows.count == 1 ? fmt::format("a width of {}", rows.width)
                         : fmt::format("{} rows of {}", rows.count, rows.width);
}

void Call::take(const Scope& scope) {
  step.scope = Access::layers(scope)->scopes_[Access::index(scope)];
  join(Access::layers(scope));
}

std::string Call::inner_name(std::string_view part) const {
  std::string name = step.scope.empty() ? std::string(part) : fmt::format("{}.{}", step.scope, part);
  require(!part.empty() && std::ranges::all_of(part, is_plain),
          "a name is made of letters, digits, _, - and ., and cannot be {}", quote(part));
  require(name.size() <= kLongestName, "with {} it would be longer than {} bytes", quote(part), kLongestName);
  return name;
}

void Call::require_size(std::string_view name, int64_t size, int64_t most) const {
  require(size >= 1 && size <= most, "{} must be from 1 to {}, not {}", name, most, size);
}

void Call::require_rate(float rate) const {
  require(rate >= 0 && rate < 1, "the rate of dropout must be at least 0 and below 1, not {}", rate);
}

void Call::require_norm(float epsilon, float offset) const {
  require(epsilon > 0 && std::isfinite(epsilon), "epsilon must be above 0, not {}", epsilon);
  require(std::isfinite(offset), "a norm's offset must be finite, not {}", offset);
}

void Call::require_whole_rows() const {
  for (int which = 0; which < std::ssize(step.inputs); ++which) {
    const auto [count, width] = rows(which);
    require(count == 1 || input(which).is_table,
            "it takes one row for each token, not {} of {}: reshape them to a width of {}", count, width,
            count * width);
  }
}

void Call::claim(const std::string& layer, const Init& init, std::string_view part) {
  const std::string scope = part.empty() ? step.scope : inner_name(part);
  require(!scope.empty(), "its parameters need a name: give it a scope such as root / \"name\"");
  require(std::isfinite(init.mean) && std::isfinite(init.deviation) && init.deviation >= 0,
          "parameters cannot start with a mean of {} and a standard deviation of {}", init.mean, init.deviation);
  if (const std::string& first = layers_->owners_.try_emplace(scope, layer).first->second; first != layer) {
    refuse("the scope {} has {}, and cannot also have {}: give each a scope of its own", quote(scope), first, layer);
  }
}

std::string Call::cache_for(const std::string& contents) {
  // Blocks that share a scope for their weights must still have a KV cache each.
  return layers_->caches_.try_emplace(contents, fmt::format("{}.{}", step.scope, layers_->steps_.size())).first->second;
}

Value Call::hands_on(Build build) {
  step.is_identity = true;
  return gives(rows(), std::move(build));
}

Logits Call::gives_logits(float soft_cap) {
  layers_->soft_cap_ = soft_cap;
  return gives<Logits>({1, sizes().vocabulary}, {}, soft_cap == 0 ? "" : detail(soft_cap));
}

Scope Call::gives_scope(std::string_view part) {
  layers_->scopes_.push_back(inner_name(part));
  return Access::make<Scope>(layers_, static_cast<int>(layers_->scopes_.size()) - 1);
}

void Call::join(const std::shared_ptr<LayerGraph>& layers) {
  if (layers->is_finished_ || (layers_ && layers_ != layers)) {
    refuse("{}: it was given a value, table or scope from another call of the definition; keep none between calls",
           step.title());
  }
  layers_ = layers;
}

int Call::append(Rows rows, Build build, std::string details) {
  std::vector<Step>& steps = layers_->steps_;
  if (steps.size() == kMaxSteps) refuse("{}: a model may have at most {} operations", step.title(), kMaxSteps);
  step.rows = rows;
  step.details = std::move(details);
  step.build = std::move(build);
  if (!label_.empty()) step.labels.push_back({std::move(label_), 0, rows.width});
  steps.push_back(std::move(step));
  return static_cast<int>(steps.size()) - 1;
}

std::string Call::place() const {
  if (!step.scope.empty()) return step.title();
  // A sum has no name, so the nearest layer before it says where it is.
  for (const Step* earlier = &step; !earlier->inputs.empty();) {
    earlier = &layers_->steps_[earlier->inputs.back()];
    if (!earlier->scope.empty()) return fmt::format("{} after {}", step.title(), earlier->title());
  }
  return step.title();
}

Scope Scope::operator/(std::string_view part) const { return Call("scope", *this).gives_scope(part); }

Scope Scope::operator/(int64_t index) const { return *this / std::to_string(index); }

int64_t Value::width() const { return Access::step(*this).rows.width; }

}  // namespace whelp::nn
