#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/access.h"
#include "server/exchange.h"
#include "whelp/model.h"

namespace whelp::app {

enum class Endpoint : uint8_t;

struct ServiceOptions {
  /// The model's id in the API.
  std::string model_name;
  int64_t batch_size = 1;
  /// How many more requests may wait.
  int64_t queue = 0;
};

/// The routes of `whelp serve`, behind its guards.
class Service {
 public:
  Service(Model& model, Access access, ServiceOptions options);

  /// Any number of threads may call it at once. Every failure becomes a response.
  Response handle(const Request& request);

 private:
  struct Route {
    std::string method;
    std::function<Response()> answer;
    bool needs_key = true;
  };
  /// A request's claim on the batch or the queue, until its last copy is gone.
  using Place = std::shared_ptr<void>;

  std::optional<Route> find_route(const Request& request);
  Response answer(const Request& request);
  Place take_place();

  [[nodiscard]] Response models(const std::optional<std::string>& name) const;
  Response complete(Endpoint endpoint, const Request& request);
  Response inspect(const Request& request);

  Model* model_;
  Access access_;
  ServiceOptions options_;
  int64_t created_;
  std::atomic<int64_t> places_taken_ = 0;
};

}  // namespace whelp::app
