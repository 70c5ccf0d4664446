#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "api/open_device.h"
#include "api/session.h"
#include "api/timing.h"
#include "infer/inspector.h"
#include "infer/scheduler.h"
#include "whelp/model.h"

namespace whelp {

/// Refuses options that are out of range, or that the model has no use for.
void check_model_options(const ModelOptions& options, const Architecture& model);
/// The value of the option `state`. An empty one gives `none`.
StateForm state_form_named(std::string_view name);

/// A model on a device, for any number of threads. One thread of its own does all the work there, and loads the weights
/// when they are first needed.
class Inference {
 public:
  /// Gets a runtime that has the weights' variables.
  using WriteWeights = std::function<void(Runtime&)>;
  /// It may end early once `stopped` says yes.
  using Work = std::function<void(Runtime&, const StopCallback& stopped)>;

  /// The options have been checked. The device, the model and the tokenizer outlive this, and this its sessions.
  Inference(const ChosenDevice& chosen, const Architecture& model, const Tokenizer& tokenizer,
            const ModelOptions& options, WriteWeights write_weights, NoticeCallback on_notice = {});
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference();

  [[nodiscard]] int64_t context() const { return context_; }
  [[nodiscard]] const DecodingForm& form() const { return form_; }
  [[nodiscard]] const PromptBuilder& prompts() const { return prompts_; }

  /// Refuses whatever start() would.
  [[nodiscard]] Prompt prompt_for(GenerateOptions options, const NoticeCallback& on_notice = {}) const;
  Session start(const GenerateOptions& options);
  std::vector<float> logits(std::span<const int32_t> tokens, const StopCallback& should_stop);

  /// Runs `work` on the device's thread, between two steps, and waits for it. The runtime holds the weights, and goes
  /// with all else that was allocated in it.
  void borrow(const Work& work, const StopCallback& should_stop);
  /// Likewise, with an inspector that lasts from call to call.
  void inspect(const std::function<void(Inspector&, const StopCallback& stopped)>& work,
               const StopCallback& should_stop);

  /// The operations of a step of the whole batch, in which every sequence holds `tokens`. No generation may be running.
  std::vector<TimedCall> profile(int64_t tokens);
  /// Of the weights and of what generation has allocated.
  int64_t allocated_bytes();

 private:
  /// A KV cache or states, and all that depends on them.
  struct Decoding {
    Decoding(Runtime weights, const Architecture& model, const DecodingForm& form, int64_t context);

    Runtime runtime;
    Decoder decoder;
    Scheduler scheduler;
  };

  /// The context, for a generation whose window must not slide.
  [[nodiscard]] std::optional<int64_t> fixed_context(const GenerateOptions& options) const;

  void post(std::function<void()> task);
  /// Asks `should_stop` while it waits, and passes a yes on to the task, or withdraws one that has not begun.
  void call(const std::function<void(const StopCallback& stopped)>& task, const StopCallback& should_stop = {});

  // These are for the device's thread.
  void serve();
  Runtime borrow_weights();
  Decoder& scorer();
  Decoding& decoding();
  void admit(const std::shared_ptr<Sequence>& sequence);
  void advance();

  Device* device_;
  const Architecture* model_;
  PromptBuilder prompts_;
  WriteWeights write_weights_;
  NoticeCallback on_notice_;
  int64_t context_;
  DecodingForm form_;

  std::optional<Runtime> weights_;
  std::optional<Decoding> decoding_;
  /// For logits, which leave the caches of generations alone.
  std::optional<Decoding> scoring_;
  std::optional<Inspector> inspector_;

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace whelp
