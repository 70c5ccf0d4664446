#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hub/client.h"
#include "hub/settings.h"

// Data sets by name from the Hugging Face hub, kept in the cache that huggingface_hub uses.

namespace whelp {

/// Whether a path is a name such as "hf://datasets/org/name". Python's Path makes one slash of the two.
inline bool is_hub_data(std::string_view path) { return path.starts_with("hf:/"); }

/// One commit of a data set, whose files are downloaded as they are asked for.
class HubData {
 public:
  /// From "hf://datasets/org/name", which "@revision" and then "/folder" or "/file" may follow.
  HubData(std::string_view url, HubCallbacks callbacks, HubSettings settings = HubSettings::from_environment());
  HubData(const HubData&) = delete;
  HubData& operator=(const HubData&) = delete;
  ~HubData() = default;

  /// In order, without hidden ones, and from the folder that was named.
  [[nodiscard]] const std::vector<std::filesystem::path>& files() const { return files_; }
  [[nodiscard]] std::string name_of(const std::filesystem::path& file) const;
  /// Gives its place in the cache.
  std::filesystem::path download(const std::filesystem::path& file);

 private:
  struct Address {
    static Address parse(std::string_view url);

    HubName name;
    /// Within the repository; empty for all of it.
    std::string path;
  };

  /// Sets the commit, and stores its listing in the cache.
  void find_commit();
  void read_listing();
  HubClient& client();

  std::string url_;
  Address address_;
  HubCallbacks callbacks_;
  HubSettings settings_;
  HubCache cache_;
  /// Made only for a request, since it loads libcurl.
  std::optional<HubClient> client_;
  std::string commit_;
  std::filesystem::path folder_;
  std::vector<std::filesystem::path> files_;
};

}  // namespace whelp
