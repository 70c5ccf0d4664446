#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <functional>
#include <optional>
#include <utility>

namespace whelp::python {

/// Python's side of a long call that runs without the GIL. An exception that Python raises meanwhile, such as
/// KeyboardInterrupt, does not unwind the engine: it is kept, and the engine is asked to stop.
class Watcher {
 public:
  /// `poll` is called now and then, which also lets Python run its signal handlers.
  explicit Watcher(nanobind::callable poll) : poll_(std::move(poll)) {}

  /// Runs `python` with the GIL, unless something has been raised already.
  void with_python(const std::function<void()>& python) {
    if (raised_) return;
    const nanobind::gil_scoped_acquire gil;
    try {
      python();
    } catch (nanobind::python_error& error) {
      raised_.emplace(std::move(error));
    }
  }

  /// For one thread at a time, as long as this lives.
  std::function<bool()> should_stop() {
    return [this] {
      if (const Clock::time_point now = Clock::now(); now >= next_poll_) {
        next_poll_ = now + kPause;
        with_python([&] { poll_(); });
      }
      return raised_.has_value();
    };
  }

  /// Runs `call` without the GIL, and then raises what was kept, in place of the Error that stopping causes.
  void run(const std::function<void()>& call) {
    try {
      const nanobind::gil_scoped_release release;
      call();
    } catch (...) {
      if (!raised_) throw;
    }
    raise();
  }

  [[nodiscard]] bool has_raised() const { return raised_.has_value(); }
  /// Raises what was kept, if anything was, and forgets it.
  void raise() {
    if (!raised_) return;
    nanobind::python_error error = std::move(*raised_);
    raised_.reset();
    throw nanobind::python_error(std::move(error));
  }

  /// The exception that was kept, or None.
  [[nodiscard]] nanobind::object raised() const {
    return raised_ ? nanobind::borrow(raised_->value()) : nanobind::none();
  }

 private:
  using Clock = std::chrono::steady_clock;
  /// A busy Python thread takes 5 ms to hand the GIL over.
  static constexpr std::chrono::milliseconds kPause{50};

  nanobind::callable poll_;
  Clock::time_point next_poll_;
  std::optional<nanobind::python_error> raised_;
};

}  // namespace whelp::python
