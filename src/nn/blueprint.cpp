#include "nn/blueprint.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "io/checksum.h"
#include "io/messages.h"

namespace whelp {
namespace {

/// 64 for each of the most layers that a run may have.
constexpr size_t kMostSteps = 16'384;

void check_all_lead_to(int logits, std::span<const Blueprint::Step> steps) {
  std::vector<bool> used(steps.size());
  used[logits] = true;
  for (int index = logits; index >= 0; --index) {
    if (!used[index]) continue;
    for (const int input : steps[index].inputs) used[input] = true;
  }
  // The last is where the user dropped a result. The others may only lead there.
  for (size_t index = steps.size(); index-- > 0;) {
    if (!used[index]) refuse("{}: its result never reaches the logits; use it, or leave it out", steps[index].title());
  }
}

std::string checksum_of(std::span<const Blueprint::Step> steps) {
  std::vector<std::string> sums;
  for (const Blueprint::Step& step : steps) {
    std::string text =
        fmt::format("{} {} {}x{} {}", step.function, step.scope, step.rows.count, step.rows.width, step.details);
    for (const int input : step.inputs) text += ' ' + sums[input];
    sums.push_back(step.is_identity ? sums[step.inputs.front()] : fmt::format("{:08x}", crc32_of(text)));
  }
  return sums.back();
}

}  // namespace

std::string Blueprint::Step::title() const { return scope.empty() ? function : function + ' ' + quote(scope); }

int Blueprint::add_scope(std::string name) {
  scopes_.push_back(std::move(name));
  return static_cast<int>(scopes_.size()) - 1;
}

int Blueprint::add_step(Step step) {
  if (steps_.size() == kMostSteps) refuse("{}: a definition may have at most {} operations", step.title(), kMostSteps);
  steps_.push_back(std::move(step));
  return static_cast<int>(steps_.size()) - 1;
}

void Blueprint::claim(const std::string& scope, const std::string& layer) {
  if (const std::string& first = layers_.try_emplace(scope, layer).first->second; first != layer) {
    refuse("the scope {} has {}, and cannot also have {}: give each a scope of its own", quote(scope), first, layer);
  }
}

void Blueprint::finish(int logits) {
  check_all_lead_to(logits, steps_);
  if (std::ranges::count(steps_, "token_embedding", &Step::function) == 0) {
    refuse("the definition never looks at the tokens: begin with token_embedding");
  }
  checksum_ = checksum_of(steps_);
}

Value Blueprint::build(const Scope& root, Value tokens) const {
  std::vector<Value> values;
  for (const Step& step : steps_) {
    Site site{root / step.scope, tokens, {}, static_cast<int>(values.size())};
    for (const int input : step.inputs) site.inputs.push_back(values[input]);
    values.push_back(step.build(site));
  }
  return values.back();
}

}  // namespace whelp
