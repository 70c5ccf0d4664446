#pragma once

#include <memory>
#include <optional>

#include "infer/sequence.h"

namespace whelp {

/// The caller's end of a sequence that another thread runs: see GenerationStream. Destroying it abandons the sequence.
class Session {
 public:
  /// For `context`, see Sequence.
  Session(const GenerateOptions& options, Prompt prompt, const Tokenizer& tokenizer, NoticeCallback on_notice,
          std::optional<int64_t> context);
  Session(Session&&) = default;
  Session& operator=(Session&&) = delete;
  ~Session();

  [[nodiscard]] const std::shared_ptr<Sequence>& sequence() const { return sequence_; }

  std::optional<std::string> next();
  [[nodiscard]] const Generation& so_far() const { return generation_; }

 private:
  class Mailbox;

  std::shared_ptr<Mailbox> mailbox_;
  std::shared_ptr<Sequence> sequence_;
  NoticeCallback on_notice_;
  Generation generation_;
  std::exception_ptr error_;
};

}  // namespace whelp
