#include "nn/columns.h"

#include <algorithm>

#include "graph/primitives.h"

namespace whelp {

Value Columns::whole() {
  if (!whole_) whole_ = parts_.size() == 1 ? parts_.front() : concat(parts_);
  return whole_;
}

std::vector<Value> Columns::split(const std::vector<int64_t>& widths) {
  return std::ranges::equal(parts_, widths, {}, &Value::columns) ? parts_ : whelp::split(whole(), widths);
}

Value Columns::slice(int64_t first, int64_t width) {
  int64_t column = 0;
  for (const Value& part : parts_) {
    if (column == first && part.columns() == width) return part;
    column += part.columns();
  }
  return width == whole().columns() ? whole() : whelp::slice(whole(), first, width);
}

}  // namespace whelp
