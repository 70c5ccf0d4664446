#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace whelp {

/// The label of a token that the loss mask leaves out, as in PyTorch.
constexpr int32_t kMaskedLabel = -100;

/// A line of an example's text, or the part of one that is masked or learned.
struct ExampleLine {
  /// Valid UTF-8, with its line end if it has one.
  std::string text;
  bool learned = false;
};

/// A row as the model sees it.
struct Example {
  std::vector<int32_t> ids;
  /// For each token, its id if the model learns to predict it, and else kMaskedLabel.
  std::vector<int32_t> labels;
  std::vector<ExampleLine> lines;
  /// Those that follow `ids`, and that the context has no room for.
  int64_t cut_tokens = 0;
};

}  // namespace whelp
