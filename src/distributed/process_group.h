#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "distributed/watchdog.h"
#include "whelp/error.h"

namespace whelp {

/// Some rank was asked to stop before there was anything to save.
class GroupStopped : public Error {
 public:
  using Error::Error;
};

/// The processes that share a run. Every rank makes the same calls in the same order, but for those that are marked.
/// A call waits for as long as the others live, and throws once one of them has failed or is lost.
class ProcessGroup {
 public:
  /// One process, which nothing has launched as a rank.
  ProcessGroup() = default;
  ProcessGroup(std::unique_ptr<Transport> transport, std::string transport_name, Seconds timeout);

  /// Even a group of one may be launched.
  [[nodiscard]] bool is_launched() const { return transport_ != nullptr; }
  /// As in "MPI".
  [[nodiscard]] const std::string& transport_name() const { return transport_name_; }
  [[nodiscard]] int rank() const { return transport_ ? transport_->rank : 0; }
  [[nodiscard]] int size() const { return transport_ ? transport_->size : 1; }
  [[nodiscard]] bool is_main() const { return rank() == 0; }

  /// A sum, of which every rank gets the same bits.
  void all_reduce(std::span<float> numbers) { all_reduce_in_parts(numbers); }
  void all_reduce(std::span<double> numbers) { all_reduce_in_parts(numbers); }
  bool any(bool own);
  /// Each rank's text, which should be short.
  std::vector<std::string> all_gather(const std::string& own);
  /// Rank 0's text.
  std::string broadcast(const std::string& text) { return all_gather(is_main() ? text : "").front(); }

  /// The ranks on this machine that give the same text.
  struct Peers {
    /// This one's place among them.
    int index = 0;
    int count = 1;
  };
  Peers local_peers(const std::string& text = "");

  /// For work that fills a cache, or may refuse: rank 0 goes first, then one rank of each other machine, then the rest.
  void main_first(const std::function<void()>& work);

  // Any one rank may call these.

  [[nodiscard]] bool has_fault() const { return watchdog_ && watchdog_->fault(); }
  /// Ends the run on every rank, for an exception that is being handled. It throws if that is not the one to report,
  /// and else the caller rethrows.
  void abort(ControlMessage::Kind kind, const Phrase& message);

 private:
  template <typename Number>
  void all_reduce_in_parts(std::span<Number> numbers) {
    constexpr size_t kMost = Transport::kMaxBytes / sizeof(Number);
    for (size_t first = 0; size() > 1 && first < numbers.size(); first += kMost) {
      transport_->all_reduce(numbers.subspan(first, std::min(kMost, numbers.size() - first)), [this] { check(); });
    }
  }
  void check() const;

  std::unique_ptr<Transport> transport_;
  std::string transport_name_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace whelp
