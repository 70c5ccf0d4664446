#include "server/http.h"

// The library's own 5 would make a burst of clients wait a second for TCP to try again.
#define CPPHTTPLIB_LISTEN_BACKLOG 1024  // NOLINT(cppcoreguidelines-macro-usage)

#include <fmt/format.h>
#include <httplib.h>

#include <array>
#include <chrono>
#include <future>
#include <list>
#include <system_error>
#include <thread>

#include "system.h"
#include "whelp/error.h"

namespace whelp::app {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// A request must arrive within this time, and a little more for each of its bytes: a second for 62,500.
constexpr auto kTimeToArrive = 5s;
constexpr auto kTimeForByte = 16us;
constexpr std::chrono::seconds kTimeToWrite = 10s;
constexpr auto kTimeToHangUp = 2s;
/// Of a whole request. Headers and the framing of chunks earn time, and are not part of the body.
constexpr size_t kMostRawBytes = 2 * kMostBodyBytes;
/// The library matches a POST's path with a regular expression, which recurses for each character.
constexpr size_t kLongestRoute = 256;
/// How often a wait looks for an interrupt.
constexpr std::chrono::microseconds kGlance = 50ms;

/// A client's socket. The library times each read alone, which would let a client that drips bytes stay for ever.
class Connection final : public httplib::Stream {
 public:
  explicit Connection(socket_t socket) : stream_(socket, 0, kGlance.count(), kTimeToWrite.count(), 0) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  /// To close a socket with unread bytes resets it, and a client that is still sending would never see its refusal.
  ~Connection() override {
    shutdown(stream_.socket(), SHUT_WR);
    deadline_ = Clock::now() + kTimeToHangUp;
    std::array<char, 1 << 14> unwanted{};
    while (wait_readable() && stream_.read(unwanted.data(), unwanted.size()) > 0) {
    }
    httplib::detail::close_socket(stream_.socket());
  }

  [[nodiscard]] bool wait_readable() const override {
    while (Clock::now() < deadline_ && !interrupted()) {
      if (stream_.is_readable() || stream_.wait_readable()) return true;
    }
    return false;
  }

  ssize_t read(char* bytes, size_t size) override {
    const ssize_t count = received_ < kMostRawBytes && wait_readable() ? stream_.read(bytes, size) : -1;
    if (count <= 0) return count;
    deadline_ += count * kTimeForByte;
    received_ += count;
    return count;
  }

  ssize_t write(const char* bytes, size_t size) override { return stream_.write(bytes, size); }
  [[nodiscard]] bool is_readable() const override { return stream_.is_readable(); }
  [[nodiscard]] bool wait_writable() const override { return stream_.wait_writable(); }
  [[nodiscard]] socket_t socket() const override { return stream_.socket(); }
  [[nodiscard]] time_t duration() const override { return stream_.duration(); }
  void get_remote_ip_and_port(std::string& ip, int& port) const override { stream_.get_remote_ip_and_port(ip, port); }
  void get_local_ip_and_port(std::string& ip, int& port) const override { stream_.get_local_ip_and_port(ip, port); }

 private:
  httplib::detail::SocketStream stream_;
  Clock::time_point deadline_ = Clock::now() + kTimeToArrive;
  size_t received_ = 0;
};

/// The library's pool may leave a connection waiting behind a long generation, though it could start a thread.
class ThreadForEach final : public httplib::TaskQueue {
 public:
  explicit ThreadForEach(size_t most) : most_(most) {}

  bool enqueue(std::function<void()> task) override {
    while (count_running() >= most_) running_.front().wait_for(kGlance);
    try {
      running_.push_back(std::async(std::launch::async, std::move(task)));
      return true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  void shutdown() override { running_.clear(); }

 private:
  size_t count_running() {
    running_.remove_if([](const std::future<void>& task) { return task.wait_for(0s) == std::future_status::ready; });
    return running_.size();
  }

  size_t most_;
  std::list<std::future<void>> running_;
};

HttpError too_large() {
  return {413, fmt::format("the body is larger than the limit of {} MiB", kMostBodyBytes >> 20), "body_too_large"};
}

std::string read_body(const httplib::Request& request, const httplib::ContentReader& reader) {
  if (request.has_header("Content-Encoding")) {
    throw HttpError(415, "the body cannot be compressed; send it with no Content-Encoding");
  }
  if (!request.has_header("Content-Length") && !request.has_header("Transfer-Encoding")) {
    throw HttpError(411, "the request needs a Content-Length, or a body in chunks");
  }
  if (request.get_header_value_u64("Content-Length") > kMostBodyBytes) throw too_large();

  std::string body;
  const bool whole = reader([&](const char* bytes, size_t size) {
    body.append(bytes, size);
    return body.size() <= kMostBodyBytes;
  });
  if (body.size() > kMostBodyBytes) throw too_large();
  if (!whole) throw HttpError(400, "the body did not arrive whole and in time");
  return body;
}

void respond(Response from, httplib::Response& to) {
  to.status = from.status;
  for (const auto& [name, value] : from.headers) to.set_header(name, value);
  if (from.stream) {
    to.set_chunked_content_provider(
        from.content_type, [stream = std::move(from.stream)](size_t, httplib::DataSink& sink) {
          stream([&](std::string_view bytes) { return sink.write(bytes.data(), bytes.size()); });
          sink.done();
          return true;
        });
  } else if (!from.content_type.empty()) {
    to.set_content(std::move(from.body), from.content_type);
  }
}

/// What it returns is valid while `from` is, which lasts until the response has been sent.
Request plain_request(const httplib::Request& from) {
  return {.method = from.method == "HEAD" ? "GET" : from.method,
          .path = from.path,
          .header = [&from](const std::string& name) { return from.get_header_value(name); },
          .has_left = [&from] { return interrupted() || from.is_connection_closed(); }};
}

/// Keeps the library from parsing forms, serving ranges and switching protocols.
void drop_features(httplib::Request& request) {
  request.ranges.clear();
  request.headers.erase("Content-Type");
  request.headers.erase("Upgrade");
  if (request.get_header_value("Content-Encoding") == "identity") request.headers.erase("Content-Encoding");
}

}  // namespace

class HttpServer::Listener final : public httplib::Server {
  bool process_and_close_socket(socket_t socket) override {
    Connection connection(socket);
    bool closed = false;
    return process_request(connection, "", 0, "", 0, /*close_connection=*/true, closed, drop_features);
  }
};

HttpServer::HttpServer(const std::string& host, int port) : listener_(std::make_unique<Listener>()) {
  // The library's choice, SO_REUSEPORT, would let two servers share a port and split its clients.
  listener_->set_socket_options([](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
  listener_->set_tcp_nodelay(true);

  errno = 0;
  const int bound = port == 0 ? listener_->bind_to_any_port(host) : listener_->bind_to_port(host, port) ? port : -1;
  if (bound < 0) {
    if (errno == EADDRINUSE) throw InputError(fmt::format("port {} is taken; choose another --port, or 0", port));
    if (errno == EACCES) throw InputError(fmt::format("port {} needs privileges; choose a --port from 1024 up", port));
    throw InputError(fmt::format("cannot listen on --host {:?}; give an address of this machine", host));
  }
  url_ = fmt::format("http://{}:{}", host.find(':') == std::string::npos ? host : "[" + host + "]", bound);
}

HttpServer::~HttpServer() = default;

void HttpServer::run(const Handler& handler, size_t most_connections) {
  using Routing = httplib::Server::HandlerResponse;
  // NOLINTNEXTLINE(cppcoreguidelines-owning-memory): the library takes it over
  listener_->new_task_queue = [=] { return new ThreadForEach(most_connections); };
  listener_->set_write_timeout(kTimeToWrite);
  listener_->set_default_headers({{"X-Content-Type-Options", "nosniff"}, {"Cache-Control", "no-store"}});

  listener_->set_pre_routing_handler([&](const httplib::Request& request, httplib::Response& response) {
    if (request.method == "POST" && request.path.size() <= kLongestRoute) return Routing::Unhandled;
    respond(handler(plain_request(request)), response);
    return Routing::Handled;
  });
  listener_->Post(R"([\s\S]*)", [&](const httplib::Request& request, httplib::Response& response,
                                    const httplib::ContentReader& reader) {
    Request plain = plain_request(request);
    plain.read_body = [&] { return read_body(request, reader); };
    respond(handler(plain), response);
  });
  // For what the library refuses by itself.
  listener_->set_error_handler([](const httplib::Request&, httplib::Response& response) {
    if (!response.body.empty()) return;
    const int status = response.status;
    respond(error_response({status, status == 400 ? "the request is not valid HTTP, or did not arrive in time"
                                                  : httplib::status_message(status)}),
            response);
  });

  const std::jthread watcher([&](const std::stop_token& ended) {
    while (!ended.stop_requested() && !(interrupted() && listener_->is_running())) std::this_thread::sleep_for(kGlance);
    if (!ended.stop_requested()) listener_->stop();
  });
  if (!listener_->listen_after_bind()) throw Error("the server can accept no more connections");
}

}  // namespace whelp::app
