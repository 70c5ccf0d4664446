#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>

#include "backends/webgpu/lowering.h"
#include "core/arithmetic.h"

// A shader can bind only a few ranges, so tensors that lie side by side, as variables do, are bound together through
// windows that span them all. A table then tells each workgroup its place in each window.

namespace whelp::webgpu {
namespace {

constexpr int64_t kElementsPerWorkgroup = 4096;

/// The same elements of the tensors that go together.
struct Item {
  std::vector<Slice> slices;
  float weight_decay = 0;
};

struct Group {
  std::vector<Slice> windows;
  std::vector<Item> items;
};

bool overlap(const Slice& a, const Slice& b) {
  return a.address.buffer == b.address.buffer && a.address.offset < b.end() && b.address.offset < a.end();
}

/// Widens the windows over an item, unless one would pass a limit, or meet another or a range that is bound beside
/// them.
bool try_to_add(Group& group, const Item& item, const Limits& limits, std::vector<Slice> bound) {
  std::vector<Slice> windows = group.windows;
  for (size_t i = 0; i < windows.size(); ++i) {
    Slice& window = windows[i];
    const Slice& slice = item.slices[i];
    const int64_t end = std::max(window.end(), slice.end());
    window.address.offset = std::min(window.address.offset, slice.address.offset);
    window.bytes = end - window.address.offset;
    if (slice.address.buffer != window.address.buffer || window.bytes > limits.binding_bytes ||
        std::ranges::any_of(bound, [&](const Slice& other) { return overlap(window, other); })) {
      return false;
    }
    bound.push_back(window);
  }
  group.windows = windows;
  group.items.push_back(item);
  return true;
}

std::vector<Group> gather(const std::vector<Item>& items, const Limits& limits, const std::vector<Slice>& bound) {
  std::vector<Group> groups;
  for (const Item& item : items) {
    if (std::ranges::none_of(groups, [&](Group& group) { return try_to_add(group, item, limits, bound); })) {
      groups.push_back({item.slices, {item}});
    }
  }
  return groups;
}

/// Appends a workgroup's row of the table: its count, its weight decay, and its start in each window.
void add_rows(Kernel& kernel, const Group& group, const Item& item) {
  const int64_t count = item.slices[0].bytes / kFloatBytes;
  for (int64_t first = 0; first < count; first += kElementsPerWorkgroup, ++kernel.workgroups) {
    kernel.table.push_back(std::min(kElementsPerWorkgroup, count - first));
    kernel.table.push_back(std::bit_cast<uint32_t>(item.weight_decay));
    for (size_t i = 0; i < item.slices.size(); ++i) {
      kernel.table.push_back((item.slices[i].address.offset - group.windows[i].address.offset) / kFloatBytes + first);
    }
  }
}

Kernel kernel_for(const char* shader, const Group& group, const std::vector<std::string>& window_names) {
  Kernel kernel{.shader = shader, .workgroups = 0};
  for (size_t i = 0; i < window_names.size(); ++i) kernel.buffers[window_names[i]] = group.windows[i];
  for (const Item& item : group.items) add_rows(kernel, group, item);
  return kernel;
}

}  // namespace

void lower(Lowering& out, const op::GradientClip& clip, const Instruction& call) {
  std::vector<Item> items;
  int64_t workgroups = 0;
  for (const Operand& gradient : call.inputs) {
    if (!gradient) continue;
    for (const Run& run : runs(gradient.elements(), {&gradient})) {
      items.push_back({{run.of(gradient)}});
      workgroups += ceil_div(run.count, kElementsPerWorkgroup);
    }
  }
  const Slice squares = out.scratch(workgroups);
  int64_t done = 0;
  for (const Group& group : gather(items, out.limits, {squares})) {
    Kernel& kernel = out.kernels.emplace_back(kernel_for("squares", group, {"gradient"}));
    kernel.buffers["squares"] = squares;
    kernel.parameters["first_square"] = done;
    done += kernel.workgroups;
  }
  out.kernels.push_back({.shader = "clip_verdict",
                         .buffers = {{"squares", squares},
                                     {"factor", whole(call.outputs[0])},
                                     {"norm", whole(call.outputs[1])},
                                     {"found_inf", whole(call.outputs[2])}},
                         .parameters = {{"count", workgroups}, {"max_norm", clip.max_norm}}});
}

void lower(Lowering& out, const op::AdamW& adamw, const Instruction& call) {
  using Op = op::AdamW;
  std::vector<Item> items;
  for (size_t index = 0; index < adamw.weight_decay.size(); ++index) {
    const auto tensor = std::span(call.inputs).subspan(Op::kFirstTensor + index * Op::kInputsPerTensor);
    const auto [weight, gradient, m, v] =
        std::tie(tensor[Op::kWeight], tensor[Op::kGradient], tensor[Op::kM], tensor[Op::kV]);
    for (const Run& run : runs(weight.elements(), {&weight, &gradient, &m, &v})) {
      items.push_back({{run.of(weight), run.of(gradient), run.of(m), run.of(v)}, adamw.weight_decay[index]});
    }
  }
  const Slice verdict = out.scratch(2);
  const Slice rate = whole(call.inputs[Op::kRate]);
  const Slice count = whole(call.inputs[Op::kCount]);
  out.kernels.push_back({.shader = "count_step",
                         .buffers = {{"verdict", verdict},
                                     {"count", count},
                                     {"factor", whole(call.inputs[Op::kFactor])},
                                     {"found_inf", whole(call.inputs[Op::kFoundInf])}}});

  // A beta of 0 has no logarithm, but this one's powers are as good as 0.
  const auto logarithm = [](double beta) { return std::log(std::max(beta, 1e-20)); };
  for (const Group& group : gather(items, out.limits, {verdict, rate, count})) {
    Kernel& kernel = out.kernels.emplace_back(kernel_for("adamw", group, {"weight", "gradient", "m", "v"}));
    kernel.buffers.insert({{"verdict", verdict}, {"rate", rate}, {"count", count}});
    kernel.parameters = {{"beta1", adamw.rule.beta1},
                         {"beta2", adamw.rule.beta2},
                         {"rest1", 1 - adamw.rule.beta1},
                         {"rest2", 1 - adamw.rule.beta2},
                         {"log_beta1", logarithm(adamw.rule.beta1)},
                         {"log_beta2", logarithm(adamw.rule.beta2)},
                         {"epsilon", adamw.rule.epsilon}};
  }
}

}  // namespace whelp::webgpu
