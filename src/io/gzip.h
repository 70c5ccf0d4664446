#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "io/packed_bytes.h"

struct z_stream_s;  // NOLINT(readability-identifier-naming): zlib's

namespace whelp {

/// Unpacks every member of a gzip file as it is read.
class Gunzip {
 public:
  /// `name` is for a refusal, and comes quoted.
  Gunzip(ByteSource packed, std::string name);
  Gunzip(const Gunzip&) = delete;
  Gunzip& operator=(const Gunzip&) = delete;
  ~Gunzip();

  /// As a ByteSource. Refuses a file that is damaged.
  size_t read(std::span<char> buffer);

 private:
  /// Whether any packed bytes are left.
  bool refill();
  bool start_member();

  ByteSource packed_;
  std::string name_;
  std::unique_ptr<z_stream_s> stream_;
  std::string block_;
  int64_t packed_bytes_ = 0;
  bool in_member_ = true;
};

}  // namespace whelp
