#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "nn/scope.h"
#include "whelp/nn.h"

namespace whelp {

/// What one call of Definition::logits described. Every pass is built from this record, so a user's code never runs
/// in the middle of a run or on a thread of whelp's, and cannot give two passes different models.
class Blueprint {
 public:
  /// What a step builds from.
  struct Site {
    Scope scope;
    Value tokens;
    std::vector<Value> inputs;
    int index = 0;
  };

  /// Of what a token has. Those of a table are its entries.
  struct Rows {
    int64_t count = 1;
    int64_t width = 1;

    bool operator==(const Rows&) const = default;
  };

  struct Step {
    /// The function of whelp/nn.h.
    std::string function;
    /// Empty unless it takes one.
    std::string scope;
    std::vector<int> inputs;
    Rows rows;
    /// Whatever else decides a trained model's result.
    std::string details;
    /// In a trained model it hands its input on.
    bool is_identity = false;
    std::function<Value(const Site&)> build;

    /// As in "linear 'blocks.0.up'".
    [[nodiscard]] std::string title() const;
  };

  static constexpr int kRootScope = 0;

  explicit Blueprint(const nn::Sizes& sizes) : sizes_(sizes) {}

  [[nodiscard]] const nn::Sizes& sizes() const { return sizes_; }
  [[nodiscard]] bool is_finished() const { return !checksum_.empty(); }
  [[nodiscard]] const Step& step(int index) const { return steps_[index]; }
  [[nodiscard]] const std::string& scope(int index) const { return scopes_[index]; }

  /// These two give the new index.
  int add_scope(std::string name);
  int add_step(Step step);
  /// Refuses a scope whose parameters another kind of `layer` has.
  void claim(const std::string& scope, const std::string& layer);
  /// Refuses a step that does not lead to the logits.
  void finish(int logits);

  /// Of what a trained model computes, with the names and shapes of its parameters. The order of independent steps,
  /// which C++ leaves to the compiler, does not change it. Folders hold it, so it is a part of their format.
  [[nodiscard]] const std::string& checksum() const { return checksum_; }
  [[nodiscard]] Value build(const Scope& root, Value tokens) const;

 private:
  nn::Sizes sizes_;
  std::vector<std::string> scopes_{""};
  std::vector<Step> steps_;
  std::map<std::string, std::string> layers_;
  std::string checksum_;
};

/// A handle is a blueprint and the index of one of its scopes or steps.
struct nn::Access {
  template <typename Kind>
  static Kind make(std::shared_ptr<Blueprint> blueprint, int index) {
    return Kind(Handle(std::move(blueprint), index));
  }
  static const std::shared_ptr<Blueprint>& blueprint(const auto& kind) {
    return static_cast<const Handle&>(kind).blueprint_;
  }
  static int index(const auto& kind) { return static_cast<const Handle&>(kind).index_; }
};

}  // namespace whelp
