#include "distributed/system.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <numeric>
#include <system_error>
#include <thread>

#include "core/error.h"
#include "core/system.h"
#include "io/messages.h"

extern "C" char** environ;  // NOLINT(readability-redundant-declaration, *-non-const-global-variables): macOS lacks it

namespace whelp {
namespace {

std::string cause(int number = errno) { return std::generic_category().message(number); }

std::optional<size_t> moved(ssize_t count) {
  if (count > 0) return count;
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return std::nullopt;
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<int> allowed_cores() {
  std::vector<int> cores;
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) {
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &set)) cores.push_back(core);
    }
    return cores;
  }
#endif
  cores.resize(std::thread::hardware_concurrency());
  std::iota(cores.begin(), cores.end(), 0);
  return cores;
}

bool shares_process_group(int process) { return process > 0 && getpgid(process) == getpgrp(); }

std::pair<Socket, Socket> Socket::make_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) fail("cannot connect to another rank: {}", cause());
  for (const int end : ends) fcntl(end, F_SETFL, O_NONBLOCK);
  fcntl(ends[0], F_SETFD, FD_CLOEXEC);
  return {Socket(ends[0]), Socket(ends[1])};
}

Socket Socket::inherited(int number) {
  int type = 0;
  socklen_t size = sizeof type;
  if (getsockopt(number, SOL_SOCKET, SO_TYPE, &type, &size) != 0) fail("there is no way to rank 0: {}", cause());
  fcntl(number, F_SETFD, FD_CLOEXEC);
  return Socket(number);
}

std::optional<size_t> Socket::write(std::span<const std::byte> bytes) {
  return moved(send(number(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

std::optional<size_t> Socket::read(std::span<std::byte> bytes) {
  return moved(recv(number(), bytes.data(), bytes.size(), 0));
}

void Socket::wait(bool to_write) {
  constexpr int kMilliseconds = 50;
  pollfd end{.fd = number(), .events = static_cast<int16_t>(to_write ? POLLOUT : POLLIN), .revents = 0};
  poll(&end, 1, kMilliseconds);
}

Child::Child(std::vector<std::string> arguments, std::string setting) {
  std::string program = executable_path().string();
  std::vector<char*> words{program.data()};
  for (std::string& word : arguments) words.push_back(word.data());
  words.push_back(nullptr);
  std::vector<char*> settings{setting.data()};
  for (char** entry = environ; *entry != nullptr; ++entry) settings.push_back(*entry);
  settings.push_back(nullptr);
  if (const int error = posix_spawn(&id_, words[0], nullptr, nullptr, words.data(), settings.data()); error != 0) {
    fail("cannot start {} as another rank: {}", quote_path(program), cause(error));
  }
}

Child::~Child() {
  using namespace std::chrono_literals;
  for (auto waited = 0ms; waited < 5s; waited += 5ms) {
    if (waitpid(id_, nullptr, WNOHANG) != 0) return;
    std::this_thread::sleep_for(5ms);
  }
  kill();
  waitpid(id_, nullptr, 0);
}

void Child::kill() const { ::kill(id_, SIGKILL); }

}  // namespace whelp
