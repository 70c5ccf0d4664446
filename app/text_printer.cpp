#include "text_printer.h"

#include <algorithm>

#include "console.h"

namespace whelp::app {

NoticeCallback TextPrinter::on_notice() {
  return [this](const Phrase& notice) {
    if (std::ranges::find(notices_, notice) == notices_.end()) notices_.push_back(notice);
    if (!within_text_) give_notices();
  };
}

bool TextPrinter::print(std::string_view piece) {
  within_text_ |= !piece.empty();
  return print_result(piece);
}

bool TextPrinter::end_text() {
  const bool was_read = print_result("\n");
  within_text_ = false;
  give_notices();
  return was_read;
}

void TextPrinter::give_notices() {
  while (given_ < notices_.size()) print_notice(notices_[given_++]);
}

}  // namespace whelp::app
