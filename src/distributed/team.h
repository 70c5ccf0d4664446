#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "distributed/watch.h"
#include "whelp/error.h"

namespace whelp {

/// Some rank was asked to stop before there was anything to save.
class TeamStopped : public Error {
 public:
  using Error::Error;
};

/// The processes that share a run. Every rank makes the same calls in the same order, but for those that are marked.
/// A call waits for as long as the others live, and throws once one of them has failed or is lost.
class Team {
 public:
  /// One process, which nothing has launched as a rank.
  Team() = default;
  Team(std::unique_ptr<Wire> wire, std::string medium, Seconds timeout);

  /// Even a team of one may be launched.
  [[nodiscard]] bool is_launched() const { return wire_ != nullptr; }
  /// What the sums go through, in words.
  [[nodiscard]] const std::string& medium() const { return medium_; }
  [[nodiscard]] int rank() const { return wire_ ? wire_->rank : 0; }
  [[nodiscard]] int size() const { return wire_ ? wire_->size : 1; }
  [[nodiscard]] bool leads() const { return rank() == 0; }

  /// Every rank gets the same bits.
  void sum(std::span<float> numbers) { sum_in_parts(numbers); }
  void sum(std::span<double> numbers) { sum_in_parts(numbers); }
  bool any(bool own);
  /// Each rank's text, which should be short.
  std::vector<std::string> gather(const std::string& own);
  /// Rank 0's text.
  std::string broadcast(const std::string& text) { return gather(leads() ? text : "").front(); }

  /// The ranks on this machine that give the same text.
  struct Peers {
    /// This one's place among them.
    int index = 0;
    int count = 1;
  };
  Peers local_peers(const std::string& text = "");

  /// For work that fills a cache, or may refuse: rank 0 goes first, then one rank of each other machine, then the rest.
  void in_turns(const std::function<void()>& work);

  // Any one rank may call these.

  [[nodiscard]] bool is_troubled() const { return watch_ && watch_->trouble(); }
  /// Ends the run on every rank, for an exception that is being handled. It throws if that is not the one to report,
  /// and else the caller rethrows.
  void abandon(Note::Kind kind, const std::string& message);

 private:
  template <typename Number>
  void sum_in_parts(std::span<Number> numbers) {
    constexpr size_t kMost = Wire::kMaxBytes / sizeof(Number);
    for (size_t first = 0; size() > 1 && first < numbers.size(); first += kMost) {
      wire_->sum(numbers.subspan(first, std::min(kMost, numbers.size() - first)), [this] { check(); });
    }
  }
  void check() const;

  std::unique_ptr<Wire> wire_;
  std::string medium_;
  std::unique_ptr<Watch> watch_;
};

}  // namespace whelp
