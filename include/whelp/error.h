#pragma once

#include <memory>
#include <stdexcept>
#include <utility>

#include "whelp/phrase.h"

namespace whelp {

/// Any failure. The message names the cause and, where there is one, the remedy.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  explicit Error(Phrase message)
      : std::runtime_error(message.text()), message_(std::make_shared<const Phrase>(std::move(message))) {}

  /// The text of what(), with the options that it mentions.
  [[nodiscard]] const Phrase& message() const { return *message_; }

 private:
  /// Shared, since copying an exception must not throw.
  std::shared_ptr<const Phrase> message_;
};

/// A failure that the caller can mend by giving other files, options or text.
class __attribute__((visibility("default"))) InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace whelp
