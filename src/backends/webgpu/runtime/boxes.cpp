#include "backends/webgpu/runtime/boxes.h"

#include <algorithm>
#include <optional>

#include "backends/webgpu/runtime/program.h"
#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

/// A multiple of every tile's height.
constexpr int64_t kFewestRows = 128;

struct Cut {
  int axis;
  int64_t after;
};

/// Across the view's outermost axis, as late as possible.
std::optional<Cut> cut_for_pieces(const Box& box, const View& view) {
  if (!view.tensor) return {};
  int64_t span = 1;
  int outermost = 0;
  int64_t stride = 0;
  for (int axis = 0; axis < kAxes; ++axis) {
    span += (box[axis].count - 1) * view.strides[axis];
    if (box[axis].count == 1 || view.strides[axis] <= stride) continue;
    outermost = axis;
    stride = view.strides[axis];
  }
  const int64_t excess = span - left_in_piece(view.tensor, view.first_in(box));
  if (excess <= 0) return {};
  return Cut{outermost, std::max<int64_t>(box[outermost].count - ceil_div(excess, stride), 1)};
}

std::optional<Cut> cut_for_time(const Box& box) {
  const double share = kFlopsPerSubmission / flops_of(box);
  if (share >= 1) return {};
  for (const int axis : {kSequence, kHead, kM}) {
    const int64_t unit = axis == kM ? kFewestRows : 1;
    const auto most = static_cast<int64_t>(share * static_cast<double>(box[axis].count));
    if (box[axis].count > unit) return Cut{axis, std::max(most / unit * unit, unit)};
  }
  return {};
}

std::optional<Cut> next_cut(const Box& box, std::initializer_list<View> views) {
  for (const View& view : views) {
    if (const std::optional<Cut> found = cut_for_pieces(box, view)) return found;
  }
  return cut_for_time(box);
}

}  // namespace

Box box_of(const PerAxis& sizes) {
  Box box{};
  std::ranges::transform(sizes, box.begin(), [](int64_t size) { return Run{0, size, size}; });
  return box;
}

double flops_of(const Box& box) {
  double flops = 2;
  for (const Run& run : box) flops *= static_cast<double>(run.count);
  return flops;
}

int64_t View::first_in(const Box& box) const {
  int64_t first = start;
  for (int axis = 0; axis < kAxes; ++axis) first += box[axis].first * strides[axis];
  return first;
}

std::vector<Box> cut(const Box& box, std::initializer_list<View> views) {
  std::vector<Box> done;
  for (std::vector waiting{box}; !waiting.empty();) {
    Box front = waiting.back();
    waiting.pop_back();
    while (const std::optional<Cut> next = next_cut(front, views)) {
      Run& rest = waiting.emplace_back(front)[next->axis];
      rest.first += next->after;
      rest.count -= next->after;
      front[next->axis].count = next->after;
    }
    done.push_back(front);
  }
  return done;
}

void bind_view(Kernel& kernel, const std::string& name, const View& view, const Box& box) {
  constexpr std::array<const char*, kAxes> kSuffixes{"_sequence", "_head", "_m", "_n", "_k"};
  bind_piece(kernel, name, view.tensor, view.first_in(box));
  for (int axis = 0; axis < kAxes; ++axis) kernel.parameters[name + kSuffixes[axis]] = view.strides[axis];
}

}  // namespace whelp::webgpu
