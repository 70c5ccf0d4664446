#include "io/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <ranges>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "core/small_floats.h"
#include "io/files.h"
#include "io/messages.h"

namespace whelp {
namespace {

static_assert(std::endian::native == std::endian::little, "GGUF is written in the host's byte order");

constexpr uint32_t kVersion = 3;
/// What readers assume of a file without general.alignment.
constexpr int64_t kAlignment = 32;
constexpr float kLargestCode = 127;
/// Values that are encoded between two writes.
constexpr size_t kChunk = size_t{kGgufBlock} << 13;

struct Block {
  F16 scale;
  std::array<int8_t, kGgufBlock> codes;
};
static_assert(sizeof(Block) == sizeof(F16) + kGgufBlock);

template <typename T>
void append(std::string& bytes, T value) {
  const auto stored = std::bit_cast<std::array<char, sizeof(T)>>(value);
  bytes.append(stored.data(), stored.size());
}

void append_text(std::string& bytes, std::string_view text) {
  append<uint64_t>(bytes, text.size());
  bytes += text;
}

int64_t stored_bytes(const GgufTensor& tensor) {
  const TensorType type{tensor.type == GgufType::f16 ? DType::f16 : DType::f32, tensor.shape};
  if (tensor.type != GgufType::q8_0) return type.bytes();
  if (type.columns() % kGgufBlock != 0) fail("the rows of {} are not whole blocks of q8_0", tensor.name);
  return type.elements() / kGgufBlock * int64_t{sizeof(Block)};
}

std::string header(const GgufMetadata& metadata, std::span<const GgufTensor> tensors) {
  std::string bytes = "GGUF";
  append(bytes, kVersion);
  append<int64_t>(bytes, std::ssize(tensors));
  append(bytes, metadata.size());
  bytes += metadata.bytes();
  int64_t offset = 0;
  for (const GgufTensor& tensor : tensors) {
    append_text(bytes, tensor.name);
    append(bytes, static_cast<uint32_t>(tensor.shape.size()));
    for (const int64_t size : std::views::reverse(tensor.shape)) append(bytes, size);
    append(bytes, static_cast<uint32_t>(tensor.type));
    append(bytes, offset);
    offset += round_up(stored_bytes(tensor), kAlignment);
  }
  bytes.resize(round_up(std::ssize(bytes), kAlignment));
  return bytes;
}

void check_values(const GgufTensor& tensor, std::span<const float> values) {
  const float limit = F16::largest() * (tensor.type == GgufType::q8_0 ? kLargestCode : 1);
  for (const float value : values) {
    if (!std::isfinite(value)) {
      refuse("the weights of {} hold {}; export a model whose training did not diverge", quote(tensor.name), value);
    }
    if (tensor.type != GgufType::f32 && std::abs(value) > limit) {
      refuse("the weights of {} hold {}, but {} ends at {}; {} keeps them as they are", quote(tensor.name), value,
             tensor.type == GgufType::f16 ? "f16" : "q8_0", limit, option("format", "hf"));
    }
  }
}

Block quantized(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  const float scale = largest / kLargestCode;
  Block block{F16::from(scale), {}};
  if (block.scale.bits == 0) return block;
  const float inverse = 1 / scale;
  std::ranges::transform(values, block.codes.begin(),
                         [&](float value) { return static_cast<int8_t>(std::round(value * inverse)); });
  return block;
}

void write_values(AtomicFile& file, GgufType type, std::span<const float> values) {
  if (type == GgufType::f32) {
    file.write(std::as_bytes(values));
  } else if (type == GgufType::f16) {
    std::vector<F16> halves(values.size());
    std::ranges::transform(values, halves.begin(), [](float value) { return F16::from(value); });
    file.write(std::as_bytes(std::span(halves)));
  } else {
    std::vector<Block> blocks(values.size() / kGgufBlock);
    for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = quantized(values.subspan(i * kGgufBlock, kGgufBlock));
    file.write(std::as_bytes(std::span(blocks)));
  }
}

void write_tensor(AtomicFile& file, const GgufTensor& tensor) {
  const HostTensor source = tensor.values();
  const TensorType declared{DType::f32, tensor.shape};
  if (source.type != declared) fail("{} should be {}, but is {}", tensor.name, declared, source.type);
  const std::span<const float> values = source.as<float>();
  for (size_t first = 0; first < values.size(); first += kChunk) {
    const std::span<const float> chunk = values.subspan(first, std::min(kChunk, values.size() - first));
    check_values(tensor, chunk);
    write_values(file, tensor.type, chunk);
  }
  const int64_t bytes = stored_bytes(tensor);
  file.write(std::string(round_up(bytes, kAlignment) - bytes, '\0'));
}

}  // namespace

enum class GgufMetadata::Kind : uint8_t { u32 = 4, i32 = 5, f32 = 6, flag = 7, text = 8, array = 9 };

void GgufMetadata::begin(std::string_view key, Kind kind) {
  ++size_;
  append_text(bytes_, key);
  append(bytes_, static_cast<uint32_t>(kind));
}

void GgufMetadata::begin_array(std::string_view key, Kind element, size_t count) {
  begin(key, Kind::array);
  append(bytes_, static_cast<uint32_t>(element));
  append<uint64_t>(bytes_, count);
}

void GgufMetadata::add_flag(std::string_view key, bool value) {
  begin(key, Kind::flag);
  append(bytes_, static_cast<uint8_t>(value));
}

void GgufMetadata::add_count(std::string_view key, int64_t value) {
  if (!std::in_range<uint32_t>(value)) refuse("{} is {}, which does not fit in GGUF's 32 bits", key, value);
  begin(key, Kind::u32);
  append(bytes_, static_cast<uint32_t>(value));
}

void GgufMetadata::add_float(std::string_view key, float value) {
  begin(key, Kind::f32);
  append(bytes_, value);
}

void GgufMetadata::add_text(std::string_view key, std::string_view value) {
  begin(key, Kind::text);
  append_text(bytes_, value);
}

void GgufMetadata::add_flags(std::string_view key, const std::vector<bool>& values) {
  begin_array(key, Kind::flag, values.size());
  for (const bool value : values) append(bytes_, static_cast<uint8_t>(value));
}

void GgufMetadata::add_integers(std::string_view key, std::span<const int32_t> values) {
  begin_array(key, Kind::i32, values.size());
  for (const int32_t value : values) append(bytes_, value);
}

void GgufMetadata::add_floats(std::string_view key, std::span<const float> values) {
  begin_array(key, Kind::f32, values.size());
  for (const float value : values) append(bytes_, value);
}

void GgufMetadata::add_texts(std::string_view key, std::span<const std::string> values) {
  begin_array(key, Kind::text, values.size());
  for (const std::string& value : values) append_text(bytes_, value);
}

void write_gguf(const std::filesystem::path& path, const GgufMetadata& metadata, std::span<const GgufTensor> tensors) {
  AtomicFile file(path);
  file.write(header(metadata, tensors));
  for (const GgufTensor& tensor : tensors) write_tensor(file, tensor);
  file.commit();
}

}  // namespace whelp
