#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <variant>

namespace whelp {

/// What rank 0 and each of the others tell one another, apart from their collectives.
struct ControlMessage {
  /// `gone` is never sent: a transport makes it up if it sees that the other process has ended.
  enum class Kind : int32_t { alive, done, gone, failure, refusal, stop };  // NOLINT(performance-enum-size)

  Kind kind = Kind::alive;
  int32_t from = 0;
  /// Ends with a 0.
  std::array<char, 2040> text{};
};

using Numbers = std::variant<std::span<float>, std::span<double>>;

/// What carries bytes between the ranks. One thread all-reduces, while another sends and receives control messages.
class Transport {
 public:
  /// Of one all-reduce.
  static constexpr size_t kMaxBytes = size_t{8} << 20;

  Transport(int own_rank, int ranks) : rank(own_rank), size(ranks) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Leaves the same sum, to the bit, on every rank. It has no time limit, but calls `check`, which may throw, while it
  /// waits.
  virtual void all_reduce(Numbers numbers, const std::function<void()>& check) = 0;

  // These neither wait nor throw.

  virtual void send(int to, const ControlMessage& message) = 0;
  virtual std::optional<ControlMessage> receive() = 0;
  /// The run has failed, so the other ranks cannot be counted on to end in good order.
  virtual void sever() = 0;

  const int rank;
  const int size;
};

}  // namespace whelp
