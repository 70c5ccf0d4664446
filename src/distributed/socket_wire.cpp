#include "distributed/socket_wire.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <sstream>
#include <thread>

#include "core/system.h"
#include "distributed/system.h"

namespace whelp {
namespace {

constexpr const char* kParentage = "WHELP_PARENTAGE";

/// The two streams to one other rank.
class Line {
 public:
  Line(int other, Socket sums, Socket notes) : other_(other), sums_(std::move(sums)), notes_(std::move(notes)) {}

  void write(std::span<const std::byte> bytes, const std::function<void()>& check) {
    while (!bytes.empty()) bytes = bytes.subspan(progress(sums_.write(bytes), true, check));
  }
  void read(std::span<std::byte> bytes, const std::function<void()>& check) {
    while (!bytes.empty()) bytes = bytes.subspan(progress(sums_.read(bytes), false, check));
  }

  void send(const Note& note) {
    std::ranges::copy(std::as_bytes(std::span(&note, 1)), std::back_inserter(unsent_));
    flush();
  }

  std::optional<Note> receive() {
    if (is_closed_) return std::nullopt;
    flush();
    const auto count = notes_.read(std::as_writable_bytes(std::span(&arriving_, 1)).subspan(arrived_));
    is_closed_ = !count;
    if (is_closed_) return Note{Note::Kind::gone, other_};
    if (arrived_ += * count; arrived_ < sizeof(Note)) return std::nullopt;
    arrived_ = 0;
    return arriving_;
  }

 private:
  /// A closed socket is only waited out: `check` soon throws, and knows the cause.
  size_t progress(std::optional<size_t> count, bool writing, const std::function<void()>& check) {
    if (count.value_or(0) > 0) return *count;
    check();
    count ? sums_.wait(writing) : std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return 0;
  }

  void flush() {
    if (unsent_.empty()) return;
    const size_t count = notes_.write(unsent_).value_or(unsent_.size());
    unsent_.erase(unsent_.begin(), unsent_.begin() + static_cast<int64_t>(count));
  }

  int other_;
  Socket sums_;
  Socket notes_;
  std::vector<std::byte> unsent_;
  Note arriving_;
  size_t arrived_ = 0;
  bool is_closed_ = false;
};

class ParentWire final : public Wire {
 public:
  ParentWire(int ranks, const std::vector<std::string>& arguments) : Wire(0, ranks) {
    for (int child = 1; child < ranks; ++child) {
      auto [sums, its_sums] = Socket::make_pair();
      auto [notes, its_notes] = Socket::make_pair();
      children_.emplace_back(
          arguments, fmt::format("{}={} {} {} {}", kParentage, child, ranks, its_sums.number(), its_notes.number()));
      lines_.emplace_back(child, std::move(sums), std::move(notes));
    }
  }

  void sum(Numbers numbers, const std::function<void()>& check) override {
    std::visit(
        [&]<typename Number>(std::span<Number> total) {
          std::vector<Number> part(total.size());
          for (Line& line : lines_) {
            line.read(std::as_writable_bytes(std::span(part)), check);
            std::ranges::transform(total, part, total.begin(), std::plus{});
          }
          for (Line& line : lines_) line.write(std::as_bytes(total), check);
        },
        numbers);
  }

  void send(int to, const Note& note) override { lines_[to - 1].send(note); }

  std::optional<Note> receive() override {
    for (Line& line : lines_) {
      if (std::optional<Note> note = line.receive()) return note;
    }
    return std::nullopt;
  }

  void sever() override {
    for (const Child& child : children_) child.kill();
  }

 private:
  std::deque<Child> children_;
  std::vector<Line> lines_;
};

class ChildWire final : public Wire {
 public:
  explicit ChildWire(const Parentage& parent)
      : Wire(parent.rank, parent.ranks),
        line_(0, Socket::inherited(parent.sums_socket), Socket::inherited(parent.notes_socket)) {}

  void sum(Numbers numbers, const std::function<void()>& check) override {
    const auto bytes = std::visit([](auto own) { return std::as_writable_bytes(own); }, numbers);
    line_.write(bytes, check);
    line_.read(bytes, check);
  }
  void send(int /*to*/, const Note& note) override { line_.send(note); }
  std::optional<Note> receive() override { return line_.receive(); }
  void sever() override {}

 private:
  Line line_;
};

}  // namespace

std::optional<Parentage> parentage() {
  Parentage parent;
  std::istringstream words(environment_value(kParentage));
  words >> parent.rank >> parent.ranks >> parent.sums_socket >> parent.notes_socket;
  return words && parent.rank > 0 && parent.rank < parent.ranks ? std::optional(parent) : std::nullopt;
}

std::unique_ptr<Wire> start_children(int ranks, const std::vector<std::string>& arguments) {
  return std::make_unique<ParentWire>(ranks, arguments);
}

std::unique_ptr<Wire> join_parent(const Parentage& parent) { return std::make_unique<ChildWire>(parent); }

}  // namespace whelp
