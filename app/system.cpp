#include "system.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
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

}  // namespace

void handle_signals() {
  for (const int signal : {SIGINT, SIGTERM}) set_handler(signal, on_interrupt);
  for (const int signal : {SIGPIPE, SIGXFSZ}) set_handler(signal, SIG_IGN);
}

void defer_interrupts() { deferred = true; }

void defer_ctrl_c() {
  set_handler(SIGTERM, exit_at_once);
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

int terminal_columns(std::FILE* stream) {
  winsize size{};
  return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace whelp::app
