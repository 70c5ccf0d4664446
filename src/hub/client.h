#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hub/cache.h"
#include "hub/http.h"
#include "hub/settings.h"

namespace whelp {

/// The hub answered, but will not give the repository. The message goes on from its name.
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

/// What the hub says of a revision.
struct RemoteListing {
  std::string commit;
  /// As the hub spells them, so they may not be safe in a path.
  std::vector<std::string> files;
};

/// Asks for one repository's files by their /resolve/ URLs, which is all that some mirrors serve. It throws
/// NetworkError once it has given up trying.
class HubClient {
 public:
  HubClient(const HubSettings& settings, const HubCallbacks& callbacks, std::string repository,
            RepositoryKind kind = RepositoryKind::kModel);

  /// Asks the hub's API.
  RemoteListing list(std::string_view revision, int attempts);
  RemoteFile describe(std::string_view revision, std::string_view file, int attempts);
  /// Puts the file among the cache's blobs, unless it is there.
  void download(const RemoteFile& file, const HubCache& cache);

 private:
  /// Follows redirects for as long as `goes_on` says so.
  HttpResponse follow(HttpRequest request, const std::function<bool(const HttpResponse&)>& goes_on);
  /// Sends the token if the request `is_for_hub`, unless the hub has turned it down.
  HttpResponse send(HttpRequest request, bool is_for_hub);
  /// Throws for every status that is neither a success, a redirect, nor a missing file.
  void check_status(const HttpResponse& response) const;
  RemoteFile describe_once(std::string_view revision, std::string_view file);
  /// Adds to `partial` what it lacks.
  void resume(const RemoteFile& file, const std::filesystem::path& partial);
  [[nodiscard]] bool has_right_digest(const RemoteFile& file, const std::filesystem::path& path) const;

  /// Calls it again after each NetworkError that may pass.
  auto persist(int attempts, const auto& call);
  /// Pauses after the failure with this number, or throws it again if it is to be the last.
  void back_off(const NetworkError& error, int failures, int attempts) const;
  void pause(std::chrono::milliseconds duration) const;
  void check_cancelled() const;

  const HubSettings& settings_;
  const HubCallbacks& callbacks_;
  std::string repository_;
  RepositoryKind kind_;
  HttpClient http_;
  /// With no slash at its end.
  std::string endpoint_;
  std::string origin_;
  bool token_was_rejected_ = false;
};

}  // namespace whelp
