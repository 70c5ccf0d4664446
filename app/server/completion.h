#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "server/job.h"

namespace whelp::app {

/// Runs jobs on a model, and puts what it generates in OpenAI's formats. It throws HttpError once the client has left.
class Completer {
 public:
  using HasLeft = std::function<bool()>;

  /// A job has at most half a batch of its choices under way, so that it leaves room for others.
  Completer(Model& model, std::string model_name, int64_t batch_size)
      : model_(&model), model_name_(std::move(model_name)), most_under_way_((batch_size + 1) / 2) {}

  [[nodiscard]] Reply complete(const Job& job, const HasLeft& has_left) const;
  /// The chunks of one choice come before those of the next.
  void stream(const Job& job, const HasLeft& has_left, const std::function<void(const Reply&)>& on_chunk) const;

 private:
  /// Hears of a choice whenever it may have grown, and last with `ended`.
  using Progress = std::function<void(int64_t index, const Generation& so_far, bool ended)>;

  /// Returns the usage.
  Reply generate(const Job& job, const HasLeft& has_left, const Progress& on_progress) const;
  [[nodiscard]] Reply envelope(const Job& job) const;

  Model* model_;
  std::string model_name_;
  int64_t most_under_way_;
};

/// Seconds since 1970.
int64_t unix_time();

}  // namespace whelp::app
