#include "api/inference.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "infer/prompt_length.h"
#include "infer/reservation.h"
#include "io/messages.h"
#include "weights/gguf_mix.h"

namespace whelp {
namespace {

/// A GPU is as busy with this as with more, and the running batch waits for no more than one such chunk.
constexpr int64_t kLongestChunk = 512;

DecodingForm form_of(const ModelOptions& options, const Architecture& model, DType precision, int64_t classes) {
  return {.precision = precision,
          .weights = options.quant == "int8" ? WeightForm::int8 : WeightForm::rows,
          .classes = classes,
          .slots = static_cast<int>(options.batch_size),
          .longest_chunk = memory_of(model).has_state() ? kChunkTokens : kLongestChunk,
          .first_cache_tokens = options.context > 0 ? options.context : kLeastCacheTokens,
          .most_cache_tokens = options.context > 0 ? options.context : model.context(),
          .packed_state = state_form_named(options.state) == StateForm::int8,
          .dense = options.dense};
}

/// Remedies for weights that do not fit, each with its comma.
Phrase fewer_bits(const Architecture& model, WeightForm form) {
  if (!model.blocks().empty()) return "";
  const Phrase int8 = form == WeightForm::int8 ? "" : phrase("{}, ", option("quant", "int8"));
  return model.family().has_setting("quant") ? int8 : phrase("{}{}, ", int8, option("quant", "q4_k_m"));
}

}  // namespace

StateForm state_form_named(std::string_view name) {
  if (name.empty()) return StateForm::none;
  if (name != "f32" && name != "int8") refuse("{} takes f32 or int8, not {}", option("state"), quote(name));
  return name == "f32" ? StateForm::f32 : StateForm::int8;
}

void check_model_options(const ModelOptions& options, const Architecture& model) {
  if (!options.quant.empty() && options.quant != "int8" && find_mix(options.quant) == nullptr) {
    refuse("to run a model, {} takes int8, {}, not {}", option("quant"), mix_names(), quote(options.quant));
  }
  if (options.batch_size < 1 || options.batch_size > ModelOptions::kMostSequences) {
    refuse("{} must be from 1 to {}, not {}", option("batch_size"), ModelOptions::kMostSequences, options.batch_size);
  }
  if (options.context < 0 || options.context > model.context()) {
    refuse("{} must be from 1 to the model's {}, not {}", option("context"), model.context(), options.context);
  }
  const bool packed = state_form_named(options.state) == StateForm::int8;
  if ((options.dense || !options.state.empty()) && !memory_of(model).has_state()) {
    refuse("{} is for a recurrent model, such as BDH; leave it out",
           options.dense ? option("dense", true) : option("state"));
  }
  if (options.dense && packed) {
    refuse("{} would repack {} after every token, which rounds small updates away; leave one out",
           option("dense", true), option("state", "int8"));
  }
}

Inference::Decoding::Decoding(Runtime weights, const Architecture& model, const DecodingForm& form, int64_t context)
    : runtime(std::move(weights)), decoder(runtime, model, form), scheduler(decoder, context) {
  const Phrase shorter = phrase("a shorter {}, ", option("context"));
  reserve_or_refuse(runtime, largest_decoding_plans(runtime.device(), model, form),
                    form.slots > 1 ? phrase("a smaller {}, {}", option("batch_size"), shorter) : shorter);
}

Inference::Inference(const ChosenDevice& chosen, const Architecture& model, const Tokenizer& tokenizer,
                     const ModelOptions& options, WriteWeights write_weights, NoticeCallback on_notice)
    : device_(chosen.device.get()),
      model_(&model),
      prompts_(tokenizer, on_notice),
      write_weights_(std::move(write_weights)),
      on_notice_(std::move(on_notice)),
      context_(options.context > 0 ? options.context : model.context()),
      form_(form_of(options, model, chosen.precision.dtype, tokenizer.size())),
      thread_([this] { serve(); }) {}

Inference::~Inference() {
  post([this] { closing_ = true; });
  thread_.join();
}

void Inference::post(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  posted_.notify_one();
}

void Inference::call(const std::function<void(const StopCallback&)>& task, const StopCallback& should_stop) {
  constexpr std::chrono::milliseconds kPause{20};
  struct Errand {
    std::packaged_task<void()> task;
    /// By the device's thread to run it, or by the caller's to withdraw it.
    std::atomic_flag taken;
  };
  std::atomic_bool stopped = false;
  const auto errand = std::make_shared<Errand>();
  errand->task = std::packaged_task<void()>([&] { task([&] { return stopped.load(); }); });
  std::future<void> done = errand->task.get_future();
  post([errand] {
    if (!errand->taken.test_and_set()) errand->task();
  });
  try {
    while (should_stop && done.wait_for(kPause) == std::future_status::timeout) {
      if (should_stop()) fail("stopped before the model was done");
    }
  } catch (...) {
    // The task refers to the caller's stack, so it must be withdrawn or over before that unwinds.
    stopped = true;
    if (errand->taken.test_and_set()) done.wait();
    throw;
  }
  done.get();
}

void Inference::serve() {
  constexpr std::chrono::milliseconds kNap{10};
  while (!closing_) {
    const bool idle = !decoding_ || decoding_->scheduler.is_idle();
    const bool stalled = decoding_ && !idle && decoding_->scheduler.is_far_ahead();
    std::unique_lock lock(mutex_);
    const auto has_task = [&] { return !tasks_.empty(); };
    if (idle) posted_.wait(lock, has_task);
    if (stalled && !posted_.wait_for(lock, kNap, has_task)) continue;
    // One task for each step, so that neither kind of work keeps the other waiting.
    std::function<void()> task;
    if (has_task()) {
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    lock.unlock();
    if (task) task();
    if (!closing_) advance();
  }
}

std::optional<int64_t> Inference::fixed_context(const GenerateOptions& options) const {
  // A window that slid would lose the system message first.
  return !options.messages.empty() && options.restart ? std::optional(context_) : std::nullopt;
}

Prompt Inference::prompt_for(GenerateOptions options, const NoticeCallback& on_notice) const {
  check_options(options, *model_);
  if (options.messages.empty() && !options.template_variables_json.empty()) {
    refuse("tools and a chat template's other variables are for a chat, but the prompt has no messages");
  }
  std::optional<int64_t>& most = options.max_prompt_tokens;
  if (const std::optional context = fixed_context(options)) most = std::min(most.value_or(*context), *context);
  if (most) check_chat_length(options.messages, prompts_.tokenizer(), *most);
  Prompt prompt = prompts_.build(options, on_notice);
  if (most && std::ssize(prompt.tokens) > *most) {
    throw ContextExceeded(
        fmt::format("the prompt takes {} tokens, but the context holds {}; shorten it", prompt.tokens.size(), *most));
  }
  return prompt;
}

Session Inference::start(const GenerateOptions& options) {
  Session session(options, prompt_for(options, on_notice_), prompts_.tokenizer(), on_notice_, fixed_context(options));
  post([this, sequence = session.sequence()] { admit(sequence); });
  return session;
}

Runtime Inference::borrow_weights() {
  if (!weights_) {
    Runtime runtime(*device_);
    const Plan plan(*device_, evaluation_graph(*model_, {.precision = form_.precision}, form_.weights));
    reserve_or_refuse(runtime, {&plan, 1}, fewer_bits(*model_, form_.weights));
    write_weights_(runtime);
    weights_ = std::move(runtime);
  }
  return weights_->borrow_weights();
}

Decoder& Inference::scorer() {
  if (scoring_) return scoring_->decoder;
  DecodingForm form = form_;
  form.slots = 1;
  form.longest_chunk = kChunkTokens;
  return scoring_.emplace(borrow_weights(), *model_, form, context_).decoder;
}

Inference::Decoding& Inference::decoding() {
  return decoding_ ? *decoding_ : decoding_.emplace(borrow_weights(), *model_, form_, context_);
}

void Inference::admit(const std::shared_ptr<Sequence>& sequence) {
  try {
    if (!sequence->is_over()) decoding().scheduler.add(sequence);
  } catch (...) {
    sequence->end_with(std::current_exception());
  }
}

void Inference::advance() {
  if (!decoding_) return;
  try {
    decoding_->scheduler.advance();
  } catch (...) {
    decoding_->scheduler.end_all(std::current_exception());
    decoding_.reset();
  }
}

void Inference::borrow(const Work& work, const StopCallback& should_stop) {
  const auto lend = [&](const StopCallback& stopped) {
    Runtime runtime = borrow_weights();
    work(runtime, stopped);
  };
  call(lend, should_stop);
}

std::vector<float> Inference::logits(std::span<const int32_t> tokens, const StopCallback& should_stop) {
  std::vector<float> logits;
  logits.reserve(tokens.size() * form_.classes);
  const auto score = [&](const StopCallback& stopped) {
    Decoder& decoder = scorer();
    for (int64_t first = 0; first < std::ssize(tokens) && !stopped(); first += decoder.scored_tokens()) {
      const int64_t count = std::min(decoder.scored_tokens(), std::ssize(tokens) - first);
      decoder.make_room({0, first, first + count}, std::ssize(tokens));
      const HostTensor padded =
          decoder.score(0, static_cast<int32_t>(first), tokens.subspan(first, count), std::ssize(tokens));
      for (int64_t row = 0; row < count; ++row) {
        const std::span own = padded.as<float>().subspan(row * padded.type.columns(), form_.classes);
        logits.insert(logits.end(), own.begin(), own.end());
      }
    }
  };
  call(
      [&](const StopCallback& stopped) {
        try {
          score(stopped);
        } catch (...) {
          scoring_.reset();  // its cache may be half grown
          throw;
        }
      },
      should_stop);
  return logits;
}

void Inference::inspect(const std::function<void(Inspector&, const StopCallback&)>& work,
                        const StopCallback& should_stop) {
  const auto lend = [&](const StopCallback& stopped) {
    if (!inspector_) inspector_.emplace(borrow_weights(), *model_, form_.precision, form_.weights);
    work(*inspector_, stopped);
  };
  call(lend, should_stop);
}

std::vector<TimedCall> Inference::profile(int64_t tokens) {
  std::vector<TimedCall> calls;
  call([&](const StopCallback&) {
    Decoder& decoder = decoding().decoder;
    // The step and its timed run each move one position on.
    const auto position = static_cast<int32_t>(std::max<int64_t>(std::min(tokens, context_) - 2, 1));
    std::vector<Cursor> cursors(form_.slots);
    for (int slot = 0; slot < form_.slots; ++slot) cursors[slot] = {slot, 0, position, {.temperature = 0}};
    calls = time_calls(decoder.step_plan(form_.slots), [&] { return decoder.profile_step(cursors); });
    decoding_.reset();
  });
  return calls;
}

int64_t Inference::allocated_bytes() {
  int64_t bytes = 0;
  call([&](const StopCallback&) {
    bytes = (weights_ ? weights_->allocated_bytes() : 0) + (decoding_ ? decoding_->runtime.allocated_bytes() : 0);
  });
  return bytes;
}

}  // namespace whelp
