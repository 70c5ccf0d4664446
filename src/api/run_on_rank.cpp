#include "api/run_on_rank.h"

#include "api/hub_callbacks.h"
#include "api/ranks.h"
#include "core/error.h"
#include "distributed/launch.h"
#include "io/messages.h"
#include "text/chat/template.h"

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

}  // namespace

bool is_stop(const std::exception& error) {
  return is<Cancelled>(error) || is<DownloadCancelled>(error) || is<GroupStopped>(error);
}

RunOnRank::RunOnRank(const TrainOptions& options, const TrainCallbacks& callbacks)
    : options_(options),
      folder_(options.out),
      group_(init_process_group(options.local_ranks)),
      callbacks_(group_.is_main() ? callbacks : TrainCallbacks{}) {
  callbacks_.should_stop = [this, should_stop = callbacks.should_stop] {
    return group_.has_fault() || (should_stop && should_stop());
  };
}

void RunOnRank::abort_for(const std::exception& error) {
  using enum ControlMessage::Kind;
  group_.abort(is_stop(error) ? stop : is<InputError>(error) ? refusal : failure, message_of(error));
}

void RunOnRank::claim_folder() {
  if (group_.is_main()) folder_.claim(options_.resume);
}

const PlannedRun& RunOnRank::plan() {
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

void RunOnRank::begin_folder() {
  if (!group_.is_main()) return;
  const PlannedRun& run = run_.value();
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

}  // namespace whelp
