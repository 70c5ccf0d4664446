#include "whelp/train.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "api/hub_callbacks.h"
#include "api/ranks.h"
#include "distributed/launch.h"
#include "io/messages.h"
#include "text/chat/template.h"
#include "train/loop/training_loop.h"

namespace whelp {
namespace {

TrainingData read_data(RunRequest& request, const TrainCallbacks& callbacks) {
  const auto read = [&](const NoticeCallback& on_notice) {
    return TrainingData(request.data_source(), request.first_settings(), on_notice, callbacks.should_stop);
  };
  TrainingData data = read(callbacks.on_notice);
  if (request.waive_validation(data)) return read({});
  return data;
}

template <typename Kind>
bool is(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

/// One rank's part in a run. The members end in reverse, so the team keeps watch while the device is released.
class Part {
 public:
  Part(const TrainOptions& options, const TrainCallbacks& callbacks)
      : options_(options),
        folder_(options.out),
        group_(init_process_group(options.local_ranks)),
        callbacks_(group_.is_main() ? callbacks : TrainCallbacks{}) {
    callbacks_.should_stop = [this, &callbacks] {
      return group_.has_fault() || (callbacks.should_stop && callbacks.should_stop());
    };
  }

  TrainPlan plan() {
    return together([&] { return prepare().summary(); });
  }

  TrainResult train() {
    return together([&] {
      if (group_.is_main()) folder_.claim(options_.resume);
      const PlannedRun& run = prepare();
      if (options_.resume && !run.checkpoint) {
        notify(callbacks_.on_notice, "there is no checkpoint yet: starting at step 0");
      }
      model_.emplace(run);
      if (group_.is_main()) begin_folder(run);
      return TrainingLoop(run, *model_, folder_, callbacks_).run();
    });
  }

 private:
  /// Whatever ends the work on one rank ends it on all.
  template <typename Work>
  std::invoke_result_t<Work> together(const Work& work) {
    try {
      return work();
    } catch (const std::exception& error) {
      const bool is_stop = is<Cancelled>(error) || is<DownloadCancelled>(error);
      using enum ControlMessage::Kind;
      group_.abort(is_stop ? stop : is<InputError>(error) ? refusal : failure, error.what());
      throw;
    } catch (...) {
      group_.abort(ControlMessage::Kind::failure, "a callback has thrown");
      throw;
    }
  }

  const PlannedRun& prepare() {
    const NoticeCallback& on_notice = callbacks_.on_notice;
    group_.main_first(
        [&] { check_all_can_read(group_, request_.emplace(options_, folder_, hub_callbacks(callbacks_))); });
    chosen_ = open_own_device(group_, request_->first_settings(), on_notice);
    std::optional<TrainingData> data;
    group_.main_first([&] { data.emplace(read_data(*request_, callbacks_)); });
    run_.emplace(*request_, std::move(*data), *chosen_.device, chosen_.precision, set_up_rank(group_, *chosen_.device),
                 options_.resume ? folder_.newest_checkpoint(on_notice) : std::nullopt, on_notice);
    check_agreement(*run_);
    return *run_;
  }

  void begin_folder(const PlannedRun& run) {
    const SettingsFile record = request_->record(run, run.data);
    folder_.begin(record);
    if (record.plain_template) {
      notify(callbacks_.on_notice, "the model has no chat template, so it learns whelp's plain one");
      write_file(folder_.template_path(), default_chat_template());
    } else if (const auto& chat_template = run.data.tokenizer().chat_template();
               chat_template && !run.settings.chat_template.empty()) {
      write_file(folder_.template_path(), *chat_template);
    }
    if (BaseModel* base = request_->base()) {
      if (run.data.has_chats()) base->end_at_turns();
      base->keep(folder_.path(), *run.model);
    }
  }

  const TrainOptions& options_;
  RunFolder folder_;
  ProcessGroup group_;
  TrainCallbacks callbacks_;
  std::optional<RunRequest> request_;
  ChosenDevice chosen_;
  std::optional<PlannedRun> run_;
  std::optional<ModelInTraining> model_;
};

}  // namespace

TrainResult train(const TrainOptions& options, const TrainCallbacks& callbacks) {
  const TrainResult never_started{.train_loss = kNoLoss, .best_val_loss = kNoLoss, .interrupted = true};
  try {
    return Part(options, callbacks).train();
  } catch (const DownloadCancelled&) {
    return never_started;
  } catch (const Cancelled&) {
    return never_started;
  } catch (const GroupStopped&) {
    return never_started;
  }
}

TrainPlan plan_training(const TrainOptions& options, const TrainCallbacks& callbacks) {
  return Part(options, callbacks).plan();
}

}  // namespace whelp
