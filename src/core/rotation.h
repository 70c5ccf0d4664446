#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

namespace whelp {

/// The radians by which each of a head's pairs turns from one position to the next: base^(−j / pairs).
inline std::vector<double> geometric_frequencies(int64_t pairs, double base) {
  std::vector<double> radians(pairs);
  for (int64_t j = 0; j < pairs; ++j) radians[j] = std::pow(base, -static_cast<double>(j) / static_cast<double>(pairs));
  return radians;
}

/// How far each of a head's pairs turns from one position to the next, in 2^-64 of a turn. Multiplying by a position
/// wraps around, which reduces the angle exactly however far the position is; the top 32 bits are then enough.
inline std::vector<uint64_t> turns_per_position(const std::vector<double>& radians) {
  std::vector<uint64_t> turns(radians.size());
  for (size_t j = 0; j < turns.size(); ++j) {
    turns[j] = static_cast<uint64_t>(std::fmod(radians[j] / (2 * std::numbers::pi), 1) * 0x1p64);
  }
  return turns;
}

inline std::vector<uint64_t> turns_per_position(int64_t pairs, double base) {
  return turns_per_position(geometric_frequencies(pairs, base));
}

}  // namespace whelp
