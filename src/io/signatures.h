#pragma once

#include <optional>
#include <string_view>

namespace whelp {

/// A kind of file that users bring in place of one that whelp reads.
struct ForeignFormat {
  /// As in "a PDF file".
  std::string_view name;
  std::string_view remedy;
};

/// Knows Parquet, Arrow, PDF, Word, archives and Git LFS pointers by their bytes; the first few thousand will do.
std::optional<ForeignFormat> recognize_format(std::string_view bytes);

bool is_gzip(std::string_view bytes);
bool is_zstd(std::string_view bytes);
/// In one of the two forms that whelp unpacks.
inline bool is_compressed(std::string_view bytes) { return is_gzip(bytes) || is_zstd(bytes); }
bool is_parquet(std::string_view bytes);
bool is_zip(std::string_view bytes);

}  // namespace whelp
