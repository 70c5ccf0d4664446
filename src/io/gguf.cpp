#include "io/gguf.h"

#include <array>
#include <bit>
#include <ranges>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/error.h"
#include "io/files.h"

namespace whelp {
namespace {

template <typename T>
void append(std::string& bytes, T value) {
  const auto stored = std::bit_cast<std::array<char, sizeof(T)>>(value);
  bytes.append(stored.data(), stored.size());
}

void append_text(std::string& bytes, std::string_view text) {
  append<uint64_t>(bytes, text.size());
  bytes += text;
}

std::string header(const GgufMetadata& metadata, std::span<const GgufTensor> tensors) {
  std::string bytes(kGgufMagic);
  append(bytes, kGgufVersion);
  append<int64_t>(bytes, std::ssize(tensors));
  append(bytes, metadata.size());
  bytes += metadata.bytes();
  int64_t offset = 0;
  for (const GgufTensor& tensor : tensors) {
    append_text(bytes, tensor.name);
    append(bytes, static_cast<uint32_t>(tensor.type.shape.size()));
    for (const int64_t size : std::views::reverse(tensor.type.shape)) append(bytes, size);
    append(bytes, gguf_number(tensor.type.dtype));
    append(bytes, offset);
    offset += round_up(tensor.type.bytes(), kGgufAlignment);
  }
  bytes.resize(round_up(std::ssize(bytes), kGgufAlignment));
  return bytes;
}

void write_tensor(AtomicFile& file, const GgufTensor& tensor) {
  int64_t written = 0;
  tensor.write([&](std::span<const std::byte> part) {
    file.write(part);
    written += std::ssize(part);
  });
  if (written != tensor.type.bytes()) fail("{} should be {}, but has {} bytes", tensor.name, tensor.type, written);
  file.write(std::string(round_up(written, kGgufAlignment) - written, '\0'));
}

}  // namespace

void GgufMetadata::begin(std::string_view key, GgufKind kind) {
  ++size_;
  append_text(bytes_, key);
  append(bytes_, static_cast<uint32_t>(kind));
}

void GgufMetadata::begin_array(std::string_view key, GgufKind element, size_t count) {
  begin(key, GgufKind::array);
  append(bytes_, static_cast<uint32_t>(element));
  append<uint64_t>(bytes_, count);
}

void GgufMetadata::add_flag(std::string_view key, bool value) {
  begin(key, GgufKind::flag);
  append(bytes_, static_cast<uint8_t>(value));
}

void GgufMetadata::add_count(std::string_view key, int64_t value) {
  if (!std::in_range<uint32_t>(value)) refuse("{} is {}, which does not fit in GGUF's 32 bits", key, value);
  begin(key, GgufKind::u32);
  append(bytes_, static_cast<uint32_t>(value));
}

void GgufMetadata::add_float(std::string_view key, float value) {
  begin(key, GgufKind::f32);
  append(bytes_, value);
}

void GgufMetadata::add_text(std::string_view key, std::string_view value) {
  begin(key, GgufKind::text);
  append_text(bytes_, value);
}

void GgufMetadata::add_flags(std::string_view key, const std::vector<bool>& values) {
  begin_array(key, GgufKind::flag, values.size());
  for (const bool value : values) append(bytes_, static_cast<uint8_t>(value));
}

void GgufMetadata::add_integers(std::string_view key, std::span<const int32_t> values) {
  begin_array(key, GgufKind::i32, values.size());
  for (const int32_t value : values) append(bytes_, value);
}

void GgufMetadata::add_floats(std::string_view key, std::span<const float> values) {
  begin_array(key, GgufKind::f32, values.size());
  for (const float value : values) append(bytes_, value);
}

void GgufMetadata::add_texts(std::string_view key, std::span<const std::string> values) {
  begin_array(key, GgufKind::text, values.size());
  for (const std::string& value : values) append_text(bytes_, value);
}

void write_gguf(const std::filesystem::path& path, const GgufMetadata& metadata, std::span<const GgufTensor> tensors) {
  AtomicFile file(path);
  file.write(header(metadata, tensors));
  for (const GgufTensor& tensor : tensors) write_tensor(file, tensor);
  file.commit();
}

}  // namespace whelp
