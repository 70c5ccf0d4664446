#include "distributed/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <utility>

#include "core/mentions.h"

namespace whelp {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = ControlMessage::Kind;

constexpr Seconds kTick{0.02};
/// A longer one means that this process stood still, as when a whole job is suspended, and says nothing of the others.
constexpr Seconds kLongestTick{0.5};
constexpr int kBeatsPerTimeout = 30;
/// A silence that does not grow until the first message. A child may need any time to reach its run, and its transport
/// tells if it dies before.
constexpr Seconds kNotYetHeard{-std::numeric_limits<double>::infinity()};

}  // namespace

Watchdog::Watchdog(Transport& transport, Seconds timeout) : transport_(transport), timeout_(timeout) {
  if (!is_main()) silences_[0] = {};
  for (int other = 1; is_main() && other < transport.size; ++other) silences_[other] = kNotYetHeard;
  thread_ = std::thread(&Watchdog::run, this);
}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
  if (fault_) transport_.sever();
}

std::optional<Fault> Watchdog::fault() const {
  const std::scoped_lock lock(mutex_);
  return fault_;
}

Fault Watchdog::report(Kind kind, Phrase message) {
  std::unique_lock lock(mutex_);
  if (!fault_) fault_ = {kind, std::move(message), true};
  changed_.wait_for(lock, timeout_ / 6, [&] { return is_main() || !fault_->is_own || silences_.empty(); });
  return *fault_;
}

void Watchdog::run() {
  std::unique_lock lock(mutex_);
  Seconds since_beat = timeout_;  // the first goes out at once
  Seconds since_fault{};
  bool has_told = false;
  bool is_done = false;
  for (Clock::time_point last = Clock::now();; changed_.wait_for(lock, kTick)) {
    const Clock::time_point now = Clock::now();
    const Seconds elapsed = std::min<Seconds>(now - std::exchange(last, now), kLongestTick);
    listen(elapsed);
    if (fault_) {
      if (!std::exchange(has_told, true) && !fault_->is_relayed) tell(fault_->kind, fault_->message);
      since_fault += elapsed;
      changed_.notify_all();
    }

    // `done` is the last message each way. Rank 0 says it last, as a launcher may kill all ranks once one has exited.
    const bool is_overdue = since_fault > timeout_ / 3;
    const bool is_over = closing_ && (silences_.empty() || is_overdue);
    if (closing_ && (is_over || !is_main()) && !std::exchange(is_done, true)) tell(Kind::done);
    if (is_over) return;
    if (is_overdue) end_process();
    if (since_beat += elapsed; !is_done && since_beat > timeout_ / kBeatsPerTimeout) {
      tell(Kind::alive);
      since_beat = {};
    }
  }
}

void Watchdog::listen(Seconds elapsed) {
  for (auto& [rank, silence] : silences_) silence += elapsed;
  while (const std::optional<ControlMessage> message = transport_.receive()) hear(*message);
  const auto lost = std::ranges::find_if(silences_, [&](const auto& other) { return other.second > timeout_; });
  if (lost == silences_.end()) return;
  if (!fault_) {
    fault_ = {Kind::failure, fmt::format("rank {} has shown no sign of life for {:g} s (WHELP_RANK_TIMEOUT)",
                                         lost->first, timeout_.count())};
  }
  silences_.erase(lost);
}

void Watchdog::hear(const ControlMessage& message) {
  if (!silences_.contains(message.from)) return;
  silences_[message.from] = {};
  if (message.kind == Kind::alive) return;
  if (message.kind == Kind::done || message.kind == Kind::gone) {
    silences_.erase(message.from);
    if (message.kind == Kind::gone && !fault_) fault_ = {Kind::failure, fmt::format("rank {} has died", message.from)};
  } else if (!is_main()) {
    fault_ = {.kind = message.kind, .message = deserialize_phrase(message.text.data()), .is_relayed = true};
  } else if (!fault_) {
    fault_ = {message.kind, phrase("rank {}: {}", message.from, deserialize_phrase(message.text.data()))};
  }
}

void Watchdog::tell(Kind kind, const Phrase& text) {
  ControlMessage message{kind, transport_.rank};
  // Mentions would not survive being cut short.
  const std::string bytes = serialize(text);
  (bytes.size() < message.text.size() ? bytes : text.text()).copy(message.text.data(), message.text.size() - 1);
  for (int other = is_main() ? 1 : 0; other < (is_main() ? transport_.size : 1); ++other)
    transport_.send(other, message);
}

void Watchdog::end_process() {
  if (!fault_->is_relayed) {
    const std::string line = fmt::format("error: {}. Rank {} is busy or waits for its device, so it ends at once\n",
                                         fault_->message.text(), transport_.rank);
    static_cast<void>(std::fputs(line.c_str(), stderr));
  }
  transport_.sever();
  std::_Exit(fault_->kind == Kind::refusal ? 2 : 1);
}

}  // namespace whelp
