#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "distributed/transport.h"
#include "whelp/phrase.h"

namespace whelp {

using Seconds = std::chrono::duration<double>;

/// Why a group cannot go on.
struct Fault {
  ControlMessage::Kind kind = ControlMessage::Kind::failure;
  Phrase message;
  /// It was raised by this rank's own work.
  bool is_own = false;
  /// Rank 0 told this rank of it, and so is going to report it.
  bool is_relayed = false;
};

/// A thread that trades heartbeats between rank 0 and each of the others, so that a rank that is slow can be told from
/// one that is dead. Rank 0 passes on the first fault that it hears of.
///
/// Nothing can interrupt a wait for a GPU whose peer has gone. So if this object still exists a third of the timeout
/// after the fault, the thread prints the message and ends the process.
class Watchdog {
 public:
  /// A rank is lost once it has been silent for `timeout`.
  Watchdog(Transport& transport, Seconds timeout);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  /// Waits for the other ranks to get here too, unless they are lost.
  ~Watchdog();

  [[nodiscard]] std::optional<Fault> fault() const;
  /// Tells the others, unless there is a fault already. Waits a little for rank 0, and returns what ends the run.
  Fault report(ControlMessage::Kind kind, Phrase message);

 private:
  void run();
  void listen(Seconds elapsed);
  void hear(const ControlMessage& message);
  void tell(ControlMessage::Kind kind, const Phrase& text = {});
  [[noreturn]] void end_process();
  [[nodiscard]] bool is_main() const { return transport_.rank == 0; }

  Transport& transport_;
  Seconds timeout_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  /// How long each rank that this one still listens to has been silent.
  std::map<int, Seconds> silences_;
  std::optional<Fault> fault_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace whelp
