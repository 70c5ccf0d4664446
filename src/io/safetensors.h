#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "core/host_tensor.h"
#include "core/work_queue.h"
#include "io/files.h"

namespace whelp {

using Metadata = std::map<std::string, std::string>;

/// A tensor that is fetched only when its turn comes, so that one at a time is in the host's memory.
struct TensorToWrite {
  std::string name;
  TensorType type;
  std::function<HostTensor()> fetch;
};

/// In a file with a checksum, the last tensor: the CRC-32 of every byte before it, the header's too.
constexpr const char* kChecksumTensor = "~crc32";
enum class Checksum : uint8_t { kNone, kAppended };

/// Writes atomically. The bytes depend on the tensors and the metadata alone, not on their order. Text must be UTF-8.
/// With a queue, it returns once the tensors are fetched, and the writing goes on there.
void write_safetensors(const std::filesystem::path& path, std::span<const TensorToWrite> tensors,
                       const Metadata& metadata = {}, WorkQueue* queue = nullptr, Checksum checksum = Checksum::kNone);

/// A mapped safetensors file whose header has been checked.
class SafetensorsFile {
 public:
  struct Entry {
    /// As the file spells it: "F32". Types that whelp lacks are refused only when they are read.
    std::string dtype;
    Shape shape;
    std::string_view bytes;
  };

  explicit SafetensorsFile(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }

  /// From here on its tensors go by these names. One that gets an empty name is left out.
  void rename(const std::function<std::string(const std::string&)>& name_of);

  /// Reads all of the file. False if it has no checksum.
  [[nodiscard]] bool matches_checksum() const;

  /// These refuse a tensor that is missing or of a type that whelp lacks.
  [[nodiscard]] TensorType type(const std::string& name) const;
  /// It lasts as long as this file.
  [[nodiscard]] TensorView view(const std::string& name) const;
  [[nodiscard]] HostTensor read(const std::string& name) const;

 private:
  std::filesystem::path path_;
  MappedFile file_;
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
};

}  // namespace whelp
