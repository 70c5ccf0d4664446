#include "data/tokens/preview.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "data/tokens/row_view.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

constexpr std::string_view kEllipsis = "…";
constexpr size_t kBytesAtEachEnd = 48;
constexpr int64_t kLinesAtEachEnd = 3;
constexpr int kMostStretches = 5;

std::vector<ExampleLine> lines_of(const Example& example, const Tokenizer& tokenizer) {
  std::vector<ExampleLine> lines;
  const auto add = [&](std::string_view text, bool learned) {
    for (const char byte : text) {
      if (lines.empty() || lines.back().learned != learned || lines.back().text.ends_with('\n')) {
        lines.push_back({.learned = learned});
      }
      lines.back().text += byte;
    }
  };
  StreamDecoder decoder;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    add(decoder.push(tokenizer.bytes(example.ids[i])), example.labels[i] != kMaskedLabel);
  }
  add(decoder.finish(), example.labels.back() != kMaskedLabel);
  return lines;
}

/// The tokens of `row` before `end`. Nothing predicts the first, so it has no label.
Example example_of(const TokenChain& tokens, const RowView& row, int64_t end, const Tokenizer& tokenizer) {
  Example example{.ids = std::vector<int32_t>(end - row.start),
                  .labels = std::vector(end - row.start, kMaskedLabel),
                  .cut_tokens = row.end - end};
  tokens.copy(row.start, example.ids);
  for (size_t i = 0; i < row.answers.size(); i += 2) {
    for (int64_t at = std::max(row.answers[i], row.start + 1); at < std::min(row.answers[i + 1], end); ++at) {
      example.labels[at - row.start] = example.ids[at - row.start];
    }
  }
  example.lines = lines_of(example, tokenizer);
  return example;
}

ExampleLine shortened(ExampleLine line) {
  std::string& text = line.text;
  if (text.size() <= 2 * kBytesAtEachEnd + kEllipsis.size()) return line;
  const size_t first = last_character_start(std::string_view(text).substr(0, kBytesAtEachEnd));
  const size_t last = last_character_start(std::string_view(text).substr(0, text.size() - kBytesAtEachEnd));
  text.replace(first, last - first, kEllipsis);
  return line;
}

}  // namespace

std::vector<Example> first_examples(const Prepared& data, const Tokenizer& tokenizer, int64_t context, int64_t count) {
  std::vector<Example> examples;
  for_each_row(data, [&](const RowView& row) {
    if (std::ssize(examples) >= count) return;
    const int64_t end = row.needed_context() > context ? row.start + context + 1 : row.end;
    examples.push_back(example_of(data.tokens, row, end, tokenizer));
  });
  if (data.has_rows()) return examples;
  for (int64_t start = 0; start + 1 < data.tokens.size() && std::ssize(examples) < count; start += context) {
    const int64_t end = std::min(start + context + 1, data.tokens.size());
    const std::array whole{start, end};
    examples.push_back(example_of(data.tokens, {.start = start, .end = end, .answers = whole}, end, tokenizer));
  }
  return examples;
}

std::vector<ExampleLine> abridged(const std::vector<ExampleLine>& lines) {
  std::vector<ExampleLine> kept;
  auto first = lines.begin();
  for (int stretch = 0; stretch < kMostStretches && first != lines.end(); ++stretch) {
    const auto end = std::ranges::find(first, lines.end(), !first->learned, &ExampleLine::learned);
    if (end - first > 2 * kLinesAtEachEnd + 1) {
      std::transform(first, first + kLinesAtEachEnd, std::back_inserter(kept), shortened);
      kept.push_back({std::string(kEllipsis), first->learned});
      first = end - kLinesAtEachEnd;
    }
    std::transform(first, end, std::back_inserter(kept), shortened);
    first = end;
  }
  if (first != lines.end()) kept.push_back({std::string(kEllipsis), first->learned});
  return kept;
}

}  // namespace whelp
