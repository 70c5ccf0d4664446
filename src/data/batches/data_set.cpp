#include "data/batches/data_set.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "data/batches/packing.h"
#include "data/batches/split.h"
#include "data/batches/windows.h"
#include "data/tokens/row_view.h"
#include "io/messages.h"

namespace whelp {
namespace {

/// A document is split; any other row is cut. What follows the last answer that fits is of no use, and is left out.
void add_pieces(int64_t start, std::span<const int64_t> answers, int64_t context, std::vector<Piece>& pieces) {
  if (answers[0] == start) {
    for (const int64_t last = answers[1] - 1; start < last; start += context) {
      const auto length = static_cast<int32_t>(std::min(context, last - start));
      pieces.push_back({start, length, length});
    }
    return;
  }
  Piece piece{start};
  for (size_t i = 0; i < answers.size() && answers[i] <= start + context; i += 2) {
    const int64_t end = std::min(answers[i + 1], start + context + 1);
    piece.length = static_cast<int32_t>(end - 1 - start);
    piece.labels += static_cast<int32_t>(end - answers[i]);
  }
  pieces.push_back(piece);
}

struct SortedRows {
  std::vector<Piece> kept;
  std::vector<Piece> set_aside;
  int64_t usable = 0;
};

/// The rows that the context leaves usable. `aside` is empty, or has an entry for each row. `noun` names a row.
SortedRows sort_rows(const Prepared& data, int64_t context, const std::vector<bool>& aside, std::string_view noun,
                     const NoticeCallback& on_notice) {
  SortedRows sorted;
  int64_t cut = 0;
  int64_t needed = 0;
  for_each_row(data, [&](const RowView& row) {
    needed = std::max(needed, row.needed_context());
    if (row.is_skipped_at(context)) return;
    add_pieces(row.start, row.answers, context, !aside.empty() && aside[row.index] ? sorted.set_aside : sorted.kept);
    ++sorted.usable;
    if (row.is_cut_at(context)) ++cut;
  });
  if (sorted.kept.empty()) std::swap(sorted.kept, sorted.set_aside);

  const std::string all = counted(std::ssize(data.row_ends), noun);
  if (sorted.usable == 0) {
    refuse("no row is left of {}: a context of {} ends before any answer starts; {} would hold them whole", all,
           context, option("context", needed));
  }
  if (const int64_t skipped = std::ssize(data.row_ends) - sorted.usable; skipped > 0) {
    notify(on_notice, "skipped {} of {}: a context of {} ends before the answer starts; {} would hold all", skipped,
           all, context, option("context", needed));
  }
  if (cut > 0) {
    notify(on_notice, "cut {} of {} short at the context of {}; {} would hold all", cut, all, context,
           option("context", needed));
  }
  return sorted;
}

/// That share of the rows that the context leaves usable: for a tenth, every tenth.
std::vector<bool> evenly_spaced_rows(const Prepared& data, int64_t context, double share) {
  const int64_t parts = std::min(share_parts(share), kShareParts - 1);
  std::vector<bool> chosen(data.row_ends.size());
  int64_t usable = 0;
  for_each_row(data, [&](const RowView& row) {
    if (row.is_skipped_at(context)) return;
    chosen[row.index] = (usable + 1) * parts / kShareParts > usable * parts / kShareParts;
    ++usable;
  });
  return chosen;
}

void validate_on(DataSet& set, const Prepared& data, std::vector<Piece> pieces, const SequenceLayout& layout) {
  size_t used = 0;
  for (const Piece& piece : pieces) {
    if (layout.validation_tokens == 0 || set.held_out_tokens < layout.validation_tokens) ++used;
    set.held_out_tokens += piece.length;
  }
  pieces.resize(used);
  set.validation = pack(data, std::move(pieces), layout);
}

void validate_on(DataSet& set, const TokenChain& text, const SequenceLayout& layout) {
  check_validation_text(text, layout.context);
  set.held_out_tokens = text.size();
  const int64_t used = layout.validation_tokens == 0 ? text.size() : layout.validation_tokens + 1;
  set.validation = windows_of(text.subspan(0, used), layout.context);
}

std::unique_ptr<Examples> training_windows(const TokenChain& text, const SequenceLayout& layout) {
  check_training_text(text, layout.context);
  return windows_of(text, layout.context);
}

}  // namespace

DataSet hold_out(const Prepared& data, double validation_share, const SequenceLayout& layout,
                 const NoticeCallback& on_notice, RowSplit row_split) {
  DataSet set;
  if (!data.has_rows()) {
    const Split split = split_tokens(data.tokens, validation_share);
    set.training = training_windows(split.training, layout);
    validate_on(set, split.validation, layout);
    return set;
  }
  const std::vector<bool> held = row_split == RowSplit::by_content
                                     ? held_out_rows(data.row_hashes, validation_share)
                                     : evenly_spaced_rows(data, layout.context, validation_share);
  SortedRows sorted = sort_rows(data, layout.context, held, "row", on_notice);
  if (sorted.set_aside.empty()) {
    const int64_t distinct = std::ssize(distinct_rows(data.row_hashes));
    notify(on_notice,
           "with {}, none is held out: the training loss shows how well they are learned, not how the model does on "
           "others; {} names others",
           counted(distinct, distinct < sorted.usable ? "distinct row" : "row"), option("val", Placeholder{"FILE"}));
    validate_on(set, data, sorted.kept, layout);
    set.held_out_tokens = 0;
  } else {
    validate_on(set, data, std::move(sorted.set_aside), layout);
  }
  set.training = pack(data, std::move(sorted.kept), layout);
  return set;
}

DataSet pair_up(const Prepared& training, const Prepared& validation, const SequenceLayout& layout,
                const NoticeCallback& on_notice) {
  DataSet set;
  set.training = training.has_rows()
                     ? pack(training, sort_rows(training, layout.context, {}, "training row", on_notice).kept, layout)
                     : training_windows(training.tokens, layout);
  if (validation.has_rows()) {
    const std::vector<bool> copied = copied_rows(validation.row_hashes, training.row_hashes);
    SortedRows sorted = sort_rows(validation, layout.context, copied, "validation row", on_notice);
    if (const int64_t copies = std::ranges::count(copied, true); copies == std::ssize(copied)) {
      notify(on_notice, "every validation row is also trained on, so the validation loss will be too low");
    } else if (!sorted.set_aside.empty()) {
      notify(on_notice, "left out {} of {}, for being among the training rows", copies,
             counted(std::ssize(copied), "validation row"));
    }
    validate_on(set, validation, std::move(sorted.kept), layout);
  } else {
    validate_on(set, validation.tokens, layout);
  }
  return set;
}

std::unique_ptr<Examples> examples_to_score(const Prepared& data, const SequenceLayout& layout,
                                            const NoticeCallback& on_notice) {
  if (data.has_rows()) return pack(data, sort_rows(data, layout.context, {}, "row", on_notice).kept, layout);
  const int64_t tokens = data.tokens.size();
  if (tokens < 2) refuse("the text has {}, but scoring needs at least 2", counted(tokens, "token"));
  return windows_of(data.tokens, std::min(layout.context, tokens - 1));
}

int64_t context_for_most_rows(const Prepared& data) {
  std::vector<int64_t> needs;
  for_each_row(data, [&](const RowView& row) { needs.push_back(row.needed_context()); });
  if (needs.empty()) return 0;
  const auto last_whole = needs.end() - 1 - std::ssize(needs) / 100;
  std::ranges::nth_element(needs, last_whole);
  return *last_whole;
}

int64_t label_bytes(const Examples& examples, const Tokenizer& tokenizer) {
  int64_t bytes = 0;
  for (int64_t index = 0; index < examples.sequences(); ++index) {
    for (const int32_t target : examples.evaluation_batch(1, index).targets) {
      if (target != kIgnored) bytes += std::ssize(tokenizer.bytes(target));
    }
  }
  return bytes;
}

}  // namespace whelp
