#include "nn/columns.h"

#include <algorithm>

#include "core/error.h"

namespace whelp {

Value Columns::whole() {
  if (!whole_) fail("parts cannot be joined");
  return whole_;
}

std::vector<Value> Columns::split(const std::vector<int64_t>& widths) {
  if (!std::ranges::equal(parts_, widths, {}, &Value::columns)) fail("a whole cannot be split");
  return parts_;
}

Value Columns::slice(int64_t first, int64_t width) {
  int64_t column = 0;
  for (const Value& part : parts_) {
    if (column == first && part.columns() == width) return part;
    column += part.columns();
  }
  if (width != whole().columns()) fail("a whole cannot be sliced");
  return whole();
}

}  // namespace whelp
