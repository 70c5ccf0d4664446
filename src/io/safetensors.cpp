#include "io/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/error.h"
#include "io/checksum.h"
#include "io/json.h"
#include "io/messages.h"
#include "io/signatures.h"

// The format: the header's length in 8 bytes, the header as JSON, then the tensors with no gaps between them.

namespace whelp {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr int64_t kChecksumBytes = sizeof(uint32_t);
constexpr uint64_t kMaxHeaderBytes = 16 << 20;
constexpr const char* kMetadataKey = "__metadata__";

struct NamedType {
  std::string_view name;
  DType dtype;
};
/// U8 is read as bytes, and never written.
constexpr std::array<NamedType, 7> kTypes{{{"F64", DType::f64},
                                           {"F32", DType::f32},
                                           {"F16", DType::f16},
                                           {"BF16", DType::bf16},
                                           {"I32", DType::i32},
                                           {"I8", DType::i8},
                                           {"U8", DType::i8}}};

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &NamedType::name);
  return found == kTypes.end() ? std::nullopt : std::optional(found->dtype);
}

/// Says what a file that does not start as safetensors is instead.
[[noreturn]] void refuse_foreign(std::string_view bytes, std::string_view source) {
  if (is_zip(bytes) || (bytes.size() > 1 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5)) {
    refuse("{} is {}, which is never loaded because it can run code; save the model as safetensors", source,
           is_zip(bytes) ? "a zip archive, such as torch.save makes of a pickle" : "a pickle");
  }
  if (const auto format = recognize_format(bytes)) refuse("{} is {}; {}", source, format->name, format->remedy);
  if (bytes.size() <= kLengthBytes)
    refuse("{} is truncated: it has only {}", source, counted(std::ssize(bytes), "byte"));
  refuse("{} is not a safetensors file: it starts with {}", source, quote(bytes, 16));
}

std::string_view header_of(std::string_view bytes, std::string_view source) {
  if (bytes.size() <= kLengthBytes || bytes[kLengthBytes] != '{') refuse_foreign(bytes, source);
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) {
    refuse("{} claims a header of {} bytes, and the limit is {}", source, length, kMaxHeaderBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    refuse("{} is truncated: it ends at byte {}, inside its header; copy or download it again", source, bytes.size());
  }
  return bytes.substr(kLengthBytes, length);
}

std::optional<std::vector<int64_t>> sizes_in(const json& array) {
  if (!array.is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const json& item : array) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > uint64_t{kNoLimit}) return std::nullopt;
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

/// Whether the bytes of a tensor of any type can be counted, in any order of its dimensions.
bool is_countable(const Shape& shape) {
  int64_t room = kNoLimit / size_of(DType::f64);
  for (const int64_t size : shape) room /= std::max<int64_t>(size, 1);
  return room > 0;
}

SafetensorsFile::Entry read_entry(std::string_view name, const json& info, std::string_view data,
                                  std::string_view source) {
  const json& dtype = member(info, "dtype");
  const auto shape = sizes_in(member(info, "shape"));
  const auto offsets = sizes_in(member(info, "data_offsets"));
  if (!dtype.is_string() || !shape || !offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    refuse("{} is damaged: tensor {} has no valid type, shape and offsets in {}", source, quote(name), excerpt(info));
  }
  if (!is_countable(*shape)) refuse("{} is damaged: the size of tensor {} overflows", source, quote(name));

  const int64_t bytes = offsets->back() - offsets->front();
  if (const auto known = dtype_named(dtype.get<std::string>()); known && TensorType{*known, *shape}.bytes() != bytes) {
    refuse("{} is damaged: tensor {} is {}, but its offsets span {} bytes", source, quote(name),
           TensorType{*known, *shape}, bytes);
  }
  if (offsets->back() > std::ssize(data)) {
    refuse("{} is truncated: tensor {} ends at byte {} of data that has {}; copy or download it again", source,
           quote(name), offsets->back(), data.size());
  }
  return {dtype.get<std::string>(), *shape, data.substr(offsets->front(), bytes)};
}

void check_tiling(const std::map<std::string, SafetensorsFile::Entry>& entries, std::string_view data,
                  std::string_view source) {
  std::vector<std::tuple<size_t, size_t, std::string_view>> places;
  places.reserve(entries.size());
  for (const auto& [name, entry] : entries)
    places.emplace_back(entry.bytes.data() - data.data(), entry.bytes.size(), name);
  std::ranges::sort(places);
  size_t end = 0;
  for (const auto& [offset, bytes, name] : places) {
    if (offset < end) refuse("{} is damaged: tensor {} overlaps another", source, quote(name));
    if (offset > end) refuse("{} is damaged: there is a gap before tensor {}", source, quote(name));
    end += bytes;
  }
  if (end < data.size()) refuse("{} is damaged: {} bytes follow its last tensor", source, data.size() - end);
}

Metadata read_metadata(const json& object, std::string_view source) {
  Metadata metadata;
  for (const auto& item : object.items()) {
    if (!object.is_object() || !item.value().is_string()) {
      refuse("{} is damaged: its metadata should be strings, but is {}", source, excerpt(object));
    }
    metadata[item.key()] = item.value().get<std::string>();
  }
  return metadata;
}

}  // namespace

void write_safetensors(const std::filesystem::path& path, std::span<const TensorToWrite> tensors,
                       const Metadata& metadata, WorkQueue* queue, Checksum checksum) {
  // With the widest types first, every tensor is aligned.
  std::vector<std::reference_wrapper<const TensorToWrite>> order(tensors.begin(), tensors.end());
  std::ranges::sort(order, {}, [](const TensorToWrite& tensor) {
    return std::pair(-size_of(tensor.type.dtype), std::string_view(tensor.name));
  });

  json header = json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  int64_t offset = 0;
  for (const TensorToWrite& tensor : order) {
    if (header.contains(tensor.name)) fail("two tensors are named {}", quote(tensor.name));
    header[tensor.name] = {{"dtype", std::ranges::find(kTypes, tensor.type.dtype, &NamedType::dtype)->name},
                           {"shape", tensor.type.shape},
                           {"data_offsets", {offset, offset + tensor.type.bytes()}}};
    offset += tensor.type.bytes();
  }
  if (checksum == Checksum::kAppended) {
    header[kChecksumTensor] = {
        {"dtype", "I8"}, {"shape", Shape{kChecksumBytes}}, {"data_offsets", {offset, offset + kChecksumBytes}}};
  }
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const uint64_t length = text.size();
  if (length > kMaxHeaderBytes) fail("cannot write {}: its header would have {} bytes", quote_path(path), length);

  const auto in_turn = [&](std::function<void()> work, int64_t bytes = 0) {
    queue != nullptr ? queue->push(std::move(work), bytes) : work();
  };
  // It is opened in its turn too, since an earlier version of it may still be in the queue.
  const auto file = std::make_shared<std::optional<AtomicFile>>();
  const auto crc = std::make_shared<uint32_t>();
  const auto write = [=](std::span<const std::byte> bytes) {
    (*file)->write(bytes);
    if (checksum == Checksum::kNone) return;
    *crc = crc32_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, *crc);
  };
  in_turn([=] {
    file->emplace(path);
    write(std::as_bytes(std::span(&length, 1)));
    write(std::as_bytes(std::span(text)));
  });
  for (const TensorToWrite& tensor : order) {
    HostTensor fetched = tensor.fetch();
    if (fetched.type != tensor.type) fail("{} should be {}, but is {}", quote(tensor.name), tensor.type, fetched.type);
    in_turn([write, bytes = std::move(fetched.bytes)] { write(bytes); }, tensor.type.bytes());
  }
  in_turn([=] {
    if (checksum == Checksum::kAppended) (*file)->write(std::as_bytes(std::span(crc.get(), 1)));
    (*file)->commit();
  });
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : path_(path), file_(path) {
  const std::string source = quote_path(path);
  const std::string_view text = header_of(file_.bytes(), source);
  const std::string_view data = file_.bytes().substr(kLengthBytes + text.size());
  const json header = parse_json_object(text, "the header of " + source);
  for (const auto& item : header.items()) {
    if (item.key() == kMetadataKey) {
      metadata_ = read_metadata(item.value(), source);
    } else {
      entries_[item.key()] = read_entry(item.key(), item.value(), data, source);
    }
  }
  check_tiling(entries_, data, source);
}

void SafetensorsFile::rename(const std::function<std::string(const std::string&)>& name_of) {
  for (const auto& [old_name, entry] : std::exchange(entries_, {})) {
    const std::string name = name_of(old_name);
    if (!name.empty() && !entries_.emplace(name, entry).second) {
      refuse("{} has the tensor {} under another name too", quote_path(path_), quote(old_name));
    }
  }
}

bool SafetensorsFile::matches_checksum() const {
  if (!entries_.contains(kChecksumTensor)) return false;
  const std::span bytes = std::as_bytes(std::span(file_.bytes()));
  const uint32_t crc = crc32_of_all(std::array{bytes.first(bytes.size() - kChecksumBytes)});
  return std::ranges::equal(bytes.last(kChecksumBytes), std::as_bytes(std::span(&crc, 1)));
}

TensorType SafetensorsFile::type(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) refuse("{} has no tensor {}", quote_path(path_), quote(name));
  const std::optional<DType> dtype = dtype_named(found->second.dtype);
  if (!dtype) {
    refuse("tensor {} in {} has the type {}, which whelp does not read; save it as F32, F16 or BF16", quote(name),
           quote_path(path_), quote(found->second.dtype));
  }
  return {*dtype, found->second.shape};
}

TensorView SafetensorsFile::view(const std::string& name) const {
  TensorType stored = type(name);
  return {std::move(stored), std::as_bytes(std::span(entries_.at(name).bytes))};
}

HostTensor SafetensorsFile::read(const std::string& name) const { return view(name).to(type(name).dtype); }

}  // namespace whelp
