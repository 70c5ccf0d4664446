#include "api/session.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

namespace whelp {

class Session::Mailbox {
 public:
  void put(Progress progress) {
    {
      const std::scoped_lock lock(mutex_);
      unread_.push_back(std::move(progress));
    }
    arrived_.notify_one();
  }

  std::optional<Progress> take() {
    constexpr std::chrono::milliseconds kPatience{100};
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_for(lock, kPatience, [&] { return !unread_.empty(); })) return std::nullopt;
    Progress progress = std::move(unread_.front());
    unread_.pop_front();
    return progress;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Progress> unread_;
};

Session::Session(const GenerateOptions& options, Prompt prompt, const Tokenizer& tokenizer, NoticeCallback on_notice,
                 std::optional<int64_t> context)
    : mailbox_(std::make_shared<Mailbox>()),
      sequence_(std::make_shared<Sequence>(
          options, std::move(prompt), tokenizer, [mailbox = mailbox_](Progress news) { mailbox->put(std::move(news)); },
          context)),
      on_notice_(std::move(on_notice)),
      generation_{.prompt_tokens = sequence_->prompt_tokens(), .seed = sequence_->seed()} {}

Session::~Session() {
  if (sequence_) sequence_->abandon();
}

std::optional<std::string> Session::next() {
  if (error_) std::rethrow_exception(error_);
  while (generation_.finish == Finish::none) {
    std::optional<Progress> progress = mailbox_->take();
    if (!progress) return "";
    error_ = progress->error;
    sequence_->set_read(std::ssize(generation_.ids));
    if (std::optional text = std::move(*progress).add_to(generation_, on_notice_)) return text;
  }
  return std::nullopt;
}

}  // namespace whelp
