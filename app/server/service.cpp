#include "server/service.h"

#include <fmt/format.h>

#include "server/completion.h"
#include "server/inspection.h"
#include "server/page.h"

namespace whelp::app {
namespace {

Response page_response(const PageFile& file) {
  return {.content_type = std::string(file.content_type),
          .body = std::string(file.body),
          .headers = {{"Content-Security-Policy",
                       "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
                      {"X-Frame-Options", "DENY"},
                      {"Referrer-Policy", "same-origin"}}};
}

/// A browser asks this before it sends the key, and only an origin that is allowed gets this far.
Response preflight_response(const Request& request, const std::string& methods) {
  return {.status = 204,
          .headers = {{"Allow", methods},
                      {"Access-Control-Allow-Methods", methods},
                      {"Access-Control-Allow-Headers", request.header("Access-Control-Request-Headers")},
                      {"Access-Control-Max-Age", "600"}}};
}

std::string event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

}  // namespace

Service::Service(Model& model, Access access, ServiceOptions options)
    : model_(&model), access_(std::move(access)), options_(std::move(options)), created_(unix_time()) {}

Response Service::handle(const Request& request) {
  Headers for_other_site;
  Response response;
  try {
    for_other_site = access_.check_site(request);
    response = answer(request);
  } catch (const std::exception&) {
    response = current_error_response();
  }
  response.headers.insert(response.headers.end(), for_other_site.begin(), for_other_site.end());
  return response;
}

std::optional<Service::Route> Service::find_route(const Request& request) {
  constexpr std::string_view kModel = "/v1/models/";
  const std::string& path = request.path;
  if (path == "/v1/completions") return Route{"POST", [&] { return complete(Endpoint::completions, request); }};
  if (path == "/v1/chat/completions") return Route{"POST", [&] { return complete(Endpoint::chat, request); }};
  if (path == "/v1/models") return Route{"GET", [&] { return models(std::nullopt); }};
  if (path.starts_with(kModel)) return Route{"GET", [&, kModel] { return models(path.substr(kModel.size())); }};
  if (path == "/inspect/model") return Route{"GET", [&] { return json_response(serialize(inspect_model(*model_))); }};
  if (path == "/inspect/curves") return Route{"GET", [&] { return json_response(serialize(inspect_curves(*model_))); }};
  if (path == "/inspect/surprise" || path == "/inspect/layer") return Route{"POST", [&] { return inspect(request); }};
  if (const auto file = page_file(path)) {
    return Route{.method = "GET", .answer = [found = *file] { return page_response(found); }, .needs_key = false};
  }
  return std::nullopt;
}

Response Service::answer(const Request& request) {
  const std::optional<Route> route = find_route(request);
  if (!route) {
    throw HttpError(404,
                    fmt::format("nothing is at {}; the API has /v1/models, /v1/completions and /v1/chat/completions",
                                excerpt(request.path)),
                    "unknown_url");
  }
  const std::string methods = route->method == "GET" ? "GET, HEAD, OPTIONS" : "POST, OPTIONS";
  if (request.method == "OPTIONS") return preflight_response(request, methods);
  if (request.method != route->method) {
    throw HttpError(405, fmt::format("{} takes {}, not {}", excerpt(request.path), route->method, request.method),
                    "method_not_allowed")
        .with_header("Allow", methods);
  }
  if (route->needs_key) access_.check_key(request);
  return route->answer();
}

Service::Place Service::take_place() {
  const int64_t places = options_.batch_size + options_.queue;
  int64_t taken = places_taken_;
  while (taken < places) {
    if (places_taken_.compare_exchange_weak(taken, taken + 1)) return {nullptr, [this](void*) { --places_taken_; }};
  }
  throw HttpError(429, fmt::format("the server is full, with {} running or waiting; try again soon", places),
                  "queue_full")
      .with_header("Retry-After", "1");
}

Response Service::models(const std::optional<std::string>& name) const {
  if (name && *name != options_.model_name) {
    throw HttpError(404, fmt::format("the model here is {}, not {}", excerpt(options_.model_name), excerpt(*name)),
                    "model_not_found", "model");
  }
  const Reply model = {{"id", options_.model_name}, {"object", "model"}, {"created", created_}, {"owned_by", "whelp"}};
  return json_response(serialize(name ? model : Reply{{"object", "list"}, {"data", Reply::array({model})}}));
}

// A place is taken after the body has arrived, so that a slow client holds none, and before any work is spent on it.

Response Service::complete(Endpoint endpoint, const Request& request) {
  const std::string body = request.read_body();
  Place place = take_place();
  Job job = read_job(endpoint, parse_body(body), *model_, key_of(request));
  const Completer completer(*model_, options_.model_name, options_.batch_size);
  if (!job.stream) return json_response(serialize(completer.complete(job, request.has_left)));

  auto stream = [completer, job = std::move(job), place = std::move(place),
                 has_left = request.has_left](const Send& send) mutable {
    std::string last = "[DONE]";
    try {
      bool heard = true;
      completer.stream(
          job, [&] { return !heard || has_left(); },
          [&](const Reply& chunk) { heard = send(event(serialize(chunk))); });
    } catch (const std::exception&) {
      last = current_error_response().body;
    }
    place.reset();  // the client's next request may follow at once
    send(event(last));
  };
  return {.content_type = "text/event-stream", .headers = {{"X-Accel-Buffering", "no"}}, .stream = std::move(stream)};
}

Response Service::inspect(const Request& request) {
  const std::string body = request.read_body();
  const Place place = take_place();
  const Json question = parse_body(body);
  return json_response(serialize(request.path == "/inspect/layer"
                                     ? inspect_layer(*model_, question, request.has_left)
                                     : inspect_surprise(*model_, question, request.has_left)));
}

}  // namespace whelp::app
