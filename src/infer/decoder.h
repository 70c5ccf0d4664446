#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/sampling.h"
#include "device/runtime.h"
#include "infer/decoding_graph.h"

namespace whelp {

/// Long enough to keep a device busy, and short enough that the logits of all its tokens stay small.
constexpr int64_t kChunkTokens = 64;

/// What a key-value cache holds at first, unless the model's context is less.
constexpr int64_t kLeastCacheTokens = 1024;

/// The sizes of plans and of caches are rounded up with this.
int64_t power_of_two_from(int64_t count);

struct DecodingForm {
  DType precision = DType::f32;
  WeightForm weights = WeightForm::trained;
  /// Only ids below this are drawn.
  int64_t classes = 0;
  /// The sequences that it holds at once.
  int slots = 1;
  /// The most tokens of a prompt in one pass.
  int64_t longest_chunk = kChunkTokens;
  /// Of each slot, if the model has a cache.
  int64_t cache_tokens = kLeastCacheTokens;
  /// These two are for a recurrent model. A dense step reads every neuron.
  bool packed_state = false;
  bool dense = false;
};

/// The plans that show how much memory a Decoder needs. They have every cache and state.
std::vector<Plan> largest_decoding_plans(Device& device, const Architecture& model, const DecodingForm& form);

/// A sequence's latest token, and how to draw the next.
struct Cursor {
  int slot = 0;
  int32_t token = 0;
  int32_t position = 0;
  Sampling sampling;
  /// The repetition penalty is for the tokens of `text` that are not `exempt`.
  std::span<const int32_t> text;
  std::span<const int32_t> exempt;
};

struct Draw {
  /// Or op::Sample::kBroken.
  int32_t token = 0;
  /// If asked for; with their padding.
  std::vector<float> logits;
};

/// A draw for each of some cursors, on its way to the host.
class PendingDraws {
 public:
  void add(Executable& executable, size_t rows, bool with_logits);
  std::vector<Draw> wait() &&;

 private:
  struct Part {
    size_t rows;
    PendingTensor tokens;
    std::optional<PendingTensor> logits;
  };
  std::vector<Part> parts_;
};

/// Runs a model over sequences that each have a slot of its cache or state. What a slot holds is for the caller to
/// know: tokens go on from the position that they are given, and position 0 starts afresh. Plans come in sizes that are
/// powers of two, and each is compiled when it is first needed.
class Decoder {
 public:
  /// The runtime already holds the weights. It and the model outlive this.
  Decoder(Runtime& runtime, const Architecture& model, const DecodingForm& form);

  [[nodiscard]] const Architecture& model() const { return *model_; }
  [[nodiscard]] const DecodingForm& form() const { return form_; }
  [[nodiscard]] const DeviceInfo& device() const { return runtime_->device().info(); }
  /// The most tokens that a slot can hold.
  [[nodiscard]] int64_t capacity() const;
  /// A clock that stands still while plans are compiled.
  [[nodiscard]] std::chrono::steady_clock::time_point now() const;

  /// How many of a prompt's next `count` tokens one pass should take.
  [[nodiscard]] int64_t chunk_for(int64_t count) const;
  /// Takes as many tokens as chunk_for gives, of which the cursor's is the last. It ends the batch.
  PendingDraws prefill(const Cursor& cursor, std::span<const int32_t> tokens, bool with_logits);
  /// Takes up to scored_tokens(), and gives f32 logits for each of them, with rows and columns of padding.
  HostTensor score(int slot, int32_t position, std::span<const int32_t> tokens);
  [[nodiscard]] int64_t scored_tokens() const { return std::min(kChunkTokens, model_->context()); }

  /// The cursors have slots of their own, and none is at position 0.
  void begin_batch(std::span<const Cursor> cursors);
  /// Takes each cursor's token, and moves the cursor on to the token that is drawn. It does not wait for the device.
  PendingDraws step(bool with_logits);

  /// The seconds that each node of step_plan takes. What the slots held is lost.
  std::vector<double> profile_step(std::span<const Cursor> cursors);
  /// For so many cursors or, in a recurrent model, for one of them.
  [[nodiscard]] Plan step_plan(int64_t cursors) const;

 private:
  struct Key {
    Decoding::Kind kind;
    /// Sequences for a step, and otherwise tokens.
    int64_t size;
    /// Each slot of a recurrent model has plans of its own: a sparse step shares too little with others to join them.
    int slot;

    auto operator<=>(const Key&) const = default;
  };
  /// Cursors that one run moves.
  struct Group {
    Key key;
    size_t rows;
  };
  /// Of a slot with a packed state.
  struct Recent {
    std::optional<Executable> fold;
    int32_t tokens = 0;
  };

  [[nodiscard]] Key key_for(Decoding::Kind kind, int64_t size, int slot) const;
  [[nodiscard]] Graph graph_for(const Key& key) const;
  Executable& executable(const Key& key);
  Executable& feed(const Key& key, int slot, int32_t position, std::span<const int32_t> tokens);
  void write_cursors(const Key& key, int64_t rows, std::span<const Cursor> cursors);
  void fold_recent_tokens(int slot);

  Runtime* runtime_;
  const Architecture* model_;
  DecodingForm form_;
  std::map<Key, Executable> executables_;
  std::vector<Group> batch_;
  std::vector<Recent> recent_;
  std::chrono::steady_clock::duration compiling_{};
};

}  // namespace whelp
