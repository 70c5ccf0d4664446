#pragma once

#include <filesystem>
#include <span>
#include <vector>

namespace whelp {

struct FolderListing {
  /// Depth first, with each folder's entries in the order of their names' bytes.
  std::vector<std::filesystem::path> files;
  /// Files and folders whose names start with a dot.
  int64_t hidden = 0;
  /// Folders that training wrote.
  int64_t runs = 0;
  /// Broken links, links to what is listed already, pipes and devices.
  int64_t others = 0;
};

/// Follows links, and lists nothing twice. What lies below the folder and is among `excluded` is left out.
FolderListing list_folder(const std::filesystem::path& folder, std::span<const std::filesystem::path> excluded);

}  // namespace whelp
