#pragma once

#include <memory>
#include <span>
#include <string>

#include "io/packed_bytes.h"

struct ZSTD_DCtx_s;  // NOLINT(readability-identifier-naming): zstd's

namespace whelp {

/// Unpacks every frame of a zstd file as it is read.
class Unzstd {
 public:
  /// `name` is for a refusal, and comes quoted.
  Unzstd(ByteSource packed, std::string name);

  /// As a ByteSource. Refuses a file that is damaged.
  size_t read(std::span<char> buffer);

 private:
  ByteSource packed_;
  std::string name_;
  std::unique_ptr<ZSTD_DCtx_s, size_t (*)(ZSTD_DCtx_s*)> context_;
  std::string block_;
  /// The end of `block_`.
  std::span<const char> unread_;
  size_t offset_ = 0;
  bool in_frame_ = true;
};

}  // namespace whelp
