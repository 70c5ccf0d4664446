#pragma once

#include <cstdint>

#include "data/batches/examples.h"
#include "data/tokens/prepared.h"
#include "text/tokenizer.h"
#include "whelp/options.h"

// Laying prepared tokens out for a context. These refuse data that is too short for it, and tell of rows that it cuts.

namespace whelp {

/// The held_out_rows, or evenly spaced ones, as in runs of version 1.
enum class RowSplit : uint8_t { by_content, by_position };

/// Validates on the end of a text, or on some of the rows.
DataSet hold_out(const Prepared& data, double validation_share, const SequenceLayout& layout,
                 const NoticeCallback& on_notice, RowSplit row_split = RowSplit::by_content);
/// Leaves out the validation rows that are trained on, unless all are.
DataSet pair_up(const Prepared& training, const Prepared& validation, const SequenceLayout& layout,
                const NoticeCallback& on_notice);

/// All of it, for evaluation. A text may be shorter than the context.
std::unique_ptr<Examples> examples_to_score(const Prepared& data, const SequenceLayout& layout,
                                            const NoticeCallback& on_notice);

/// The shortest that cuts no more than one row in a hundred. 0 for a text, and for documents.
int64_t context_for_most_rows(const Prepared& data);

/// The text that the labels stand for.
int64_t label_bytes(const Examples& examples, const Tokenizer& tokenizer);

}  // namespace whelp
