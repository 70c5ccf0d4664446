#pragma once

#include <span>

#include "data/tokens/prepared.h"

namespace whelp {

/// Where one row is among prepared tokens.
struct RowView {
  size_t index = 0;
  int64_t start = 0;
  int64_t end = 0;
  /// See Prepared::answers.
  std::span<const int64_t> answers;

  [[nodiscard]] bool is_document() const { return answers.front() == start; }
  /// The shortest context that cuts none of its labels. A document is split, and so needs none.
  [[nodiscard]] int64_t needed_context() const { return is_document() ? 0 : answers.back() - 1 - start; }
  /// Such a context ends before its first label.
  [[nodiscard]] bool is_skipped_at(int64_t context) const { return answers.front() > start + context; }
  [[nodiscard]] bool is_cut_at(int64_t context) const { return !is_skipped_at(context) && needed_context() > context; }
};

template <typename Visit>
void for_each_row(const Prepared& data, Visit visit) {
  RowView row;
  std::span<const int64_t> rest = data.answers;
  for (const int64_t end : data.row_ends) {
    size_t bounds = 0;
    while (bounds < rest.size() && rest[bounds] < end) bounds += 2;
    row.end = end;
    row.answers = rest.first(bounds);
    visit(row);
    rest = rest.subspan(bounds);
    row.start = end;
    ++row.index;
  }
}

}  // namespace whelp
