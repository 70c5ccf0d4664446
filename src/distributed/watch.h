#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "distributed/wire.h"

namespace whelp {

using Seconds = std::chrono::duration<double>;

/// Why a team cannot go on.
struct Trouble {
  Note::Kind kind = Note::Kind::failure;
  std::string message;
  /// It was raised by this rank's own work.
  bool is_own = false;
  /// Rank 0 told this rank of it, and so is going to report it.
  bool is_relayed = false;
};

/// A thread that trades heartbeats between rank 0 and each of the others, so that a rank that is slow can be told from
/// one that is dead. Rank 0 passes on the first trouble that it hears of.
///
/// Nothing can interrupt a wait for a GPU whose peer has gone. So if this object still exists a third of the timeout
/// after the trouble, the thread prints the message and ends the process.
class Watch {
 public:
  /// A rank is lost once it has been silent for `timeout`.
  Watch(Wire& wire, Seconds timeout);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  /// Waits for the other ranks to get here too, unless they are lost.
  ~Watch();

  [[nodiscard]] std::optional<Trouble> trouble() const;
  /// Tells the others, unless there is trouble already. Waits a little for rank 0, and returns what ends the run.
  Trouble report(Note::Kind kind, std::string message);

 private:
  void run();
  void listen(Seconds elapsed);
  void hear(const Note& note);
  void tell(Note::Kind kind, const std::string& text = "");
  [[noreturn]] void end_process();
  [[nodiscard]] bool leads() const { return wire_.rank == 0; }

  Wire& wire_;
  Seconds timeout_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  /// How long each rank that this one still listens to has been silent.
  std::map<int, Seconds> silences_;
  std::optional<Trouble> trouble_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace whelp
