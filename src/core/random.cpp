#include "core/random.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numbers>
#include <thread>
#include <vector>

#include "core/arithmetic.h"

namespace whelp {
namespace {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// Box-Muller, two values from each draw.
void draw_normal(Random random, std::span<float> values, float mean, float deviation) {
  for (size_t i = 0; i < values.size(); i += 2) {
    const uint64_t bits = random.bits();
    const float radius = deviation * std::sqrt(-2 * std::log(static_cast<float>((bits >> 32) + 1) * 0x1p-32F));
    const float angle = static_cast<float>(bits & 0xffffff) * 0x1p-23F * std::numbers::pi_v<float>;
    values[i] = mean + radius * std::cos(angle);
    if (i + 1 < values.size()) values[i + 1] = mean + radius * std::sin(angle);
  }
}

}  // namespace

Random::Random(uint64_t seed) : key_(mix(seed + kGoldenRatio)) {}

Random Random::fork(uint64_t index) const { return Random(key_ ^ mix(~index)); }

Random Random::fork(std::string_view name) const {
  uint64_t hash = name.size();
  for (const char letter : name) hash = mix(hash + kGoldenRatio + static_cast<unsigned char>(letter));
  return fork(hash);
}

uint64_t Random::bits() { return mix(key_ + ++counter_ * kGoldenRatio); }

double Random::uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }

// The modulo's bias is below bound / 2^64.
int64_t Random::below(int64_t bound) { return static_cast<int64_t>(bits() % static_cast<uint64_t>(bound)); }

void Random::fill_normal(std::span<float> values, float mean, float deviation) const {
  constexpr int64_t kChunk = 1 << 16;
  const int64_t count = std::ssize(values);
  const int64_t chunks = ceil_div(count, kChunk);
  const int64_t workers = std::clamp<int64_t>(std::min<int64_t>(std::thread::hardware_concurrency(), chunks), 1, 16);
  const auto work = [&](int64_t worker) {
    for (int64_t chunk = worker; chunk < chunks; chunk += workers) {
      const int64_t first = chunk * kChunk;
      draw_normal(fork(chunk), values.subspan(first, std::min(kChunk, count - first)), mean, deviation);
    }
  };
  std::vector<std::future<void>> others;
  for (int64_t worker = 1; worker < workers; ++worker) others.push_back(std::async(std::launch::async, work, worker));
  work(0);
  for (auto& other : others) other.get();
}

}  // namespace whelp
