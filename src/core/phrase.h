#pragma once

#include <fmt/format.h>

#include <concepts>
#include <exception>
#include <type_traits>
#include <utility>
#include <vector>

#include "whelp/phrase.h"

// Formatting that keeps mentions; core/mentions.h makes them. fmt itself cannot format a Phrase, so that none is lost
// by accident.

namespace whelp {

/// That of an Error, or else the text of what().
Phrase message_of(const std::exception& error);

namespace detail {

template <typename T, typename Bare = std::remove_cvref_t<T>>
concept HasPhrase = std::same_as<Bare, Phrase> || std::same_as<Bare, Notice> || std::derived_from<Bare, std::exception>;

/// The text of a phrase while fmt writes it, and the phrases that go into it.
struct Draft {
  /// Stands in for a phrase among fmt's arguments.
  struct Insert {
    Draft* draft;
    Phrase phrase;
  };

  template <typename T>
  decltype(auto) argument(T&& value) {
    if constexpr (std::derived_from<std::remove_cvref_t<T>, std::exception>) {
      return Insert{this, message_of(value)};
    } else if constexpr (HasPhrase<T>) {
      return Insert{this, Phrase(std::forward<T>(value))};
    } else {
      return std::forward<T>(value);
    }
  }
  [[nodiscard]] Phrase finish() const;

  fmt::memory_buffer text;
  /// Each with its offset in the text.
  std::vector<std::pair<size_t, Phrase>> inserts;
};

}  // namespace detail

template <typename... Args>
using PhraseFormat = fmt::format_string<std::conditional_t<detail::HasPhrase<Args>, detail::Draft::Insert, Args>...>;

/// As fmt::format, but an argument may also be a Phrase, a Notice or an exception.
template <typename... Args>
Phrase phrase(PhraseFormat<Args...> format, Args&&... args) {
  detail::Draft draft;
  fmt::format_to(fmt::appender(draft.text), format, draft.argument(std::forward<Args>(args))...);
  return draft.finish();
}

}  // namespace whelp

template <>
struct fmt::formatter<whelp::detail::Draft::Insert> {
  static constexpr auto parse(format_parse_context& context) { return context.begin(); }
  static auto format(const whelp::detail::Draft::Insert& insert, format_context& context) {
    insert.draft->inserts.emplace_back(insert.draft->text.size(), insert.phrase);
    return context.out();
  }
};
