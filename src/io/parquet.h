#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace whelp {

struct ParquetSource {
  /// Quoted, for messages.
  std::string_view name;
  /// Empty if the file is `held` in memory.
  std::filesystem::path path;
  std::string_view held;
  size_t max_row_bytes = 0;
};

/// Gets a row as a JSON object, which at every depth lacks the fields that are null.
using JsonRowCallback = std::function<void(std::string)>;

/// Reads the rows in order, in memory that does not grow with the file. Refuses a file that is damaged.
void read_parquet(const ParquetSource& source, const JsonRowCallback& on_row);

}  // namespace whelp

/// The work of read_parquet, in the module parquet.so: Arrow's libraries are large, and would slow every start.
extern "C" void whelp_read_parquet_v1(const whelp::ParquetSource& source, const whelp::JsonRowCallback& on_row);
