#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "infer/decoder.h"
#include "infer/sequence.h"

namespace whelp {

/// Gives sequences the slots of a decoder as they come free, and runs all that have one as a batch. It remembers what
/// each slot holds, so a prompt that begins as an earlier text of its cache_salt did is prefilled only from where they
/// differ, or from the snapshot of its states before that. A finished text keeps its blocks until its slot is taken, or
/// the device has no memory for others.
class Scheduler {
 public:
  /// A sequence sees `context` tokens at most. The decoder outlives this, and its weights do not change meanwhile.
  Scheduler(Decoder& decoder, int64_t context);

  void add(std::shared_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }
  [[nodiscard]] bool is_idle() const;
  /// Nothing waits, and all that runs is thousands of tokens ahead of its reader.
  [[nodiscard]] bool is_far_ahead() const;

  /// Prefills at most one chunk of a prompt, and samples a token or two for the batch. If it throws, the device has
  /// failed: call end_all, and drop this.
  void advance();
  void end_all(const std::exception_ptr& error);

 private:
  struct Slot {
    int index = 0;
    /// In the decoder, from position 0.
    std::vector<int32_t> held;
    /// The cache_salt of the sequence that they came from.
    std::string salt;
    /// Of the text that they were prefilled for; see ModelMemory::valid_until.
    int64_t valid_until = 0;
    std::shared_ptr<Sequence> sequence;
    /// The sequence's tokens that lie before those that are held.
    int64_t dropped = 0;
    /// In the batch: what the oldest unfinished step takes. It may be past the sequence's end.
    int32_t input = 0;

    /// The index of the sequence's first token that is not held.
    [[nodiscard]] int64_t next() const { return dropped + std::ssize(held); }
    [[nodiscard]] std::span<const int32_t> unread() const { return sequence->tokens().subspan(next()); }
  };

  [[nodiscard]] int64_t limit_of(const Sequence& sequence) const;
  [[nodiscard]] int64_t reusable(const Slot& slot, const Sequence& sequence) const;
  [[nodiscard]] int64_t steps_left(const Slot& slot) const;
  [[nodiscard]] bool is_ready(const Slot& slot) const;
  [[nodiscard]] bool is_steady() const;
  [[nodiscard]] static Cursor cursor_at(const Slot& slot, int64_t index);

  void regroup();
  void step();
  void free_blocks(const CacheFull& full);
  void admit(std::shared_ptr<Sequence> sequence);
  void slide(Slot& slot, int64_t end);
  int64_t begin_chunk(Slot& slot, int64_t end);
  void make_room(const Slot& slot, int64_t tokens);
  void score_chunk(Slot& slot, int64_t unscored);
  void prefill_chunk(Slot& slot);
  void collect_step();
  void deliver(Slot& slot, const SampledToken& sampled);

  Decoder* decoder_;
  int64_t context_;
  std::vector<Slot> slots_;
  std::deque<std::shared_ptr<Sequence>> waiting_;
  std::vector<Slot*> batch_;
  std::deque<PendingTokens> steps_;
  /// Prompts take turns.
  size_t last_prefilled_ = 0;
};

/// One generation, on the caller's thread, that reuses nothing.
Generation generate_alone(Decoder& decoder, const PromptBuilder& prompts, const GenerateOptions& options,
                          const TextCallback& on_text = {}, const NoticeCallback& on_notice = {});

}  // namespace whelp
