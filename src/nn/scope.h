#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "nn/memory.h"

namespace whelp {

/// What a layer shows of its attention to whoever looks inside the model.
struct Tap {
  int heads = 1;
  /// Of softmax attention: see op::Attention.
  int group = 1;
  Value qkv;
  int32_t window = kNoWindow;
  /// Linear attention instead: the neuron tensors before the ReLU and after the rotation.
  Value excitation;
  Value keys;
  /// The name of the layer.
  std::string scope;
};

/// What differs between training, evaluation and decoding. Layers read it, so that models need not.
struct Pass {
  /// The blocks of a paged KV cache, as in op::CachedAttention, and the pooled states.
  struct Cache {
    struct Pool {
      int64_t blocks = 1;
      /// i32 [sequences, table blocks]
      Value tables;
    };
    /// By window. Each layer has a pool of that size to itself.
    std::map<int32_t, Pool> pools;
    /// Of each layer's pool of states.
    int64_t state_rows = 0;
    /// i32 [sequences, 2]: the row that each reads, and the row that it writes.
    Value state_slots;
  };

  /// A recurrent model's state carries over from one run to the next, for each sequence that does not start at 0.
  struct Recurrence {
    bool packed = false;
    /// One token of each sequence, which reads only the rows of the neurons that fire. It never starts a sequence.
    bool sparse = false;
    /// For both at once: the tokens since the state was last packed, i32 [sequences].
    Value recent_count;
  };

  DType precision = DType::f32;
  /// Tokens in each sequence.
  int64_t length = 1;
  /// i32 [tokens]
  Value positions;
  /// Whether a sequence may hold several documents, each with positions from 0.
  bool packed = false;
  /// Linear layers that share an input may become one matmul; see DeviceInfo::stacks_matmuls.
  bool stacked = false;
  std::optional<Cache> cache;
  std::optional<Recurrence> recurrence;
  /// A backward pass follows, and layers report what they measure.
  bool training = false;
  /// If present, only these tokens get logits.
  Value predicted;
  /// Logits are in f32: near GPT-2's −100, bf16 moves in steps of a half.
  bool upcast_logits = false;
  /// Whose state a recurrent model uses.
  int slot = 0;
  /// If not null, layers add to it.
  std::vector<Tap>* taps = nullptr;
  /// If not null, each entry that has the name of one of LayerGraph::activations gets its value, as [tokens, width].
  std::map<std::string, Value>* activations = nullptr;
};

/// Outputs whose names start with this are what Scope::measure reports.
constexpr std::string_view kMeasurePrefix = "measure:";

/// A place in a model's tree of names, as in `scope / "attn"`.
class Scope {
 public:
  explicit Scope(const Pass& pass) : pass_(&pass) {}

  Scope operator/(std::string_view part) const;
  Scope operator/(int index) const { return *this / std::to_string(index); }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Pass& pass() const { return *pass_; }
  [[nodiscard]] Graph& graph() const { return pass_->positions.graph(); }

  /// The parameter with this scope's name, in the pass's precision.
  [[nodiscard]] Value parameter(Parameter parameter) const;

  /// Reports f32 [tokens, 1] as "<what>/<this scope's name>".
  void measure(std::string_view what, Value by_token) const;

 private:
  const Pass* pass_;
  std::string name_;
};

}  // namespace whelp
