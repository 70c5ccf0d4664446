#include "progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "console.h"
#include "spelling.h"
#include "system.h"

namespace whelp::app {
namespace {

constexpr std::chrono::milliseconds kLivePause{100};
constexpr std::chrono::milliseconds kPlainPause{10'000};
constexpr int64_t kLossesInMean = 10;
constexpr size_t kMinCells = 8;
constexpr size_t kMaxCells = 40;
constexpr size_t kDownloadCells = 16;
/// A smaller file arrives at once.
constexpr int64_t kLeastShownBytes = 1 << 20;

bool locale_is_utf8() {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    if (const std::string_view locale = environment(name); !locale.empty()) {
      return locale.ends_with("-8") || locale.ends_with("utf8");
    }
  }
  return false;
}

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

ProgressDisplay::ProgressDisplay()
    : live_(is_terminal(stderr) && environment("TERM") != "dumb"),
      colour_(takes_colour(stderr)),
      unicode_(locale_is_utf8()) {}

TrainCallbacks ProgressDisplay::preparation_callbacks() {
  return {.on_notice = [this](const Notice& notice) { print("note: " + spelled(notice)); },
          .on_download = [this](std::string_view file, int64_t bytes, int64_t total) { download(file, bytes, total); }};
}

void ProgressDisplay::update(const TrainProgress& progress) {
  if (!std::isfinite(latest_.loss)) losses_seen_ = 0;
  losses_seen_ = std::min(losses_seen_ + 1, kLossesInMean);
  const double earlier = losses_seen_ > 1 ? latest_.loss : progress.loss;
  latest_ = progress;
  latest_.loss = earlier + (progress.loss - earlier) / static_cast<double>(losses_seen_);

  if (!is_due()) return;
  if (live_) {
    draw();
  } else {
    print_line(label(latest_.step) + figures(std::string::npos));
  }
}

void ProgressDisplay::download(std::string_view file, int64_t bytes, int64_t total_bytes) {
  if (std::max(bytes, total_bytes) < kLeastShownBytes) return;
  if (bytes == total_bytes) {
    print(fmt::format("downloaded {}, {}", file, memory_size(bytes)));
    next_update_ = {};
    return;
  }
  if (!is_due()) return;
  std::string line = fmt::format("downloading {}, {}", harmless(file), memory_size(bytes));
  if (total_bytes > 0) line += " of " + memory_size(total_bytes);
  if (!live_) {
    print_line(line);
    return;
  }
  const auto columns = static_cast<size_t>(terminal_columns(stderr) - 1);
  line = line.substr(0, columns);
  if (bytes < total_bytes && line.size() + 2 + kDownloadCells <= columns)
    line = bar(kDownloadCells, bytes, total_bytes) + "  " + line;
  std::fputs(fmt::format("\r{}\x1b[K", line).c_str(), stderr);
  shown_ = true;
}

bool ProgressDisplay::is_due() {
  const Clock::time_point now = Clock::now();
  if (now < next_update_) return false;
  next_update_ = now + (live_ ? kLivePause : kPlainPause);
  return true;
}

void ProgressDisplay::print(std::string_view line) {
  const bool was_shown = shown_ && latest_.step > 0;
  hide();
  print_line(line);
  if (was_shown) draw();
}

void ProgressDisplay::hide() {
  if (std::exchange(shown_, false)) std::fputs("\r\x1b[K", stderr);
}

std::string ProgressDisplay::label(int64_t step) const {
  return fmt::format("step {:>{}}/{}", step, fmt::formatted_size("{}", steps_), steps_);
}

void ProgressDisplay::draw() {
  // The last column stays free: writing to it wraps the line on some terminals.
  const auto columns = static_cast<size_t>(terminal_columns(stderr) - 1);
  std::string line = label(latest_.step).substr(0, columns);
  const std::string tail = figures(columns - line.size());
  // The bar's width comes from the terminal alone, so that it does not jump as the figures change.
  constexpr size_t kFiguresColumns = 46;
  const size_t taken = line.size() + 2 + std::max(tail.size(), kFiguresColumns);
  if (taken + kMinCells <= columns) line += "  " + bar(std::min(columns - taken, kMaxCells), latest_.step, steps_);
  std::fputs(fmt::format("\r{}{}\x1b[K", line, tail).c_str(), stderr);
  shown_ = true;
}

std::string ProgressDisplay::figures(size_t room) const {
  const std::string loss = fmt::format("  loss {:#.5g}", latest_.loss);
  const std::string speed = fmt::format("  {} tokens/s", abbreviated(latest_.tokens_per_s));
  const std::string left = fmt::format("  {} left", clock_time(latest_.seconds_left));
  for (const std::string& text : {loss + speed + left, loss + left, loss}) {
    if (text.size() <= room) return text;
  }
  return "";
}

std::string ProgressDisplay::bar(size_t cells, int64_t done_so_far, int64_t total) const {
  const size_t filled = cells * done_so_far / total;
  std::string done;
  std::string rest;
  for (size_t i = 0; i < filled; ++i) done += unicode_ ? "━" : "=";
  for (size_t i = filled; i < cells; ++i) rest += unicode_ ? "─" : "-";
  return colour_ ? fmt::format("\x1b[36m{}\x1b[0;2m{}\x1b[0m", done, rest) : done + rest;
}

}  // namespace whelp::app
