#pragma once

#include <cstdint>

// How shaders/gemv_teams.wgsl shares out its threads.

namespace whelp::webgpu {

constexpr int64_t kGemvThreads = 256;

/// Large teams wait for memory fewer times in a row, and small ones have less to add up.
constexpr int64_t team_size(int64_t teams, int64_t vectors) {
  // With fewer, a team's reads would not fill the lines of a cache.
  constexpr int64_t kSmallestTeam = 16;
  // About as many as a large GPU runs at once.
  constexpr int64_t kThreadsToFill = int64_t{1} << 18;
  int64_t size = kGemvThreads;
  while (size > kSmallestTeam && (size >= 2 * vectors || size * teams > kThreadsToFill)) size /= 4;
  return size;
}

}  // namespace whelp::webgpu
