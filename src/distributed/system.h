#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "io/files.h"

// What ranks ask of the operating system.

namespace whelp {

std::string host_name();
/// The cores that this process may run on, which a launcher may have narrowed.
std::vector<int> allowed_cores();
/// Whether a process of this id exists, and is in the same group as this one.
bool shares_process_group(int process);

/// One end of a stream between two processes of this machine. No call but wait() waits.
class Socket {
 public:
  /// A child inherits the second end, and not the first.
  static std::pair<Socket, Socket> make_pair();
  /// An end that this process has inherited.
  static Socket inherited(int number);

  [[nodiscard]] int number() const { return end_.number(); }
  /// These two give the bytes that they moved, or nothing once the other end is closed.
  std::optional<size_t> write(std::span<const std::byte> bytes);
  std::optional<size_t> read(std::span<std::byte> bytes);
  /// Until it can be written or read, but not for long.
  void wait(bool to_write);

 private:
  explicit Socket(int number) : end_(number) {}

  Descriptor end_;
};

/// Another process of this program, which does not outlive this object.
class Child {
 public:
  /// `setting` is a NAME=value to add to the environment.
  Child(std::vector<std::string> arguments, std::string setting);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  /// Gives it a few seconds to end by itself.
  ~Child();

  void kill() const;

 private:
  int id_ = 0;
};

}  // namespace whelp
