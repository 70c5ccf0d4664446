#pragma once

#include <set>
#include <string>
#include <string_view>

namespace whelp {

/// What the source of a chat template spells.
class TemplateWords {
 public:
  explicit TemplateWords(std::string_view jinja);

  [[nodiscard]] bool has_name(std::string_view name) const { return names_.contains(name); }
  /// In quotes, as a role that the template knows is.
  [[nodiscard]] bool has_string(std::string_view text) const { return strings_.contains(text); }
  [[nodiscard]] bool has_key(std::string_view key) const { return attributes_.contains(key) || has_string(key); }

  /// The bytes of a text that a template must pass on: all but white space, and the markers that it spells and so may
  /// take out, such as "</think>" or "/no_think".
  [[nodiscard]] size_t substance(std::string_view text) const;

 private:
  using Set = std::set<std::string, std::less<>>;

  Set names_;
  Set strings_;
  Set attributes_;
  Set markers_;
};

}  // namespace whelp
