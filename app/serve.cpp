#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>

#include "commands.h"
#include "console.h"
#include "device_flags.h"
#include "generation_flags.h"
#include "server/http.h"
#include "server/service.h"
#include "system.h"

namespace whelp::app {
namespace {

constexpr std::string_view kDefaultHost = "127.0.0.1";
constexpr int64_t kDefaultPort = 8000;
constexpr int64_t kDefaultBatchSize = 8;
constexpr int64_t kUsualContext = 4096;
constexpr int64_t kDefaultQueue = 64;
/// With the batch and the spare connections, it stays within the 1,024 files that a process may usually open.
constexpr int64_t kMostQueue = 512;
/// For requests that hold no place: those that are arriving, being refused, or fetching the page.
constexpr int64_t kSpareConnections = 256;

Access read_access(const Arguments& arguments, const std::string& host) {
  std::vector<std::string> keys = arguments.list("api-key");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs yet
  if (const char* inherited = std::getenv("WHELP_API_KEY"); keys.empty() && inherited != nullptr) keys = {inherited};

  std::vector<std::string> hosts = arguments.list("allow-host");
  if (!is_address(host)) hosts.push_back(host);
  return {keys, hosts, arguments.list("allow-origin")};
}

/// That of its folder or file, or its name on the hub.
std::string model_name(const std::string& given) {
  std::error_code missing;
  if (!std::filesystem::exists(given, missing)) return given;
  return (std::filesystem::absolute(given) / "").lexically_normal().parent_path().filename().string();
}

Model open_model(const Arguments& arguments, int64_t batch_size, const NoticeCallback& on_notice) {
  const std::string path = arguments.list("MODEL").front();
  const DeviceChoice device = device_choice(arguments);
  ModelOptions options = model_options(arguments);
  options.batch_size = batch_size;
  options.context = arguments.integer("context").value_or(0);
  if (options.context == 0) {
    // It is cheap to open: the weights are read by the first generation.
    const int64_t own = Model(path, device, options, on_notice).info().context;
    options.context = std::min(own, kUsualContext);
    if (own > kUsualContext) {
      on_notice(
          fmt::format("serving a context of {} tokens; --context takes up to the model's {}", kUsualContext, own));
    }
  }
  Model model(path, device, options, on_notice);
  // The first generation takes the memory, and a lack of it should not wait for a client.
  model.generate({.prompt_ids = {0, 0}, .max_tokens = 2, .ignore_end = true});
  return model;
}

ExitStatus run_serve(const Arguments& arguments) {
  const std::string host = arguments.text("host").value_or(std::string(kDefaultHost));
  const auto port = static_cast<int>(arguments.integer("port", 0, 65'535).value_or(kDefaultPort));
  const ServiceOptions options{
      .model_name = model_name(arguments.list("MODEL").front()),
      .batch_size = arguments.integer("batch-size", 1, ModelOptions::kMostSequences).value_or(kDefaultBatchSize),
      .queue = arguments.integer("queue", 0, kMostQueue).value_or(kDefaultQueue)};
  const Access access = read_access(arguments, host);
  const bool json = arguments.on("json");

  std::atomic<bool> serving = false;  // later notices are about single requests, and would flood the log
  std::set<std::string> noticed;
  Model model = open_model(arguments, options.batch_size, [&](const Notice& notice) {
    if (!serving && noticed.emplace(notice).second) print_notice(notice);
  });
  Service service(model, access, options);
  HttpServer server(host, port);
  serving = true;
  defer_interrupts();

  if (!is_loopback(host) && !access.needs_key()) {
    print_line(fmt::format("warning: anyone who can reach {} can use the model; give --api-key", server.url()));
  }
  if (json) {
    print_json({{"url", server.url()}, {"model", options.model_name}});
  } else {
    print_result(fmt::format("Serving {0} at {1}, with its API at {1}/v1. Ctrl-C stops it.\n",
                             harmless(options.model_name), server.url()));
  }
  server.run([&](const Request& request) { return service.handle(request); },
             static_cast<size_t>(options.batch_size + options.queue + kSpareConnections));
  return kDone;
}

}  // namespace

Command serve_command() {
  return {
      .name = "serve",
      .summary = "Serve a model with OpenAI's API, and a page that shows what it thinks",
      .positionals = {{"MODEL", kModelHelp}},
      .flags = with_device_flags(with_model_flags({
          {"host", "ADDRESS", fmt::format("Where to listen; 0.0.0.0 lets other machines in [{}]", kDefaultHost)},
          {"port", "N", fmt::format("0 picks a free one [{}]", kDefaultPort)},
          {"api-key", "KEY", "Ask clients for this key, or for one of several; WHELP_API_KEY gives one too"},
          {"allow-host", "NAME", "A name by which clients reach the server; may be given more than once"},
          {"allow-origin", "URL", "A site whose pages may call the server; may be given more than once"},
          {"batch-size", "N", fmt::format("Generations that run together [{}]", kDefaultBatchSize)},
          {"context", "N", fmt::format("The most tokens that each sees [the model's, up to {}]", kUsualContext)},
          {"queue", "N", fmt::format("Requests that may wait for the batch; more are refused [{}]", kDefaultQueue)},
      })),
      .examples = {"whelp serve run", "whelp serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8080 --batch-size 16"},
      .run = run_serve};
}

}  // namespace whelp::app
