#include "infer/stop_filter.h"

#include <algorithm>

namespace whelp {

std::string StopFilter::push(std::string_view text) {
  if (stopped_) return {};
  held_ += text;

  size_t match = std::string::npos;
  for (const std::string& stop : stops_) match = std::min(match, held_.find(stop));
  if (match != std::string::npos) {
    stopped_ = true;
    return finish().substr(0, match);
  }

  const auto may_match_from = [&](size_t offset) {
    const std::string_view rest = std::string_view(held_).substr(offset);
    return std::ranges::any_of(stops_, [&](const std::string& stop) { return stop.starts_with(rest); });
  };
  size_t certain = 0;
  while (certain < held_.size() && !may_match_from(certain)) ++certain;
  std::string passed = held_.substr(0, certain);
  held_.erase(0, certain);
  return passed;
}

}  // namespace whelp
