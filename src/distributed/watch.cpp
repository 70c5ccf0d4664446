#include "distributed/watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <utility>

namespace whelp {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = Note::Kind;

constexpr Seconds kTick{0.02};
/// A longer one means that this process stood still, as when a whole job is suspended, and says nothing of the others.
constexpr Seconds kLongestTick{0.5};
constexpr int kBeatsPerTimeout = 30;
/// A silence that does not grow until the first note. A child may need any time to reach its run, and its wire tells if
/// it dies before.
constexpr Seconds kNotYetHeard{-std::numeric_limits<double>::infinity()};

}  // namespace

Watch::Watch(Wire& wire, Seconds timeout) : wire_(wire), timeout_(timeout) {
  if (!leads()) silences_[0] = {};
  for (int other = 1; leads() && other < wire.size; ++other) silences_[other] = kNotYetHeard;
  thread_ = std::thread(&Watch::run, this);
}

Watch::~Watch() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
  if (trouble_) wire_.sever();
}

std::optional<Trouble> Watch::trouble() const {
  const std::scoped_lock lock(mutex_);
  return trouble_;
}

Trouble Watch::report(Kind kind, std::string message) {
  std::unique_lock lock(mutex_);
  if (!trouble_) trouble_ = {kind, std::move(message), true};
  changed_.wait_for(lock, timeout_ / 6, [&] { return leads() || !trouble_->is_own || silences_.empty(); });
  return *trouble_;
}

void Watch::run() {
  std::unique_lock lock(mutex_);
  Seconds since_beat = timeout_;  // the first goes out at once
  Seconds since_trouble{};
  bool has_told = false;
  bool is_done = false;
  for (Clock::time_point last = Clock::now();; changed_.wait_for(lock, kTick)) {
    const Clock::time_point now = Clock::now();
    const Seconds elapsed = std::min<Seconds>(now - std::exchange(last, now), kLongestTick);
    listen(elapsed);
    if (trouble_) {
      if (!std::exchange(has_told, true) && !trouble_->is_relayed) tell(trouble_->kind, trouble_->message);
      since_trouble += elapsed;
      changed_.notify_all();
    }

    // `done` is the last note each way. Rank 0 says it last, as a launcher may kill all ranks once one has exited.
    const bool is_overdue = since_trouble > timeout_ / 3;
    const bool is_over = closing_ && (silences_.empty() || is_overdue);
    if (closing_ && (is_over || !leads()) && !std::exchange(is_done, true)) tell(Kind::done);
    if (is_over) return;
    if (is_overdue) end_process();
    if (since_beat += elapsed; !is_done && since_beat > timeout_ / kBeatsPerTimeout) {
      tell(Kind::alive);
      since_beat = {};
    }
  }
}

void Watch::listen(Seconds elapsed) {
  for (auto& [rank, silence] : silences_) silence += elapsed;
  while (const std::optional<Note> note = wire_.receive()) hear(*note);
  const auto lost = std::ranges::find_if(silences_, [&](const auto& other) { return other.second > timeout_; });
  if (lost == silences_.end()) return;
  if (!trouble_) {
    trouble_ = {Kind::failure, fmt::format("rank {} has shown no sign of life for {:g} s (WHELP_RANK_TIMEOUT)",
                                           lost->first, timeout_.count())};
  }
  silences_.erase(lost);
}

void Watch::hear(const Note& note) {
  if (!silences_.contains(note.from)) return;
  silences_[note.from] = {};
  if (note.kind == Kind::alive) return;
  if (note.kind == Kind::done || note.kind == Kind::gone) {
    silences_.erase(note.from);
    if (note.kind == Kind::gone && !trouble_) trouble_ = {Kind::failure, fmt::format("rank {} has died", note.from)};
  } else if (!leads()) {
    trouble_ = {.kind = note.kind, .message = note.text.data(), .is_relayed = true};
  } else if (!trouble_) {
    trouble_ = {note.kind, fmt::format("rank {}: {}", note.from, note.text.data())};
  }
}

void Watch::tell(Kind kind, const std::string& text) {
  Note note{kind, wire_.rank};
  text.copy(note.text.data(), note.text.size() - 1);
  for (int other = leads() ? 1 : 0; other < (leads() ? wire_.size : 1); ++other) wire_.send(other, note);
}

void Watch::end_process() {
  if (!trouble_->is_relayed) {
    const std::string line = fmt::format("error: {}. Rank {} is busy or waits for its device, so it ends at once\n",
                                         trouble_->message, wire_.rank);
    static_cast<void>(std::fputs(line.c_str(), stderr));
  }
  wire_.sever();
  std::_Exit(trouble_->kind == Kind::refusal ? 2 : 1);
}

}  // namespace whelp
