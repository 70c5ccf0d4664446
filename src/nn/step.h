#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "nn/columns.h"
#include "nn/memory.h"
#include "nn/scope.h"

namespace whelp::nn {

/// Of what a token has. Those of a table are its entries.
struct Rows {
  int64_t count = 1;
  int64_t width = 1;

  bool operator==(const Rows&) const = default;
};

struct Step;

/// What a step left in the graph of one pass.
class Built {
 public:
  Built(Columns result, const Step& step);

  /// With the step's rows for each token, in the pass's precision.
  Columns& columns(const Pass& pass);
  /// For a function of each element, which broadcasts.
  whelp::Value operand() { return operand_ ? operand_ : columns_.whole(); }

 private:
  Rows rows_;
  whelp::Value operand_;
  Columns columns_;
};

/// What a step builds from.
struct Site {
  whelp::Scope scope;
  whelp::Value tokens;
  std::vector<Built*> inputs;
  /// Among the model's steps.
  int index = 0;

  [[nodiscard]] const Pass& pass() const { return scope.pass(); }
  [[nodiscard]] Columns& columns(int input) const { return inputs[input]->columns(pass()); }
  whelp::Value operator[](int input) const { return columns(input).whole(); }
};

/// One call of a function of whelp/nn.h.
struct Step {
  /// Some of the result's columns, as an activation.
  struct Label {
    std::string name;
    int64_t first = 0;
    int64_t width = 0;
  };

  std::string function;
  /// Empty unless it takes one.
  std::string scope;
  std::vector<int> inputs;
  Rows rows;
  /// Whatever else decides a trained model's result.
  std::string details;
  std::function<Columns(const Site&)> build;

  std::vector<Label> labels;
  std::optional<LayerMemory> memory;
  bool is_table = false;
  /// In a trained model it hands its input on.
  bool is_identity = false;
  /// It is the same for every token.
  bool is_uniform = false;
  /// It builds what is best broadcast: it may be in f32 and, if it is uniform, is one row for all tokens.
  bool is_operand = false;
  bool may_be_unused = false;

  /// As in "linear 'blocks.0.up'".
  [[nodiscard]] std::string title() const;
};

}  // namespace whelp::nn
