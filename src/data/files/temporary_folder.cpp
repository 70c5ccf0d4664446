#include "data/files/temporary_folder.h"

#include <random>

#include "core/error.h"

namespace whelp {

namespace fs = std::filesystem;

TemporaryFolder::TemporaryFolder() {
  try {
    std::random_device random;
    while (path_.empty() || !fs::create_directory(path_)) {
      path_ = fs::temp_directory_path() / fmt::format("whelp-{:08x}{:08x}", random(), random());
    }
    fs::permissions(path_, fs::perms::owner_all);
  } catch (const fs::filesystem_error& error) {
    fail("cannot create a temporary folder for the data: {}; set TMPDIR to one that can be written",
         error.code().message());
  }
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace whelp
