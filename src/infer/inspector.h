#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "device/runtime.h"
#include "models/passes.h"

namespace whelp {

/// Those that Inspector::tap takes, in rising order.
std::vector<int> layers_with_attention(const Architecture& model);

/// Runs a model over whole texts, with no KV cache, for those who study it. It keeps its plans from call to call, and
/// their lengths are powers of two, so that a loop over texts compiles few.
class Inspector {
 public:
  /// The runtime holds the weights in this form. The model outlives this.
  Inspector(Runtime weights, const Architecture& model, DType precision, WeightForm form);

  // A sequence has from one token to as many as the model's context.

  /// For each sequence, those of all its tokens but the first. It leaves the rest empty once `stopped` says yes.
  std::vector<std::vector<float>> logprobs(std::span<const std::vector<int32_t>> sequences,
                                           const std::function<bool()>& stopped = {});

  using Outputs = std::map<std::string, HostTensor>;
  /// f32 [tokens, width] for each of one or more of LayerGraph::activations.
  Outputs activations(std::span<const int32_t> tokens, std::span<const std::string> names);

  /// What an attention layer's Tap holds, with a row for each token. Those that it lacks are empty.
  struct Tapped {
    int heads, group;
    int32_t window;
    HostTensor qkv, excitation, keys;
  };
  Tapped tap(std::span<const int32_t> tokens, int layer);

 private:
  struct Scorer {
    int64_t sequences;
    Executable executable;
  };
  /// A forward pass that gives out some of its values.
  struct Probe {
    int64_t length;
    std::vector<std::string> outputs;
    Executable executable;
  };

  [[nodiscard]] int64_t padded_length(size_t tokens) const;
  Executable load(const Plan& plan);
  /// It may take fewer sequences than were asked for.
  Scorer& scorer_for(int64_t sequences, int64_t length);
  Pass begin_probe(Graph& graph, size_t tokens) const;
  /// Runs a graph, and gives the tokens' rows of each of its outputs, in f32.
  Outputs probe(Graph graph, std::span<const int32_t> tokens);

  Runtime runtime_;
  const Architecture* model_;
  DType precision_;
  WeightForm form_;
  std::map<std::pair<int64_t, int64_t>, Scorer> scorers_;
  /// Only the latest, as its outputs may be large.
  std::optional<Probe> probe_;
};

}  // namespace whelp
