#pragma once

#include <string_view>
#include <vector>

#include "whelp/options.h"

namespace whelp::app {

/// Prints texts as they are generated, and keeps a model's notices from landing in the middle of one.
class TextPrinter {
 public:
  TextPrinter() = default;
  TextPrinter(const TextPrinter&) = delete;
  TextPrinter& operator=(const TextPrinter&) = delete;

  /// For a Model that does not outlive this. Each notice is given once.
  NoticeCallback on_notice();

  // These return false if the reader has gone.
  bool print(std::string_view piece);
  /// Ends the line, and gives the notices that waited.
  bool end_text();

 private:
  void give_notices();

  bool within_text_ = false;
  std::vector<Phrase> notices_;
  size_t given_ = 0;
};

}  // namespace whelp::app
