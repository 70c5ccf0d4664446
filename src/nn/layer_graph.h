#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "nn/step.h"
#include "whelp/nn.h"

namespace whelp {

namespace nn {
class Call;
}  // namespace nn

/// Where a model ends. Its logits are hidden · tableᵀ, and then soft_capped. The table may have rows of padding.
struct Head {
  /// [tokens, width]
  Value hidden;
  Value table;
  /// 0 for none.
  float soft_cap = 0;
};

/// A value inside a model that has a name: a layer's result, under its scope, or what nn::named marks. Where a name
/// comes again, as in a looped model, ":1", ":2" and so on follow it.
struct NamedActivation {
  std::string name;
  /// The numbers for each token.
  int64_t width = 0;
};

/// A model as the calls of whelp/nn.h that describe it. Every pass is built from this record, so a user's code never
/// runs in the middle of a run or on a thread of whelp's, and cannot give two passes different models.
class LayerGraph {
 public:
  /// Calls `model` once, and refuses its mistakes. Of the sizes, only the vocabulary and the context are read.
  static std::shared_ptr<const LayerGraph> record(const nn::Sizes& sizes,
                                                  const std::function<nn::Logits(const nn::Scope& root)>& model);

  /// Appends all but the output head to the pass's graph. `tokens` are i32 [tokens].
  [[nodiscard]] Head build(const Scope& root, Value tokens) const;

  [[nodiscard]] ModelMemory memory() const;
  /// In the order of the model. Pass::activations asks for them.
  [[nodiscard]] std::vector<NamedActivation> activations() const;
  /// Of what a trained model computes, with the names and shapes of its parameters. The order of independent steps,
  /// which C++ leaves to the compiler, does not change it. Folders hold it, so it is a part of their format.
  [[nodiscard]] std::string checksum() const;

 private:
  friend struct nn::Access;
  friend class nn::Call;

  /// Refuses a step that does not lead to the logits.
  void finish(int logits);

  nn::Sizes sizes_;
  std::vector<std::string> scopes_{""};
  std::vector<nn::Step> steps_;
  /// For each scope that has parameters: the layer that they belong to.
  std::map<std::string, std::string> owners_;
  /// The name of each KV cache, by what it holds.
  std::map<std::string, std::string> caches_;
  float soft_cap_ = 0;
  bool is_finished_ = false;
};

/// A handle is a layer graph and the index of one of its scopes or steps.
struct nn::Access {
  template <typename Kind>
  static Kind make(std::shared_ptr<LayerGraph> layers, int index) {
    return Kind(Handle(std::move(layers), index));
  }
  static const std::shared_ptr<LayerGraph>& layers(const auto& kind) {
    return static_cast<const Handle&>(kind).layers_;
  }
  static int index(const auto& kind) { return static_cast<const Handle&>(kind).index_; }
  static const Step& step(const auto& kind) { return layers(kind)->steps_[index(kind)]; }
};

}  // namespace whelp
