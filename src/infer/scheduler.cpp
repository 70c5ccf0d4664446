#include "infer/scheduler.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"

namespace whelp {
namespace {

/// How far before a prompt's end its states get a snapshot. A chat template may spell the start of an answer otherwise
/// once the answer is history, so the next turn's prompt can part from this one in its last few tokens. So many make
/// the smallest chunk.
constexpr int64_t kTokensAfterSnapshot = op::Gemv::kMostRows;

/// What is left of a full context.
///
/// A KV cache cannot be shifted, because its keys depend on their positions. It starts from three quarters of
/// the context, which costs three tokens of prefill for each one sampled. A recurrent state starts from one quarter, a
/// third of a token for each: a chunk reads every neuron, so its tokens are not much cheaper than those of decoding.
int64_t kept_of(int64_t limit, const ModelMemory& memory) {
  return std::max<int64_t>(memory.is_all_state() ? limit / 4 : limit * 3 / 4, 1);
}

Phrase sliding_notice(const std::string& cause, int64_t limit, const ModelMemory& memory) {
  return phrase("{} the model's context of {}: {}", cause, limit,
                memory.is_all_state()
                    ? phrase("each time it is full, the state restarts from the latest {}; {} keeps it",
                             counted(kept_of(limit, memory), "token"), option("restart", false))
                    : "the window slides, and the model sees only the latest part");
}

/// The device penalizes every token that it has sampled. A sequence that goes on past an EOS token must have its cursor
/// written again before the next step, to exempt that token.
bool may_penalize_eos(const Sequence& sequence) {
  return sequence.options().ignore_end && sequence.sampling().repetition_penalty != 1;
}

/// Logits that are broken, or that find no memory, end their own sequence and no other.
template <typename Use>
void ending_on_error(Sequence& sequence, Use use) {
  try {
    use();
  } catch (const Error&) {
    sequence.end_with(std::current_exception());
  }
}

}  // namespace

Scheduler::Scheduler(Decoder& decoder, int64_t context) : decoder_(&decoder), context_(context) {
  for (int index = 0; index < decoder.form().slots; ++index) slots_.push_back({index});
}

bool Scheduler::is_idle() const {
  return waiting_.empty() && std::ranges::none_of(slots_, [](const Slot& slot) { return slot.sequence != nullptr; });
}

bool Scheduler::is_far_ahead() const {
  constexpr int64_t kFar = 4096;
  return waiting_.empty() && std::ranges::all_of(slots_, [](const Slot& slot) {
           return !slot.sequence || (!slot.sequence->is_over() && slot.sequence->unread_tokens() >= kFar);
         });
}

int64_t Scheduler::limit_of(const Sequence& sequence) const {
  return sequence.options().restart ? std::min(context_, decoder_->capacity()) : decoder_->capacity();
}

int64_t Scheduler::reusable(const Slot& slot, const Sequence& sequence) const {
  const std::span tokens = sequence.tokens();
  if (slot.salt != sequence.options().cache_salt) return 0;
  if (sequence.unscored() || std::ssize(tokens) > limit_of(sequence)) return 0;
  if (slot.valid_until != decoder_->memory().valid_until(std::ssize(tokens))) return 0;
  // The last token is prefilled in any case, for its logits.
  const int64_t shared = std::ranges::mismatch(slot.held, tokens.first(tokens.size() - 1)).in1 - slot.held.begin();
  return decoder_->resumable(slot.index, std::ssize(slot.held), shared);
}

int64_t Scheduler::steps_left(const Slot& slot) const {
  const Sequence& sequence = *slot.sequence;
  const int64_t room = std::min(limit_of(sequence), slot.valid_until) - std::ssize(slot.held);
  return sequence.is_over() ? 0 : std::min(sequence.tokens_left(), room);
}

bool Scheduler::is_ready(const Slot& slot) const {
  return slot.sequence && steps_left(slot) > 0 && !slot.sequence->unscored() && !slot.held.empty() &&
         slot.unread().size() == 1;
}

bool Scheduler::is_steady() const {
  const auto taken = std::ranges::count_if(slots_, [](const Slot& slot) { return slot.sequence != nullptr; });
  const auto can_step = [&](const Slot* slot) {
    return steps_left(*slot) > 0 && !(may_penalize_eos(*slot->sequence) && slot->sequence->is_eos(slot->input));
  };
  return taken == std::ssize(batch_) && (waiting_.empty() || taken == std::ssize(slots_)) &&
         std::ranges::all_of(batch_, can_step);
}

Cursor Scheduler::cursor_at(const Slot& slot, int64_t index) {
  Sampling sampling = slot.sequence->sampling();
  sampling.dropped = static_cast<uint32_t>(slot.dropped);
  const std::span text = slot.sequence->tokens().first(index + 1);
  return {slot.index, text.back(), static_cast<int32_t>(index - slot.dropped),
          sampling,   text,        slot.sequence->eos_tokens()};
}

void Scheduler::advance() {
  std::erase_if(waiting_, [](const std::shared_ptr<Sequence>& sequence) { return sequence->is_over(); });
  try {
    if (!is_steady()) regroup();
    if (!batch_.empty()) step();
  } catch (const CacheFull& full) {
    free_blocks(full);
  }
}

/// A finished text is forgotten before a running one is ended, and then that is the longest. The next advance tries
/// again.
void Scheduler::free_blocks(const CacheFull& full) {
  // One that has only just finished gives up its slot first.
  if (std::ranges::any_of(slots_, [](const Slot& slot) { return slot.sequence && slot.sequence->is_over(); })) return;
  for (Slot& slot : slots_) {
    if (slot.sequence || !decoder_->release(slot.index)) continue;
    slot.held.clear();
    return;
  }
  const Slot& longest = *std::ranges::max_element(slots_, {}, [](const Slot& slot) {
    return slot.sequence ? std::ssize(slot.sequence->tokens()) - slot.dropped : 0;
  });
  longest.sequence->end_with(std::make_exception_ptr(full));
}

void Scheduler::step() {
  // With a second step queued, the device never waits for the host. If the first ends a text, that one is wasted.
  int64_t ahead = decoder_->device().is_asynchronous && is_steady() ? 2 : 1;
  bool with_logits = false;
  for (const Slot* slot : batch_) {
    ahead = std::min(ahead, may_penalize_eos(*slot->sequence) ? 1 : steps_left(*slot));
    with_logits |= slot->sequence->options().alternatives.has_value();
  }
  while (std::ssize(steps_) < ahead) steps_.push_back(decoder_->step(with_logits));
  if (!steps_.empty()) collect_step();
}

void Scheduler::regroup() {
  while (!steps_.empty()) collect_step();
  batch_.clear();
  for (Slot& slot : slots_) {
    if (slot.sequence && slot.sequence->is_over()) slot.sequence.reset();
  }
  while (!waiting_.empty() && !std::ranges::all_of(slots_, [](const Slot& slot) { return slot.sequence != nullptr; })) {
    admit(waiting_.front());
    waiting_.pop_front();
  }

  for (size_t turn = 0; turn < slots_.size(); ++turn) {
    Slot& slot = slots_[++last_prefilled_ % slots_.size()];
    if (!slot.sequence || slot.sequence->is_over() || is_ready(slot)) continue;
    if (const std::optional unscored = slot.sequence->unscored()) {
      score_chunk(slot, *unscored);
    } else {
      prefill_chunk(slot);
    }
    break;
  }

  std::vector<Cursor> cursors;
  for (Slot& slot : slots_) {
    if (!is_ready(slot)) continue;
    slot.input = cursors.emplace_back(cursor_at(slot, slot.next())).token;
    batch_.push_back(&slot);
  }
  decoder_->begin_batch(cursors);
}

void Scheduler::admit(std::shared_ptr<Sequence> sequence) {
  // Tokens that are reused are a gain, and those that are overwritten a loss to whoever might come back for them.
  Slot& slot = *std::ranges::max_element(slots_, {}, [&](const Slot& other) {
    return std::pair(other.sequence == nullptr, 2 * reusable(other, *sequence) - std::ssize(other.held));
  });
  const int64_t reused = reusable(slot, *sequence);
  slot.held.resize(reused);
  // Others may need the blocks that it does not reuse before its own first chunk has its turn.
  decoder_->make_room({slot.index, reused, reused});
  slot.salt = sequence->options().cache_salt;
  const int64_t limit = limit_of(*sequence);
  const int64_t tokens = sequence->prompt_tokens();
  slot.dropped = sequence->unscored() ? 0 : std::max<int64_t>(tokens - limit, 0);
  if (slot.dropped > 0) {
    sequence->tell(sliding_notice(fmt::format("the prompt's {} tokens exceed", tokens), limit, decoder_->memory()));
  }
  sequence->begin(reused, decoder_->now());
  slot.sequence = std::move(sequence);
}

/// If the context is full, starts it again from the latest of the tokens before `end`.
void Scheduler::slide(Slot& slot, int64_t end) {
  const int64_t limit = limit_of(*slot.sequence);
  if (std::ssize(slot.held) < limit) return;
  if (slot.dropped == 0) slot.sequence->tell(sliding_notice("the text has passed", limit, decoder_->memory()));
  slot.dropped = end - kept_of(limit, decoder_->memory());
  slot.held.clear();
}

/// Forgets what the slot's text can no longer use, and gives that text's length. `end` is as for slide.
int64_t Scheduler::begin_chunk(Slot& slot, int64_t end) {
  slide(slot, end);
  const int64_t length = std::min(std::ssize(slot.sequence->tokens()) - slot.dropped, limit_of(*slot.sequence));
  const int64_t valid_until = decoder_->memory().valid_until(length);
  if (std::exchange(slot.valid_until, valid_until) != valid_until) slot.held.clear();
  return length;
}

/// For the next chunk. If the whole prompt needs a larger cache, that grows only once, or is found full right away.
void Scheduler::make_room(const Slot& slot, int64_t tokens) {
  const int64_t held = std::ssize(slot.held);
  decoder_->make_room({slot.index, held, held + tokens}, held + std::ssize(slot.unread()));
}

void Scheduler::score_chunk(Slot& slot, int64_t unscored) {
  const int64_t text_length = begin_chunk(slot, unscored);
  Sequence& sequence = *slot.sequence;
  const int64_t first = slot.next();
  const std::span tokens = slot.unread().first(
      std::min({std::ssize(slot.unread()) - 1, decoder_->scored_tokens(), limit_of(sequence) - std::ssize(slot.held)}));
  make_room(slot, std::ssize(tokens));
  ending_on_error(sequence, [&] {
    std::vector<int32_t> held = std::exchange(slot.held, {});  // unknown, if the pass fails
    const HostTensor logits = decoder_->score(slot.index, static_cast<int32_t>(held.size()), tokens, text_length);
    held.insert(held.end(), tokens.begin(), tokens.end());
    slot.held = std::move(held);
    for (int64_t row = unscored - 1 - first; row < std::ssize(tokens); ++row) {
      sequence.add_prompt_score(
          logits.as<float>().subspan(row * logits.type.columns(), decoder_->model().vocabulary()));
    }
  });
}

void Scheduler::prefill_chunk(Slot& slot) {
  const int64_t text_length = begin_chunk(slot, std::ssize(slot.sequence->tokens()));
  const int64_t unread = std::ssize(slot.unread());
  const int64_t to_snapshot = decoder_->needs_snapshots() ? unread - kTokensAfterSnapshot : 0;
  const std::span tokens = slot.unread().first(decoder_->chunk_for(to_snapshot > 0 ? to_snapshot : unread));
  const bool is_last = tokens.size() == slot.unread().size();
  make_room(slot, std::ssize(tokens));
  PendingTokens pending = decoder_->prefill(cursor_at(slot, slot.next() + std::ssize(tokens) - 1), tokens,
                                            is_last && slot.sequence->options().alternatives, text_length);
  slot.held.insert(slot.held.end(), tokens.begin(), tokens.end());
  if (std::ssize(tokens) == to_snapshot) decoder_->take_snapshot(slot.index, std::ssize(slot.held));
  const SampledToken sampled = std::move(pending).wait().front();
  if (is_last) deliver(slot, sampled);
}

void Scheduler::collect_step() {
  const std::vector<SampledToken> batch = std::move(steps_.front()).wait();
  steps_.pop_front();
  for (size_t row = 0; row < batch.size(); ++row) {
    Slot& slot = *batch_[row];
    slot.held.push_back(std::exchange(slot.input, batch[row].token));
    // A step after a broken one has overwritten the same position.
    if (slot.held.back() == op::Sample::kBroken) slot.held.clear();
    deliver(slot, batch[row]);
  }
}

void Scheduler::deliver(Slot& slot, const SampledToken& sampled) {
  Sequence& sequence = *slot.sequence;
  if (sequence.is_over()) return;
  const std::span logits = std::span(sampled.logits).first(sampled.logits.empty() ? 0 : decoder_->model().vocabulary());
  ending_on_error(sequence, [&] { sequence.add_token(sampled.token, logits, decoder_->now()); });
}

void Scheduler::end_all(const std::exception_ptr& error) {
  for (const std::shared_ptr<Sequence>& sequence : waiting_) sequence->end_with(error);
  for (const Slot& slot : slots_) {
    if (slot.sequence) slot.sequence->end_with(error);
  }
}

Generation generate_alone(Decoder& decoder, const PromptBuilder& prompts, const GenerateOptions& options,
                          const TextCallback& on_text, const NoticeCallback& on_notice) {
  check_options(options, decoder.model());
  std::vector<Progress> news;
  const auto sequence = std::make_shared<Sequence>(options, prompts.build(options, on_notice), prompts.tokenizer(),
                                                   [&](Progress progress) { news.push_back(std::move(progress)); });
  Scheduler scheduler(decoder, decoder.model().context());
  scheduler.add(sequence);
  Generation generation;
  while (!scheduler.is_idle()) {
    scheduler.advance();
    for (Progress& progress : std::exchange(news, {})) {
      const std::optional text = std::move(progress).add_to(generation, on_notice);
      if (text && on_text && !on_text(*text)) return generation;
    }
  }
  return generation;
}

}  // namespace whelp
