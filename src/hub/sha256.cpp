#include "hub/sha256.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace whelp {
namespace {

constexpr size_t kBlockBytes = 64;

/// FIPS 180-4 takes its constants from the fractions of the first primes' roots.
template <size_t kCount>
std::array<uint32_t, kCount> root_fractions(double degree) {
  std::array<uint32_t, kCount> fractions{};
  size_t found = 0;
  for (int candidate = 2; found < kCount; ++candidate) {
    int divisor = 2;
    while (candidate % divisor != 0) ++divisor;
    if (divisor < candidate) continue;
    const double root = std::pow(candidate, 1 / degree);
    fractions[found++] = static_cast<uint32_t>((root - std::floor(root)) * 0x1p32);
  }
  return fractions;
}

}  // namespace

Sha256::Sha256() : state_(root_fractions<8>(2)) {}

void Sha256::add(std::string_view bytes) {
  bytes_ += bytes.size();
  if (!pending_.empty()) {
    const size_t taken = std::min(kBlockBytes - pending_.size(), bytes.size());
    pending_ += bytes.substr(0, taken);
    bytes.remove_prefix(taken);
    if (pending_.size() < kBlockBytes) return;
    compress(pending_.data());
  }
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it reads one block, not a C string
  for (; bytes.size() >= kBlockBytes; bytes.remove_prefix(kBlockBytes)) compress(bytes.data());
  pending_ = bytes;
}

std::string Sha256::finish() && {
  std::string padding = "\x80";
  while ((bytes_ + padding.size() + 8) % kBlockBytes != 0) padding += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) padding += static_cast<char>(bytes_ * 8 >> shift);
  add(padding);
  std::string digest;
  for (const uint32_t word : state_) digest += fmt::format("{:08x}", word);
  return digest;
}

void Sha256::compress(const char* block) {
  using std::rotr;
  static const auto kRounds = root_fractions<64>(3);
  std::array<uint32_t, 64> words;  // NOLINT(*-member-init): filled before it is read
  for (size_t i = 0; i < 16; ++i) {
    const auto byte = [&](size_t k) { return uint32_t{static_cast<uint8_t>(block[4 * i + k])}; };
    words[i] = byte(0) << 24 | byte(1) << 16 | byte(2) << 8 | byte(3);
  }
  for (size_t i = 16; i < 64; ++i) {
    const uint32_t x = words[i - 15];
    const uint32_t y = words[i - 2];
    words[i] =
        words[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + words[i - 7] + (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
  }
  auto [a, b, c, d, e, f, g, h] = state_;
  for (size_t i = 0; i < 64; ++i) {
    const uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[i] + words[i];
    const uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + first;
    d = c, c = b, b = a, a = first + second;
  }
  const std::array sums = {a, b, c, d, e, f, g, h};
  for (size_t i = 0; i < 8; ++i) state_[i] += sums[i];
}

}  // namespace whelp
