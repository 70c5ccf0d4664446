#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace whelp {

/// A view of token ids that take 1, 2 or 4 bytes each, little-endian.
class TokenSpan {
 public:
  TokenSpan() = default;
  TokenSpan(std::span<const uint8_t> bytes, int width) : bytes_(bytes), width_(width) {}

  [[nodiscard]] int64_t size() const { return std::ssize(bytes_) / width_; }
  [[nodiscard]] int32_t operator[](int64_t index) const {
    uint32_t id = 0;
    for (int i = 0; i < width_; ++i) id |= uint32_t{bytes_[index * width_ + i]} << (8 * i);
    return static_cast<int32_t>(id);
  }

  [[nodiscard]] std::span<const uint8_t> bytes() const { return bytes_; }
  [[nodiscard]] int width() const { return width_; }

  [[nodiscard]] TokenSpan subspan(int64_t first, int64_t count) const {
    return {bytes_.subspan(first * width_, count * width_), width_};
  }
  [[nodiscard]] std::vector<int32_t> ids() const {
    std::vector<int32_t> result(size());
    for (int64_t i = 0; i < std::ssize(result); ++i) result[i] = (*this)[i];
    return result;
  }

 private:
  std::span<const uint8_t> bytes_;
  int width_ = 1;
};

/// Token ids in the fewest bytes that a vocabulary allows. Its spans survive a move.
class TokenArray {
 public:
  explicit TokenArray(int64_t vocabulary = 1) : width_(vocabulary <= 0x100 ? 1 : (vocabulary <= 0x10000 ? 2 : 4)) {}

  void reserve(int64_t count) { bytes_.reserve(count * width_); }
  void push_back(int32_t id) {
    for (int i = 0; i < width_; ++i) bytes_.push_back(static_cast<uint8_t>(id >> (8 * i)));
  }
  void append(std::span<const int32_t> ids) {
    size_t end = bytes_.size();
    bytes_.resize(end + ids.size() * width_);
    for (const int32_t id : ids) {
      for (int i = 0; i < width_; ++i) bytes_[end++] = static_cast<uint8_t>(id >> (8 * i));
    }
  }
  /// Of the same vocabulary.
  void append(const TokenArray& other) { bytes_.insert(bytes_.end(), other.bytes_.begin(), other.bytes_.end()); }

  [[nodiscard]] int64_t size() const { return std::ssize(bytes_) / width_; }
  [[nodiscard]] TokenSpan span() const { return {bytes_, width_}; }

 private:
  std::vector<uint8_t> bytes_;
  int width_;
};

}  // namespace whelp
