#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "formats/http.h"
#include "formats/hub.h"
#include "formats/hub_cache.h"

namespace whelp {

/// The hub answered, but will not give the model. The message goes on from the model's name.
class HubDenial : public InputError {
 public:
  using InputError::InputError;
};

/// What the hub says of a file.
struct RemoteFile {
  std::string name;
  std::string url;
  /// Empty if the file is missing and the server does not say from which commit.
  std::string commit;
  /// Empty if the file is missing.
  std::string etag;
  int64_t bytes = -1;
};

/// Asks for one repository's files by their /resolve/ URLs, which is all that some mirrors serve. It throws
/// NetworkError once it has given up trying.
class HubClient {
 public:
  HubClient(const HubSettings& settings, const HubCallbacks& callbacks, std::string repository);

  RemoteFile describe(std::string_view revision, std::string_view file, int attempts);
  /// Puts the file among the cache's blobs, unless it is there.
  void download(const RemoteFile& file, const HubCache& cache);

 private:
  /// Follows redirects for as long as `goes_on` says so.
  HttpResponse follow(HttpRequest request, const std::function<bool(const HttpResponse&)>& goes_on);
  /// Throws for every status that is neither a success, a redirect, nor a missing file.
  void check_status(const HttpResponse& response) const;
  RemoteFile describe_once(std::string_view revision, std::string_view file);
  /// Adds to `partial` what it lacks.
  void resume(const RemoteFile& file, const std::filesystem::path& partial);
  [[nodiscard]] bool has_right_digest(const RemoteFile& file, const std::filesystem::path& path) const;

  /// Pauses after the failure with this number, or throws it again if it is to be the last.
  void back_off(const NetworkError& error, int failures, int attempts) const;
  void pause(std::chrono::milliseconds duration) const;
  void check_cancelled() const;

  const HubSettings& settings_;
  const HubCallbacks& callbacks_;
  std::string repository_;
  HttpClient http_;
  std::string origin_;
};

}  // namespace whelp
