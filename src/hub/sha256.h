#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace whelp {

class Sha256 {
 public:
  Sha256();

  void add(std::string_view bytes);
  /// The digest, in lower-case hexadecimal.
  [[nodiscard]] std::string finish() &&;

 private:
  void compress(const char* block);

  std::array<uint32_t, 8> state_{};
  /// Less than a block.
  std::string pending_;
  uint64_t bytes_ = 0;
};

}  // namespace whelp
