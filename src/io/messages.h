#pragma once

#include <fmt/format.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "core/phrase.h"
#include "whelp/options.h"

// Putting what users and their files wrote into a line of a message.

namespace whelp {

/// In single quotes, with control characters and invalid bytes escaped, and cut short after `max_bytes`.
std::string quote(std::string_view text, size_t max_bytes = 120);
std::string quote_path(const std::filesystem::path& path);

/// As in "1 file" and "3 files".
std::string counted(int64_t count, std::string_view noun);

template <typename... Args>
void notify(const NoticeCallback& on_notice, PhraseFormat<Args...> message, Args&&... args) {
  if (on_notice) on_notice(phrase(message, std::forward<Args>(args)...));
}

}  // namespace whelp
