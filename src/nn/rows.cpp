#include <fmt/ranges.h>

#include <numeric>
#include <utility>

#include "graph/functions.h"
#include "graph/primitives.h"
#include "nn/call.h"
#include "whelp/nn.h"

// The functions of each row.

namespace whelp::nn {
namespace {

Value statistic(const char* function, const Value& x, whelp::Value (*of_each_row)(whelp::Value)) {
  Call call(function, x);
  call.step.is_operand = true;
  return call.gives({call.rows().count, 1}, [=](const Site& site) { return of_each_row(site[0]); });
}

Call slicing(const Value& x, int64_t first, int64_t width) {
  Call call("slice", x);
  call.require(first >= 0 && width > 0 && width <= x.width() - first,
               "a width of {} has no {} columns from column {} on", x.width(), width, first);
  return call;
}

Value record_slice(Call call, int64_t first, int64_t width) {
  return call.gives(
      {call.rows().count, width}, [=](const Site& site) { return site.columns(0).slice(first, width); },
      std::to_string(first));
}

}  // namespace

Value row_sum(const Value& x) { return statistic("row_sum", x, whelp::row_sum); }
Value row_mean(const Value& x) { return statistic("row_mean", x, whelp::row_mean); }
Value row_max(const Value& x) { return statistic("row_max", x, whelp::row_max); }

Value softmax(const Value& x) {
  Call call("softmax", x);
  return call.gives(call.rows(), [](const Site& site) { return softmax(site[0]); });
}

std::vector<Value> split(const Value& x, const std::vector<int64_t>& widths) {
  Call call("split", x);
  for (const int64_t width : widths) call.require_size("a part's width", width, x.width());
  call.require(std::reduce(widths.begin(), widths.end()) == x.width(), "the widths {} do not add up to {}", widths,
               x.width());
  const Value parts = call.gives(call.rows(), [=](const Site& site) { return Columns(site.columns(0).split(widths)); });
  std::vector<Value> results;
  for (int64_t first = 0; const int64_t width : widths) {
    Call part = slicing(parts, first, width);
    part.step.may_be_unused = true;
    results.push_back(record_slice(std::move(part), first, width));
    first += width;
  }
  return results;
}

Value slice(const Value& x, int64_t first, int64_t width) {
  return record_slice(slicing(x, first, width), first, width);
}

Value concat(const std::vector<Value>& parts) {
  if (parts.empty()) refuse("concat: it needs at least one part");
  Call call("concat");
  for (const Value& part : parts) call.take(part);
  Rows rows{call.rows().count, 0};
  for (int which = 0; which < std::ssize(parts); ++which) {
    call.require(call.rows(which).count == rows.count, "it takes as many rows of each part, not {} and {}",
                 describe(call.rows()), describe(call.rows(which)));
    rows.width += call.rows(which).width;
  }
  call.require_size("the width", rows.width, kMaxOutputs / rows.count);
  return call.gives(rows, [](const Site& site) {
    std::vector<whelp::Value> all(site.inputs.size());
    for (int which = 0; which < std::ssize(all); ++which) all[which] = site[which];
    return Columns(std::move(all));
  });
}

Value reshape(const Value& x, int64_t width) {
  Call call("reshape", x);
  const int64_t numbers = call.rows().count * x.width();
  call.require(width > 0 && numbers % width == 0, "a token's {} numbers do not divide into rows of {}", numbers, width);
  return call.gives({numbers / width, width},
                    [=](const Site& site) { return reshape(site[0], {site[0].type().elements() / width, width}); });
}

}  // namespace whelp::nn
