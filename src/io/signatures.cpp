#include "io/signatures.h"

namespace whelp {
namespace {

using namespace std::string_view_literals;

bool is_bzip2(std::string_view bytes) {
  return bytes.size() >= 10 && bytes.starts_with("BZh") && bytes.substr(4, 6) == "1AY&SY";
}

bool is_tar(std::string_view bytes) {
  constexpr size_t kMagicOffset = 257;
  return bytes.size() > kMagicOffset && bytes.substr(kMagicOffset).starts_with("ustar") && bytes[kMagicOffset - 1] == 0;
}

/// A mark, and the length of a schema.
bool is_arrow_stream(std::string_view bytes) {
  return bytes.size() > 8 && bytes.starts_with("\xff\xff\xff\xff") && bytes.substr(7, 5) == "\0\x10\0\0\0"sv;
}

bool is_lfs_pointer(std::string_view bytes) { return bytes.starts_with("version https://git-lfs.github.com/spec/"); }

}  // namespace

bool is_gzip(std::string_view bytes) { return bytes.starts_with("\x1f\x8b\x08"); }

bool is_zstd(std::string_view bytes) {
  const bool skippable = bytes.size() >= 4 && (bytes[0] & 0xf0) == 0x50 && bytes.substr(1, 3) == "\x2a\x4d\x18";
  return skippable || bytes.starts_with("\x28\xb5\x2f\xfd");
}

// A text may start with these letters too, but then no control character follows.
bool is_parquet(std::string_view bytes) {
  return bytes.size() > 4 && bytes.starts_with("PAR1") &&
         (bytes[4] == '\x15' || bytes[4] == '\0' || bytes.ends_with("PAR1"));
}

bool is_zip(std::string_view bytes) { return bytes.starts_with("PK\x03\x04"); }

std::optional<ForeignFormat> recognize_format(std::string_view bytes) {
  if (is_parquet(bytes)) return {{"a Parquet file", "give it as data, with no format named, to have its rows read"}};
  if (bytes.starts_with("ARROW1\0"sv) || is_arrow_stream(bytes)) {
    return {
        {"an Arrow file", "save the data set as Parquet: datasets.load_from_disk(FOLDER).to_parquet('rows.parquet')"}};
  }
  if (bytes.starts_with("%PDF-")) return {{"a PDF file", "convert it with: pdftotext FILE text.txt"}};
  if (is_zip(bytes) && bytes.find("word/") != std::string_view::npos) {
    return {{"a Word file", "convert it with: pandoc FILE -t plain -o text.txt"}};
  }
  if (bytes.starts_with("\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1")) {
    return {{"a Word or other Office file of the old kind", "convert it with: soffice --convert-to txt FILE"}};
  }
  if (is_zip(bytes)) return {{"a zip archive", "unpack it and give the folder: unzip FILE -d data"}};
  if (is_tar(bytes)) return {{"a tar archive", "unpack it and give the folder: tar -xf FILE"}};
  if (is_zstd(bytes)) return {{"a zstd file", "unpack it with: zstd -d FILE"}};
  if (bytes.starts_with("\xfd\x37zXZ\0"sv)) return {{"an xz file", "unpack it with: xz -dk FILE"}};
  if (is_bzip2(bytes)) return {{"a bzip2 file", "unpack it with: bzip2 -dk FILE"}};
  if (is_lfs_pointer(bytes)) return {{"a Git LFS pointer", "fetch the real file with: git lfs pull"}};
  return std::nullopt;
}

}  // namespace whelp
