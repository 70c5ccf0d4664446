#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace whelp {

/// Passes a stream of text on, up to its first stop string. What may yet become one is held back.
class StopFilter {
 public:
  /// The strings are not empty, and outlive this.
  explicit StopFilter(std::span<const std::string> stops) : stops_(stops) {}

  std::string push(std::string_view text);
  /// What was held back, now that nothing more will come.
  std::string finish() { return std::exchange(held_, {}); }

  [[nodiscard]] bool stopped() const { return stopped_; }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace whelp
