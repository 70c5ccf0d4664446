#include <arrow/array.h>
#include <arrow/io/file.h>
#include <arrow/io/memory.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/exception.h>
#include <parquet/file_reader.h>
#include <parquet/schema.h>

#include <algorithm>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "io/packed_bytes.h"
#include "io/parquet.h"
#include "parquet/json_writer.h"

namespace whelp {
namespace {

/// For the pages and dictionaries that are open at one time. A page is unpacked whole, and usually has 1 MiB.
constexpr int64_t kMaxBufferBytes = 768 << 20;
/// Of row groups, and of fields: the footer's parser recurses once for each field that lies in another.
constexpr int32_t kMaxFooterEntries = 20'000;
constexpr int64_t kReadBytes = 1 << 16;
constexpr int64_t kBatchBytes = 4 << 20;
constexpr int64_t kMaxBatchRows = 64;
/// What a row counts for, at least, in a file's unpacked size: a few bytes can stand for millions of equal rows.
constexpr int64_t kMinRowBytes = 16;

class ParquetReader {
 public:
  explicit ParquetReader(const ParquetSource& source) : source_(source) {
    std::shared_ptr<arrow::io::RandomAccessFile> file;
    if (source.path.empty()) {
      file = std::make_shared<arrow::io::BufferReader>(std::make_shared<arrow::Buffer>(source.held));
    } else {
      file = checked(arrow::io::ReadableFile::Open(source.path.string(), &pool_));
    }
    file_bytes_ = checked(file->GetSize());

    // By default a whole row group is loaded, and a file may be just one.
    parquet::ReaderProperties pages(&pool_);
    pages.enable_buffered_stream();
    pages.set_buffer_size(kReadBytes);
    pages.set_thrift_container_size_limit(kMaxFooterEntries);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties arrays;
    arrays.set_pre_buffer(false);
    arrays.set_arrow_extensions_enabled(true);

    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file, pages));
    check_depth(*builder.raw_reader()->metadata()->schema()->schema_root(), 0);
    reader_ = checked(builder.memory_pool(&pool_)->properties(arrays)->Build());
  }

  void read(const JsonRowCallback& on_row) {
    const auto metadata = reader_->parquet_reader()->metadata();
    check_expansion(source_.name, file_bytes_, std::clamp<int64_t>(metadata->num_rows(), 0, 1LL << 50) * kMinRowBytes);
    for (int group = 0; group < metadata->num_row_groups(); ++group) {
      const auto about = metadata->RowGroup(group);
      const int64_t row_bytes = about->total_byte_size() / std::max<int64_t>(about->num_rows(), 1);
      reader_->set_batch_size(std::clamp<int64_t>(kBatchBytes / std::max<int64_t>(row_bytes, 1), 1, kMaxBatchRows));
      const auto batches = checked(reader_->GetRecordBatchReader({group}));
      while (const auto batch = checked(batches->Next())) read_batch(*batch, on_row);
    }
    if (rows_ != metadata->num_rows()) refuse_damage(fmt::format("it counts {} rows", metadata->num_rows()));
  }

 private:
  /// Arrow follows a schema as deep as it goes, even past the end of the stack.
  void check_depth(const parquet::schema::Node& node, int depth) const {
    // A list takes two levels of a schema.
    if (depth > 2 * kMaxJsonDepth) refuse("{} has a column that is nested over {} deep", source_.name, kMaxJsonDepth);
    if (!node.is_group()) return;
    const auto& group = dynamic_cast<const parquet::schema::GroupNode&>(node);
    for (int i = 0; i < group.field_count(); ++i) check_depth(*group.field(i), depth + 1);
  }

  void read_batch(const arrow::RecordBatch& batch, const JsonRowCallback& on_row) {
    const auto rows = checked(batch.ToStructArray());
    check(rows->ValidateFull());
    for (int64_t i = 0; i < rows->length(); ++i) {
      ++rows_;
      std::string json;
      try {
        json = json_of(*rows, i, source_.max_row_bytes);
      } catch (const InputError& error) {
        refuse("{}, row {}: {}", source_.name, rows_, error);
      }
      unpacked_bytes_ += std::max<int64_t>(std::ssize(json), kMinRowBytes);
      check_expansion(source_.name, file_bytes_, unpacked_bytes_);
      on_row(std::move(json));
    }
  }

  void check(const arrow::Status& status) const {
    if (status.ok()) return;
    if (status.message().find("Exceeded size limit") != std::string::npos) {
      refuse("{} has over {} row groups or fields, or is damaged; write it with a larger row_group_size", source_.name,
             kMaxFooterEntries);
    }
    // The page reader passes the pool's refusal on as the text of another error.
    if (status.ToString().find("Out of memory") == std::string::npos) refuse_damage(status.message());
    refuse("{} takes over {} MiB to unpack after {}; if it is not damaged, write it with a smaller row_group_size",
           source_.name, kMaxBufferBytes >> 20, counted(rows_, "row"));
  }

  template <typename Value>
  [[nodiscard]] Value checked(arrow::Result<Value> result) const {
    check(result.status());
    return *std::move(result);
  }

  [[noreturn]] void refuse_damage(std::string_view cause) const {
    refuse("{} is a damaged Parquet file, after {}: {}; copy or download it again", source_.name, counted(rows_, "row"),
           quote(cause, 200));
  }

  const ParquetSource& source_;
  arrow::CappedMemoryPool pool_{arrow::system_memory_pool(), kMaxBufferBytes};
  std::unique_ptr<parquet::arrow::FileReader> reader_;
  int64_t file_bytes_ = 0;
  int64_t unpacked_bytes_ = 0;
  int64_t rows_ = 0;
};

}  // namespace
}  // namespace whelp

[[gnu::visibility("default")]] void whelp_read_parquet_v1(const whelp::ParquetSource& source,
                                                          const whelp::JsonRowCallback& on_row) {
  try {
    whelp::ParquetReader(source).read(on_row);
  } catch (const parquet::ParquetException& error) {
    whelp::refuse("{} is a damaged Parquet file: {}; copy or download it again", source.name,
                  whelp::quote(error.what(), 200));
  }
}
