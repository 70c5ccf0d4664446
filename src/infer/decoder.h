#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/error.h"
#include "core/sampling.h"
#include "device/runtime.h"
#include "infer/decoding_graph.h"
#include "infer/state_rows.h"

namespace whelp {

/// Long enough to keep a device busy, and short enough that the logits of all its tokens stay small.
constexpr int64_t kChunkTokens = 64;

/// What a KV cache holds of each sequence at first, unless the model's context is less.
constexpr int64_t kLeastCacheTokens = 1024;

struct DecodingForm {
  DType precision = DType::f32;
  WeightForm weights = WeightForm::trained;
  /// Only ids below this are sampled.
  int64_t classes = 0;
  /// The sequences that it holds at once.
  int slots = 1;
  /// The most tokens of a prompt in one pass.
  int64_t longest_chunk = kChunkTokens;
  /// What a KV cache has room for in each slot at first, and the most that it grows to.
  int64_t first_cache_tokens = kLeastCacheTokens;
  int64_t most_cache_tokens = kLeastCacheTokens;
  /// These two are for a recurrent state. A dense step reads every neuron.
  bool packed_state = false;
  bool dense = false;
};

/// The plans that show how much memory a Decoder needs until its KV cache grows. They have every pool and state.
std::vector<Plan> largest_decoding_plans(Device& device, const Architecture& model, const DecodingForm& form);

/// A sequence's latest token, and how to sample the next.
struct Cursor {
  int slot = 0;
  int32_t token = 0;
  int32_t position = 0;
  Sampling sampling;
  /// The repetition penalty is for the tokens of `text` that are not `exempt`.
  std::span<const int32_t> text;
  std::span<const int32_t> exempt;
};

struct SampledToken {
  /// Or op::Sample::kBroken.
  int32_t token = 0;
  /// If asked for; with their padding.
  std::vector<float> logits;
};

/// A sampled token for each of some cursors, on its way to the host.
class PendingTokens {
 public:
  void add(Executable& executable, size_t rows, bool with_logits);
  std::vector<SampledToken> wait() &&;

 private:
  struct Part {
    size_t rows;
    PendingTensor tokens;
    std::optional<PendingTensor> logits;
  };
  std::vector<Part> parts_;
};

/// The KV cache has no block for the next tokens, and the device no memory for more. Nothing has been lost.
class CacheFull : public InputError {
 public:
  using InputError::InputError;
};

/// Runs a model over sequences that each have a slot: a block table for the KV cache, states, or both, as the layers
/// declare. What a slot holds is for the caller to know: tokens go on from the position that they are given, and
/// position 0 starts afresh. Whatever takes tokens takes blocks for them, grows the cache if it must, and may throw
/// CacheFull. Plans come in sizes that are powers of two, and each is compiled when it is first needed.
class Decoder {
 public:
  /// The runtime already holds the weights. It and the model outlive this.
  Decoder(Runtime& runtime, const Architecture& model, const DecodingForm& form);

  [[nodiscard]] const Architecture& model() const { return *model_; }
  [[nodiscard]] const ModelMemory& memory() const { return memory_; }
  [[nodiscard]] const CacheSize& cache_size() const { return blocks_.size(); }
  [[nodiscard]] const DecodingForm& form() const { return form_; }
  [[nodiscard]] const DeviceInfo& device() const { return runtime_->device().info(); }
  /// The most tokens that a slot can hold.
  [[nodiscard]] int64_t capacity() const;
  /// A clock that stands still while plans are compiled.
  [[nodiscard]] std::chrono::steady_clock::time_point now() const;

  /// The last position up to `wanted` from which a slot that holds so many tokens can go on. It may be 0.
  [[nodiscard]] int64_t resumable(int slot, int64_t held, int64_t wanted) const;
  /// Whether a snapshot lets a slot go back to where it otherwise could not.
  [[nodiscard]] bool needs_snapshots() const { return memory_.has_pooled_state() && !memory_.has_state(); }
  /// Of the slot's states, right after the chunk that ends at this position. It replaces the one before.
  void take_snapshot(int slot, int64_t position) { states_.take_snapshot(slot, position); }
  /// Takes the blocks for a pass now. A cache that is too short for the `expected_tokens` grows for all at once.
  void make_room(const SlotTokens& pass, int64_t expected_tokens = 0);
  /// Forgets a slot's KV cache, and says whether that freed any block.
  bool release(int slot) { return blocks_.release(slot); }

  /// How many of a prompt's next `count` tokens one pass should take.
  [[nodiscard]] int64_t chunk_for(int64_t count) const;
  /// Takes as many tokens as chunk_for gives, of which the cursor's is the last. It ends the batch.
  /// `text_length` counts the tokens that other chunks will add too; see ModelMemory::valid_until.
  PendingTokens prefill(const Cursor& cursor, std::span<const int32_t> tokens, bool with_logits,
                        int64_t text_length = 0);
  /// Takes up to scored_tokens(), and gives f32 logits for each of them, with rows and columns of padding.
  HostTensor score(int slot, int32_t position, std::span<const int32_t> tokens, int64_t text_length = 0);
  [[nodiscard]] int64_t scored_tokens() const { return std::min(kChunkTokens, model_->context()); }

  /// The cursors have slots of their own, and none is at position 0.
  void begin_batch(std::span<const Cursor> cursors);
  /// Takes each cursor's token, and moves the cursor on to the token that is sampled. It waits for the device only if
  /// the cache grows.
  PendingTokens step(bool with_logits);

  /// The seconds that each node of step_plan takes. What the slots held is lost.
  std::vector<double> profile_step(std::span<const Cursor> cursors);
  /// For so many cursors or, in a model with a state, for one of them.
  [[nodiscard]] Plan step_plan(int64_t cursors) const;

 private:
  struct Key {
    Decoding::Kind kind;
    /// Sequences for a step, and otherwise tokens.
    int64_t size;
    /// Each slot of a model with a state has plans of its own: a sparse step shares too little with others to join
    /// them.
    int slot;

    auto operator<=>(const Key&) const = default;
  };
  /// Cursors that one run moves.
  struct Group {
    Key key;
    /// What the next step takes.
    std::vector<SlotTokens> next;
    std::vector<Sampling> settings;
    /// Of the block tables, when the step's inputs were last written. It is absent if they must be written again.
    std::optional<int64_t> written_version;
  };
  /// Of a slot with a packed state.
  struct Recent {
    std::optional<Executable> fold;
    int32_t tokens = 0;
  };

  [[nodiscard]] Key key_for(Decoding::Kind kind, int64_t size, int slot) const;
  [[nodiscard]] Graph graph_for(const Key& key, const CacheSize& cache) const;
  Executable& executable(const Key& key);
  void write_tables(Executable& target, int64_t rows, std::span<const SlotTokens> passes) const;
  void write_state_slots(Executable& target, int64_t rows, std::span<const SlotTokens> passes) const;
  Executable& feed(const Key& key, int slot, int32_t position, std::span<const int32_t> tokens, int64_t text_length);
  void run_chunk(Executable& chunk, int slot, int64_t end);
  void write_cursors(const Key& key, int64_t rows, std::span<const Cursor> cursors);
  void prepare_step();
  void fold_recent_tokens(int slot);

  Runtime* runtime_;
  const Architecture* model_;
  DecodingForm form_;
  ModelMemory memory_;
  BlockManager blocks_;
  StateRows states_;
  std::map<Key, Executable> executables_;
  std::vector<Group> batch_;
  std::vector<Recent> recent_;
  std::chrono::steady_clock::duration compiling_{};
};

}  // namespace whelp
