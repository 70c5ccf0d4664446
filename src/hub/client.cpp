#include "hub/client.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/error.h"
#include "hub/sha256.h"
#include "io/files.h"
#include "io/json.h"
#include "io/messages.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr int kMaxRedirects = 10;
constexpr std::chrono::seconds kLongestWait = 1h;

bool is_http(std::string_view origin) { return origin.starts_with("https://") || origin.starts_with("http://"); }

/// The count that a text starts with, or −1.
int64_t count_in(std::string_view text) {
  int64_t count = -1;
  std::from_chars(text.data(), text.data() + text.size(), count);
  return std::max<int64_t>(count, -1);
}

int64_t bytes_in(const fs::path& path) {
  std::error_code error;
  const uintmax_t bytes = fs::file_size(path, error);
  return error ? 0 : static_cast<int64_t>(bytes);
}

std::string_view without_quotes(std::string_view etag) {
  if (etag.starts_with("W/")) etag.remove_prefix(2);
  return etag.size() >= 2 && etag.front() == '"' && etag.back() == '"' ? etag.substr(1, etag.size() - 2) : etag;
}

[[noreturn]] void distrust(std::string_view what, std::string_view value) {
  throw NetworkError(fmt::format("the server gives {} as {}, so it does not seem to be a hub", quote(value), what),
                     false);
}

/// What a spent rate limit says, as in `"api";r=0;t=55`, or else Retry-After. Like huggingface_hub, it reads no date.
std::optional<std::chrono::seconds> wait_asked_by(const HttpResponse& response) {
  std::string limit(response.header("ratelimit"));
  std::erase(limit, ' ');
  constexpr std::string_view kSpent = ";r=0;t=";
  const size_t spent = response.status == 429 ? limit.find(kSpent) : std::string::npos;
  const int64_t seconds = spent == std::string::npos ? count_in(response.header("retry-after"))
                                                     : count_in(limit.substr(spent + kSpent.size()));
  if (seconds < 0) return std::nullopt;
  return std::chrono::seconds(seconds);
}

/// For a URL. The characters in `kept` stay as they are.
std::string percent_encoded(std::string_view text, std::string_view kept = "") {
  std::string encoded;
  for (const char byte : text) {
    const bool is_plain = byte == '.' || is_plain_name({&byte, 1}) || kept.find(byte) != std::string_view::npos;
    encoded += is_plain ? std::string(1, byte) : fmt::format("%{:02X}", static_cast<unsigned char>(byte));
  }
  return encoded;
}

/// Where in the file the body of a response begins. A server may ignore a range and send it all.
int64_t start_of(const HttpResponse& response) {
  const std::string_view range = response.header("content-range");
  return response.status != 206 ? 0 : (range.starts_with("bytes ") ? count_in(range.substr(6)) : -1);
}

}  // namespace

HubClient::HubClient(const HubSettings& settings, const HubCallbacks& callbacks, std::string repository,
                     RepositoryKind kind)
    : settings_(settings),
      callbacks_(callbacks),
      repository_(std::move(repository)),
      kind_(kind),
      http_(settings.ca_file, settings.ca_folder, settings.patience),
      endpoint_(settings.endpoint.substr(0, settings.endpoint.find_last_not_of('/') + 1)),
      origin_(origin_of(settings.endpoint)) {
  if (!is_http(origin_)) refuse("HF_ENDPOINT must be a URL that starts with https:// or http://");
  if (std::ranges::any_of(settings.token, [](unsigned char c) { return c <= ' ' || c > '~'; })) {
    refuse("the token for the hub has characters that no token has; check HF_TOKEN, or run `hf auth login` again");
  }
}

HttpResponse HubClient::send(HttpRequest request, bool is_for_hub) {
  if (is_for_hub && !settings_.token.empty() && !token_was_rejected_) {
    request.headers.push_back("Authorization: Bearer " + settings_.token);
    if (HttpResponse response = http_.send(request); response.status != 401) return response;
    request.headers.pop_back();
    token_was_rejected_ = true;
    notify(callbacks_.on_notice,
           "the hub rejects your token, which may have expired (`hf auth login` renews it); going on without it");
  }
  return http_.send(request);
}

HttpResponse HubClient::follow(HttpRequest request, const std::function<bool(const HttpResponse&)>& goes_on) {
  request.on_tick = [this] { check_cancelled(); };
  request.headers.emplace_back("Accept-Encoding: identity");
  bool is_for_hub = true;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    check_cancelled();
    HttpResponse response = send(request, is_for_hub);
    check_status(response);
    if (!goes_on(response) || response.status / 100 != 3) return response;
    const std::string origin = origin_of(response.redirect);
    if (!is_http(origin) || (request.url.starts_with("https:") && !origin.starts_with("https:"))) {
      throw NetworkError(fmt::format("the server redirects to {}, which is not safe", quote(origin)), false);
    }
    if (origin != origin_) is_for_hub = false;
    request.url = response.redirect;
  }
  throw NetworkError(fmt::format("the server redirects more than {} times", kMaxRedirects), false);
}

void HubClient::check_status(const HttpResponse& response) const {
  const int status = response.status;
  const std::string_view code = response.header("x-error-code");
  const std::string_view advice = settings_.token.empty() ? "set HF_TOKEN to a token that may read it"
                                                          : "check that your token is valid and may read it";
  const std::string_view noun = kind_ == RepositoryKind::kModel ? "model" : "data set";
  if (code == "RevisionNotFound") {
    throw HubDenial(fmt::format("the hub's {} has no such revision; check what follows the '@'", noun));
  }
  if (code == "GatedRepo" || status == 403) {
    throw HubDenial(
        fmt::format("the hub denies access to it (HTTP {}); if the {} is gated, accept its terms on its "
                    "page, and {}",
                    status, noun, advice));
  }
  if (code == "RepoNotFound" || status == 401) {
    throw HubDenial(fmt::format("the hub shows no such {} (HTTP {}); check the spelling, or if it is private, {}", noun,
                                status, advice));
  }
  if (status / 100 == 2 || status / 100 == 3 || status == 404 || status == 416) return;
  const auto wait = wait_asked_by(response);
  if (wait > kLongestWait) {
    throw NetworkError(fmt::format("the server answers HTTP {}, and asks for a wait of {} s", status, wait->count()),
                       false);
  }
  throw NetworkError(fmt::format("the server answers HTTP {}", status), status >= 500 || status == 429 || status == 408,
                     wait);
}

auto HubClient::persist(int attempts, const auto& call) {
  for (int failures = 1;; ++failures) {
    try {
      return call();
    } catch (const NetworkError& error) {
      back_off(error, failures, attempts);
    }
  }
}

RemoteListing HubClient::list(std::string_view revision, int attempts) {
  const bool is_model = kind_ == RepositoryKind::kModel;
  const std::string text = persist(attempts, [&] {
    std::string json;
    HttpRequest request{fmt::format("{}/api/{}/{}/revision/{}", endpoint_, is_model ? "models" : "datasets",
                                    repository_, percent_encoded(revision))};
    request.on_body = [&](const HttpResponse& /*response*/, std::string_view piece) {
      json += piece;
      if (std::ssize(json) > kMaxJsonBytes) throw NetworkError("the list of its files is too long", false);
    };
    if (follow(request, [](const HttpResponse&) { return true; }).status / 100 != 2) {
      throw HubDenial(fmt::format("the hub has no such {} or revision (HTTP 404); check the spelling",
                                  is_model ? "model" : "data set"));
    }
    return json;
  });
  const nlohmann::json answer = parse_json_object(text, "the hub's list of " + quote(repository_));
  const nlohmann::json& commit = member(answer, "sha");
  if (!commit.is_string() || !is_commit(commit.get<std::string>()) || (is_commit(revision) && commit != revision)) {
    throw NetworkError(
        fmt::format("the server gives {} as its commit, so it does not seem to be a hub", excerpt(commit)), false);
  }
  RemoteListing listing{commit.get<std::string>()};
  for (const nlohmann::json& sibling : member(answer, "siblings")) {
    if (const nlohmann::json& name = member(sibling, "rfilename"); name.is_string()) listing.files.push_back(name);
  }
  return listing;
}

RemoteFile HubClient::describe(std::string_view revision, std::string_view file, int attempts) {
  return persist(attempts, [&] { return describe_once(revision, file); });
}

RemoteFile HubClient::describe_once(std::string_view revision, std::string_view file) {
  RemoteFile remote{std::string(file),
                    fmt::format("{}/{}{}/resolve/{}/{}", endpoint_, kind_ == RepositoryKind::kModel ? "" : "datasets/",
                                repository_, percent_encoded(revision), percent_encoded(file, "/"))};

  // A large file lies on another server, whose own ETag is no digest. The redirect to there tells all.
  std::string etag;
  const HttpResponse last = follow({remote.url}, [&](const HttpResponse& response) {
    const bool is_final = response.status / 100 == 2;
    if (remote.commit.empty()) remote.commit = response.header("x-repo-commit");
    if (etag.empty()) etag = response.header("x-linked-etag");
    if (etag.empty() && is_final) etag = response.header("etag");
    if (remote.bytes < 0) remote.bytes = count_in(response.header("x-linked-size"));
    if (remote.bytes < 0 && is_final) remote.bytes = count_in(response.header("content-length"));
    return remote.commit.empty() || etag.empty() || remote.bytes < 0;
  });
  if (last.status == 404 && remote.commit.empty()) return remote;
  if (!is_commit(remote.commit)) distrust("a commit", remote.commit);
  if (is_commit(revision) && remote.commit != revision) distrust(fmt::format("commit {}", revision), remote.commit);
  if (last.status == 404) return remote;
  remote.etag = without_quotes(etag);
  if (!is_plain_name(remote.etag) || remote.etag.find('.') != std::string::npos) distrust("an ETag", etag);
  return remote;
}

void HubClient::download(const RemoteFile& file, const HubCache& cache) {
  const fs::path blob = cache.blob(file.etag);
  const fs::path partial = cache.blob(file.etag + ".incomplete");
  create_folder(blob.parent_path());
  create_folder(cache.lock(file.etag).parent_path());
  std::optional<FileLock> lock = FileLock::try_acquire(cache.lock(file.etag));
  if (!lock) notify(callbacks_.on_notice, "waiting for another program that is downloading {}", quote(file.name));
  for (; !lock; lock = FileLock::try_acquire(cache.lock(file.etag))) pause(100ms);
  std::error_code ignored;
  if (fs::exists(blob, ignored)) return;

  int failures = 0;
  int64_t furthest = bytes_in(partial);
  for (bool is_second_copy = false;;) {
    try {
      resume(file, partial);
      if (has_right_digest(file, partial)) break;
      fs::remove(partial, ignored);
      throw NetworkError(fmt::format("{} arrives with the wrong SHA-256", quote(file.name)),
                         !std::exchange(is_second_copy, true));
    } catch (const NetworkError& error) {
      // A connection that breaks often, but gets further each time, will get there.
      failures = bytes_in(partial) > furthest ? 1 : failures + 1;
      furthest = std::max(furthest, bytes_in(partial));
      back_off(error, failures, settings_.attempts);
    }
  }
  const int64_t bytes = bytes_in(partial);
  LogFile(partial, bytes).sync();
  std::error_code error;
  fs::rename(partial, blob, error);
  if (error) fail("cannot write {}: {}", quote_path(blob), error.message());
  if (callbacks_.on_progress) callbacks_.on_progress({file.name, bytes, bytes});
}

void HubClient::resume(const RemoteFile& file, const fs::path& partial) {
  int64_t bytes = bytes_in(partial);
  if (bytes == file.bytes) return;
  if (bytes > file.bytes) bytes = 0;  // also if the size is unknown
  const auto start_over = [&](std::string_view cause) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw NetworkError(fmt::format("the server sends {} of {}", cause, quote(file.name)), true);
  };

  std::optional<LogFile> log;
  HttpRequest request{file.url};
  if (bytes > 0) request.headers.push_back(fmt::format("Range: bytes={}-", bytes));
  request.on_body = [&](const HttpResponse& response, std::string_view piece) {
    if (!log) {
      if (start_of(response) != 0 && start_of(response) != bytes) start_over("the wrong part");
      bytes = start_of(response);
      log.emplace(partial, bytes);
    }
    if (file.bytes >= 0 && bytes + std::ssize(piece) > file.bytes)
      start_over(fmt::format("more than the {} bytes", file.bytes));
    log->append(piece);
    bytes += std::ssize(piece);
    if (callbacks_.on_progress && bytes != file.bytes) callbacks_.on_progress({file.name, bytes, file.bytes});
  };
  const HttpResponse response = follow(request, [](const HttpResponse&) { return true; });
  if (response.status / 100 != 2 || (!log && file.bytes < 0))
    start_over(fmt::format("HTTP {} in place", response.status));
  if (bytes < file.bytes) {
    throw NetworkError(fmt::format("{} ends after {} of its {} bytes", quote(file.name), bytes, file.bytes), true);
  }
}

bool HubClient::has_right_digest(const RemoteFile& file, const fs::path& path) const {
  if (!is_hexadecimal(file.etag, 64)) return true;
  Sha256 digest;
  std::ifstream stream(path, std::ios::binary);
  for (std::string block(1 << 20, '\0'); stream;) {
    check_cancelled();
    stream.read(block.data(), std::ssize(block));
    digest.add(std::string_view(block).substr(0, stream.gcount()));
  }
  return std::move(digest).finish() == file.etag;
}

void HubClient::back_off(const NetworkError& error, int failures, int attempts) const {
  if (!error.may_pass() || failures >= attempts) throw error;
  // The server's count was rounded down.
  const std::optional<std::chrono::seconds> wait = error.wait() ? std::optional(*error.wait() + 1s) : std::nullopt;
  notify(callbacks_.on_notice, "the download of {} failed ({}); trying again{}", quote(repository_), error,
         wait ? fmt::format(" in {} s, as the server asks", wait->count()) : "");
  pause(wait ? *wait : settings_.first_pause * (1 << std::min(failures - 1, 6)));
}

void HubClient::pause(std::chrono::milliseconds duration) const {
  for (; duration > 0ms; duration -= 100ms) {
    check_cancelled();
    std::this_thread::sleep_for(std::min(duration, 100ms));
  }
}

void HubClient::check_cancelled() const {
  if (callbacks_.cancelled && callbacks_.cancelled()) throw DownloadCancelled();
}

}  // namespace whelp
