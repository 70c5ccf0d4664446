#include "system.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <tuple>

#include "commands.h"

namespace whelp::app {
namespace {

using Clock = std::chrono::steady_clock;

/// Wrappers such as `timeout` deliver one interrupt twice, to the process and to its group.
constexpr std::chrono::milliseconds kEcho{100};

// A signal handler can reach nothing but globals.
// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
std::atomic<bool> deferred{false};
std::atomic<Clock::time_point> first_interrupt{};
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

[[noreturn]] void exit_at_once(int /*signal*/) {
  if (isatty(STDERR_FILENO) != 0) std::ignore = write(STDERR_FILENO, "\n", 1);
  _exit(kInterrupted);
}

void on_interrupt(int signal) {
  const Clock::time_point now = Clock::now();
  Clock::time_point first{};
  const bool repeated = !first_interrupt.compare_exchange_strong(first, now) && now - first > kEcho;
  if (!deferred || (repeated && signal == SIGINT)) exit_at_once(signal);
}

void set_handler(int signal, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
}

void handle_termination(void (*handler)(int)) {
  set_handler(SIGTERM, handler);
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) set_handler(SIGHUP, handler);  // as nohup leaves it
}

}  // namespace

void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) std::ignore = open("/dev/null", O_RDWR);  // the lowest number that is free
  }
}

void handle_signals() {
  set_handler(SIGINT, on_interrupt);
  handle_termination(on_interrupt);
  for (const int signal : {SIGPIPE, SIGXFSZ}) set_handler(signal, SIG_IGN);
}

void defer_interrupts() { deferred = true; }

void defer_ctrl_c() {
  handle_termination(exit_at_once);
  defer_interrupts();
}

bool interrupted() { return first_interrupt.load() != Clock::time_point{}; }

void forget_interrupt() { first_interrupt = Clock::time_point{}; }

bool wait_for_input() {
  constexpr int kPatienceMs = 100;  // the signal may go to another thread, and then it does not wake this one
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN, .revents = 0};
  while (!interrupted()) {
    if (poll(&input, 1, kPatienceMs) > 0) return true;
  }
  return false;
}

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

bool takes_colour(std::FILE* stream) {
  return is_terminal(stream) && environment("TERM") != "dumb" && environment("NO_COLOR").empty();
}

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return value != nullptr ? value : "";
}

int terminal_columns(std::FILE* stream) {
  winsize size{};
  return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace whelp::app
