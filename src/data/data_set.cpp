#include "data/data_set.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "data/packing.h"
#include "data/split.h"
#include "data/windows.h"
#include "formats/messages.h"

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
    piece.scored += static_cast<int32_t>(end - answers[i]);
  }
  pieces.push_back(piece);
}

struct SortedRows {
  std::vector<Piece> kept;
  std::vector<Piece> held_out;
  int64_t usable = 0;
};

/// Of each kShareParts rows that the context leaves usable, `held_parts` are held out. `noun` names a row.
SortedRows sort_rows(const Prepared& data, int64_t context, int64_t held_parts, std::string_view noun,
                     const NoticeCallback& on_notice) {
  SortedRows sorted;
  int64_t cut = 0;
  int64_t needed = 0;
  int64_t start = 0;
  std::span<const int64_t> rest = data.answers;
  for (const int64_t end : data.row_ends) {
    size_t bounds = 0;
    while (bounds < rest.size() && rest[bounds] < end) bounds += 2;
    const std::span<const int64_t> answers = rest.first(bounds);
    rest = rest.subspan(bounds);

    const int64_t length = answers[0] == start ? 0 : answers.back() - 1 - start;
    needed = std::max(needed, length);
    if (answers[0] <= start + context) {
      const bool held = (sorted.usable + 1) * held_parts / kShareParts > sorted.usable * held_parts / kShareParts;
      add_pieces(start, answers, context, held ? sorted.held_out : sorted.kept);
      ++sorted.usable;
      if (length > context) ++cut;
    }
    start = end;
  }

  const std::string all = counted(std::ssize(data.row_ends), noun);
  if (sorted.usable == 0) {
    refuse("no row is left of {}: a context of {} ends before any answer starts; --context {} would hold them whole",
           all, context, needed);
  }
  if (const int64_t skipped = std::ssize(data.row_ends) - sorted.usable; skipped > 0) {
    notify(on_notice, "skipped {} of {}: a context of {} ends before the answer starts; --context {} would hold all",
           skipped, all, context, needed);
  }
  if (cut > 0) {
    notify(on_notice, "cut {} of {} short at the context of {}; --context {} would hold all", cut, all, context,
           needed);
  }
  return sorted;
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
                 const NoticeCallback& on_notice) {
  DataSet set;
  if (!data.has_rows()) {
    const Split split = split_tokens(data.tokens, validation_share);
    set.training = training_windows(split.training, layout);
    validate_on(set, split.validation, layout);
    return set;
  }
  const int64_t held_parts = std::min(share_parts(validation_share), kShareParts - 1);
  SortedRows sorted = sort_rows(data, layout.context, held_parts, "row", on_notice);
  if (sorted.held_out.empty()) {
    notify(on_notice,
           "with {}, none is held out: validation scores the training rows, so it shows how well they are learned, "
           "not how the model does on others; --val FILE names others",
           counted(sorted.usable, "row"));
    validate_on(set, data, sorted.kept, layout);
    set.held_out_tokens = 0;
  } else {
    validate_on(set, data, std::move(sorted.held_out), layout);
  }
  set.training = pack(data, std::move(sorted.kept), layout);
  return set;
}

DataSet pair_up(const Prepared& training, const Prepared& validation, const SequenceLayout& layout,
                const NoticeCallback& on_notice) {
  DataSet set;
  set.training = training.has_rows()
                     ? pack(training, sort_rows(training, layout.context, 0, "training row", on_notice).kept, layout)
                     : training_windows(training.tokens, layout);
  if (validation.has_rows()) {
    validate_on(set, validation, sort_rows(validation, layout.context, 0, "validation row", on_notice).kept, layout);
  } else {
    validate_on(set, validation.tokens, layout);
  }
  return set;
}

std::unique_ptr<Examples> examples_to_score(const Prepared& data, const SequenceLayout& layout,
                                            const NoticeCallback& on_notice) {
  if (data.has_rows()) return pack(data, sort_rows(data, layout.context, 0, "row", on_notice).kept, layout);
  const int64_t tokens = data.tokens.size();
  if (tokens < 2) refuse("the text has {}, but scoring needs at least 2", counted(tokens, "token"));
  return windows_of(data.tokens, std::min(layout.context, tokens - 1));
}

int64_t scored_bytes(const Examples& examples, const Tokenizer& tokenizer) {
  int64_t bytes = 0;
  for (int64_t index = 0; index < examples.sequences(); ++index) {
    for (const int32_t target : examples.evaluation_batch(1, index).targets) {
      if (target != kIgnored) bytes += std::ssize(tokenizer.bytes(target));
    }
  }
  return bytes;
}

}  // namespace whelp
