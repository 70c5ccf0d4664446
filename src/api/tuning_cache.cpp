#include "api/tuning_cache.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/files.h"
#include "io/json.h"

namespace whelp {
namespace {

constexpr int kVersion = 1;
/// Some hundred models' worth. A file that has grown past it starts afresh.
constexpr size_t kMaxPicks = 10000;

KernelPicks read_picks(const std::filesystem::path& path) {
  try {
    const nlohmann::json file = read_json_object(path);
    return member(file, "version") == kVersion ? member(file, "picks").get<KernelPicks>() : KernelPicks{};
  } catch (const std::exception&) {
    return {};
  }
}

}  // namespace

TuningCache::TuningCache(Tuning& tuning, const std::filesystem::path& cache_folder) : tuning_(tuning) {
  if (cache_folder.empty()) return;
  path_ = cache_folder / "whelp" / "kernel-picks.json";
  tuning_.cached = read_picks(path_);
}

TuningCache::~TuningCache() {
  if (path_.empty() || std::ranges::includes(tuning_.cached, tuning_.picks)) return;
  try {
    // Read again, for what other processes have added meanwhile.
    KernelPicks all = tuning_.picks;
    if (KernelPicks others = read_picks(path_); others.size() < kMaxPicks) all.merge(others);
    create_folder(path_.parent_path());
    write_json(path_, {{"version", kVersion}, {"picks", all}});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see the class
  }
}

}  // namespace whelp
