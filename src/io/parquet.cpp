#include "io/parquet.h"

#include "core/installation.h"

namespace whelp {

void read_parquet(const ParquetSource& source, const JsonRowCallback& on_row) {
  void* entry_point = load_module("parquet", "whelp_read_parquet_v1");
  reinterpret_cast<decltype(&whelp_read_parquet_v1)>(entry_point)(source, on_row);
}

}  // namespace whelp
