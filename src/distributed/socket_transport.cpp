#include "distributed/socket_transport.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <sstream>
#include <thread>

#include "core/system.h"
#include "distributed/system.h"

namespace whelp {
namespace {

constexpr const char* kParentVariable = "WHELP_PARENTAGE";

/// The two streams to one other rank.
class Connection {
 public:
  Connection(int other, Socket data, Socket control)
      : other_(other), data_(std::move(data)), control_(std::move(control)) {}

  void write(std::span<const std::byte> bytes, const std::function<void()>& check) {
    while (!bytes.empty()) bytes = bytes.subspan(progress(data_.write(bytes), true, check));
  }
  void read(std::span<std::byte> bytes, const std::function<void()>& check) {
    while (!bytes.empty()) bytes = bytes.subspan(progress(data_.read(bytes), false, check));
  }

  void send(const ControlMessage& message) {
    std::ranges::copy(std::as_bytes(std::span(&message, 1)), std::back_inserter(unsent_));
    flush();
  }

  std::optional<ControlMessage> receive() {
    if (is_closed_) return std::nullopt;
    flush();
    const auto count = control_.read(std::as_writable_bytes(std::span(&arriving_, 1)).subspan(arrived_));
    is_closed_ = !count;
    if (is_closed_) return ControlMessage{ControlMessage::Kind::gone, other_};
    if (arrived_ += * count; arrived_ < sizeof(ControlMessage)) return std::nullopt;
    arrived_ = 0;
    return arriving_;
  }

 private:
  /// A closed socket is only waited out: `check` soon throws, and knows the cause.
  size_t progress(std::optional<size_t> count, bool writing, const std::function<void()>& check) {
    if (count.value_or(0) > 0) return *count;
    check();
    count ? data_.wait(writing) : std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return 0;
  }

  void flush() {
    if (unsent_.empty()) return;
    const size_t count = control_.write(unsent_).value_or(unsent_.size());
    unsent_.erase(unsent_.begin(), unsent_.begin() + static_cast<int64_t>(count));
  }

  int other_;
  Socket data_;
  Socket control_;
  std::vector<std::byte> unsent_;
  ControlMessage arriving_;
  size_t arrived_ = 0;
  bool is_closed_ = false;
};

class ParentTransport final : public Transport {
 public:
  ParentTransport(int ranks, const std::vector<std::string>& arguments) : Transport(0, ranks) {
    for (int child = 1; child < ranks; ++child) {
      auto [data, its_data] = Socket::make_pair();
      auto [control, its_control] = Socket::make_pair();
      children_.emplace_back(arguments, fmt::format("{}={} {} {} {}", kParentVariable, child, ranks, its_data.number(),
                                                    its_control.number()));
      connections_.emplace_back(child, std::move(data), std::move(control));
    }
  }

  void all_reduce(Numbers numbers, const std::function<void()>& check) override {
    std::visit(
        [&]<typename Number>(std::span<Number> total) {
          std::vector<Number> part(total.size());
          for (Connection& connection : connections_) {
            connection.read(std::as_writable_bytes(std::span(part)), check);
            std::ranges::transform(total, part, total.begin(), std::plus{});
          }
          for (Connection& connection : connections_) connection.write(std::as_bytes(total), check);
        },
        numbers);
  }

  void send(int to, const ControlMessage& message) override { connections_[to - 1].send(message); }

  std::optional<ControlMessage> receive() override {
    for (Connection& connection : connections_) {
      if (std::optional<ControlMessage> message = connection.receive()) return message;
    }
    return std::nullopt;
  }

  void sever() override {
    for (const Child& child : children_) child.kill();
  }

 private:
  std::deque<Child> children_;
  std::vector<Connection> connections_;
};

class ChildTransport final : public Transport {
 public:
  explicit ChildTransport(const ParentLink& parent)
      : Transport(parent.rank, parent.ranks),
        connection_(0, Socket::inherited(parent.data_socket), Socket::inherited(parent.control_socket)) {}

  void all_reduce(Numbers numbers, const std::function<void()>& check) override {
    const auto bytes = std::visit([](auto own) { return std::as_writable_bytes(own); }, numbers);
    connection_.write(bytes, check);
    connection_.read(bytes, check);
  }
  void send(int /*to*/, const ControlMessage& message) override { connection_.send(message); }
  std::optional<ControlMessage> receive() override { return connection_.receive(); }
  void sever() override {}

 private:
  Connection connection_;
};

}  // namespace

std::optional<ParentLink> link_to_parent() {
  ParentLink parent;
  std::istringstream words(environment_value(kParentVariable));
  words >> parent.rank >> parent.ranks >> parent.data_socket >> parent.control_socket;
  return words && parent.rank > 0 && parent.rank < parent.ranks ? std::optional(parent) : std::nullopt;
}

std::unique_ptr<Transport> start_children(int ranks, const std::vector<std::string>& arguments) {
  return std::make_unique<ParentTransport>(ranks, arguments);
}

std::unique_ptr<Transport> join_parent(const ParentLink& parent) { return std::make_unique<ChildTransport>(parent); }

}  // namespace whelp
