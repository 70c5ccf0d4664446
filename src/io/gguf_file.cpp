#include "io/gguf_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "io/messages.h"
#include "io/signatures.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using Values = std::map<std::string_view, GgufFile::Value>;

constexpr int64_t kMostKeys = 1 << 12;
constexpr int64_t kMostTensors = 1 << 16;
constexpr int64_t kMostShards = 1 << 10;
constexpr int64_t kMostEntries = 1 << 22;
/// A setting may have an entry for each layer.
constexpr int64_t kMostEntriesInSetting = 1 << 10;
constexpr int64_t kLongestName = 1 << 10;
constexpr int64_t kMostHeaderBytes = 1 << 27;
constexpr int64_t kMostDimensions = 4;
constexpr int64_t kMostElements = int64_t{1} << 48;

/// Calls visit(a zero of the type) for a kind of number.
auto visit_number(GgufKind kind, const auto& visit) {
  switch (kind) {
    case GgufKind::i8: return visit(int8_t{});
    case GgufKind::u16: return visit(uint16_t{});
    case GgufKind::i16: return visit(int16_t{});
    case GgufKind::u32: return visit(uint32_t{});
    case GgufKind::i32: return visit(int32_t{});
    case GgufKind::f32: return visit(float{});
    case GgufKind::u64: return visit(uint64_t{});
    case GgufKind::i64: return visit(int64_t{});
    case GgufKind::f64: return visit(double{});
    default: return visit(uint8_t{});
  }
}

template <typename T>
T stored_at(std::string_view bytes, size_t index = 0) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof(T)], sizeof(T));
  return value;
}

/// JSON takes only UTF-8, and what is not comes out differently as it is replaced or ignored.
bool is_utf8(std::string_view text) {
  using Handler = nlohmann::json::error_handler_t;
  const nlohmann::json string = text;
  return string.dump(-1, ' ', false, Handler::replace) == string.dump(-1, ' ', false, Handler::ignore);
}

/// Reads one file's header from front to back, and never past its end.
class HeaderReader {
 public:
  HeaderReader(std::string_view file, std::string name) : file_(file), name_(std::move(name)) {}

  /// Adds its tensors, and gives its keys.
  Values read(std::map<std::string, TensorView>& tensors) {
    read_version();
    const int64_t tensor_count = count<uint64_t>("tensors", kMostTensors - std::ssize(tensors));
    Values values;
    for (int64_t left = count<uint64_t>("keys", kMostKeys); left > 0; --left) {
      const std::string_view key = name();
      if (!values.emplace(key, value()).second) damaged("it has the key {} twice", quote(key));
    }
    std::vector<Placed> placed;
    while (std::ssize(placed) < tensor_count) placed.push_back(tensor());
    place(placed, alignment_in(values), tensors);
    return values;
  }

 private:
  struct Placed {
    std::string_view name;
    TensorType type;
    uint64_t offset = 0;
  };

  template <typename... Args>
  [[noreturn]] void damaged(fmt::format_string<Args...> cause, Args&&... args) const {
    refuse("{} is damaged: {}; copy or download it again", name_, fmt::format(cause, std::forward<Args>(args)...));
  }

  std::string_view take(uint64_t bytes) {
    if (bytes > file_.size() - at_) damaged("its header goes on past its end");
    if (at_ + bytes > kMostHeaderBytes) refuse("{} has a header of over {} MiB", name_, kMostHeaderBytes >> 20);
    return file_.substr(std::exchange(at_, at_ + bytes), bytes);
  }

  template <typename T>
  T next() {
    return stored_at<T>(take(sizeof(T)));
  }

  template <typename T>
  int64_t count(std::string_view what, int64_t most) {
    const T stated = next<T>();
    if (std::cmp_greater(stated, most)) damaged("it claims {} {}, and whelp reads at most {}", stated, what, most);
    return static_cast<int64_t>(stated);
  }

  std::string_view name() { return take(count<uint64_t>("bytes in a name", kLongestName)); }

  void read_version() {
    if (const auto format = recognize_format(file_.substr(0, 4096))) {
      refuse("{} is {}; {}", name_, format->name, format->remedy);
    }
    if (!file_.starts_with(kGgufMagic)) refuse("{} is not a GGUF file: it does not begin with {}", name_, kGgufMagic);
    take(kGgufMagic.size());
    const auto version = next<uint32_t>();
    if (version != 0 && version % (1 << 24) == 0) refuse("{} is big-endian, which whelp does not read", name_);
    if (version != 2 && version != kGgufVersion) {
      refuse("{} is in version {} of GGUF, and whelp reads versions 2 and {}", name_, version, kGgufVersion);
    }
  }

  GgufKind kind() {
    const auto number = next<uint32_t>();
    if (number > static_cast<uint32_t>(GgufKind::f64)) damaged("a value is of the unknown kind {}", number);
    return static_cast<GgufKind>(number);
  }

  GgufFile::Value value() {
    GgufFile::Value value{kind()};
    if (value.kind == GgufKind::array) {
      value = {kind(), true, count<uint64_t>("entries in a list", kMostEntries)};
      if (value.kind == GgufKind::array) damaged("it has a list of lists");
    }
    const size_t start = at_;
    if (value.kind == GgufKind::text) {
      for (int64_t i = 0; i < value.count; ++i) take(next<uint64_t>());
    } else {
      take(value.count * visit_number(value.kind, [](auto zero) { return sizeof(zero); }));
    }
    value.bytes = file_.substr(start, at_ - start);
    return value;
  }

  [[nodiscard]] DType dtype_of(std::string_view tensor, uint32_t number) const {
    const auto* const type = std::ranges::find(kGgufTensorTypes, number, &GgufTensorType::number);
    const bool is_named = type != kGgufTensorTypes.end();
    if (is_named && type->dtype) return *type->dtype;
    std::vector<std::string_view> known;
    for (const GgufTensorType& one : kGgufTensorTypes) {
      if (one.dtype) known.push_back(one.name);
    }
    refuse("{}: tensor {} is of type {}, but whelp reads only {}; take another file of the model, such as its Q4_K_M",
           name_, quote(tensor), is_named ? std::string(type->name) : fmt::to_string(number), fmt::join(known, ", "));
  }

  Placed tensor() {
    Placed tensor{name()};
    Shape& shape = tensor.type.shape;
    int64_t elements = 1;
    for (int64_t left = count<uint32_t>("dimensions in a tensor", kMostDimensions); left > 0; --left) {
      const auto size = next<int64_t>();
      if (size < 1 || size > kMostElements / elements) damaged("tensor {} has a size of {}", quote(tensor.name), size);
      elements *= size;
      shape.insert(shape.begin(), size);
    }
    tensor.type.dtype = dtype_of(tensor.name, next<uint32_t>());
    if (tensor.type.columns() % block_of(tensor.type.dtype) != 0) {
      damaged("tensor {} is {}, whose rows are not whole blocks", quote(tensor.name), tensor.type);
    }
    tensor.offset = next<uint64_t>();
    return tensor;
  }

  [[nodiscard]] int64_t alignment_in(const Values& values) const {
    const auto found = values.find("general.alignment");
    if (found == values.end()) return kGgufAlignment;
    const GgufFile::Value& value = found->second;
    const uint32_t alignment = value.kind == GgufKind::u32 && !value.is_list ? stored_at<uint32_t>(value.bytes) : 0;
    if (alignment < 8 || !std::has_single_bit(alignment)) damaged("general.alignment is not 8 or a higher power of 2");
    return alignment;
  }

  void place(std::vector<Placed>& placed, int64_t alignment, std::map<std::string, TensorView>& tensors) const {
    const size_t start = std::min<size_t>(round_up(static_cast<int64_t>(at_), alignment), file_.size());
    const std::span data = std::as_bytes(std::span(file_.substr(start)));
    std::ranges::stable_sort(placed, {}, &Placed::offset);
    uint64_t end = 0;
    for (const auto& [name, type, offset] : placed) {
      const uint64_t bytes = type.bytes();
      if (offset % alignment != 0) damaged("tensor {} does not begin at a multiple of {}", quote(name), alignment);
      if (offset < end) damaged("tensor {} overlaps another", quote(name));
      if (offset > data.size() || bytes > data.size() - offset) damaged("it ends before tensor {} does", quote(name));
      if (!tensors.emplace(name, TensorView{type, data.subspan(offset, bytes)}).second) {
        damaged("tensor {} occurs twice", quote(name));
      }
      end = offset + bytes;
    }
  }

  std::string_view file_;
  std::string name_;
  size_t at_ = 0;
};

/// Of a value that is no text.
double number_at(const GgufFile::Value& value, size_t index) {
  return visit_number(value.kind, [&]<typename T>(T) { return static_cast<double>(stored_at<T>(value.bytes, index)); });
}

/// Nothing unless it is a number from 0 to 2³¹ − 1.
std::optional<int32_t> count_in(const Values& values, std::string_view key) {
  const auto found = values.find(key);
  if (found == values.end() || found->second.is_list || found->second.kind == GgufKind::text) return std::nullopt;
  const double number = number_at(found->second, 0);
  if (!(number >= 0 && number <= std::numeric_limits<int32_t>::max())) return std::nullopt;
  return static_cast<int32_t>(number);
}

}  // namespace

bool is_gguf_file(const fs::path& path) {
  std::error_code error;
  return fs::is_regular_file(path, error) &&
         (path.extension() == ".gguf" || read_file_start(path, kGgufMagic.size()) == kGgufMagic);
}

GgufFile::GgufFile(const fs::path& path) : name_(quote_path(path)) {
  values_ = open_shard(path);
  if (count("split.count").value_or(0) > 1) open_other_shards(path);
}

Values GgufFile::open_shard(const fs::path& path) {
  return HeaderReader(shards_.emplace_back(path).bytes(), quote_path(path)).read(tensors_);
}

void GgufFile::open_other_shards(const fs::path& first) {
  const std::optional<GgufShard> shard = GgufShard::parse(first.filename().string());
  const int32_t shards = count("split.count").value_or(0);
  if (shards > kMostShards) refuse("{} is one of {} shards, and whelp reads at most {}", name_, shards, kMostShards);
  if (!shard || shard->count != shards) {
    refuse("{} is one of {} shards, whose names must end as in {}", name_, shards,
           GgufShard{.count = shards}.name_of(1));
  }
  if (shard->number != 1 || count("split.no") != 0) {
    refuse("{} is not the model's first shard; give {}", name_, quote(shard->name_of(1)));
  }
  for (int number = 2; number <= shards; ++number) {
    const fs::path path = first.parent_path() / shard->name_of(number);
    if (std::error_code error; !fs::exists(path, error)) {
      refuse("the shard {} is missing; copy or download it again", quote_path(path));
    }
    const Values own = open_shard(path);
    if (count_in(own, "split.no") != number - 1 || count_in(own, "split.count") != shards) {
      refuse("{} is not shard {} of {}, as its name says", quote_path(path), number, shards);
    }
  }
  if (const auto stated = count("split.tensors.count"); stated != std::ssize(tensors_)) {
    refuse("the shards of {} do not belong together: they have {} tensors, not {}", name_, tensors_.size(),
           stated.value_or(0));
  }
}

void GgufFile::refuse_value(std::string_view key, std::string_view wanted) const {
  refuse("{} is damaged: {} is not {}", name_, quote(key), wanted);
}

std::optional<bool> GgufFile::flag(std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return std::nullopt;
  if (found->second.is_list || found->second.kind != GgufKind::flag) refuse_value(key, "true or false");
  return number_at(found->second, 0) != 0;
}

std::optional<int32_t> GgufFile::count(std::string_view key) const {
  const std::optional<int32_t> number = count_in(values_, key);
  if (!number && values_.contains(key)) refuse_value(key, "a count");
  return number;
}

std::optional<std::string_view> GgufFile::text(std::string_view key) const {
  if (!values_.contains(key)) return std::nullopt;
  const std::vector<std::string_view> all = texts(key);
  if (all.size() != 1 || !is_utf8(all.front())) refuse_value(key, "one text in UTF-8");
  return all.front();
}

std::vector<std::string_view> GgufFile::texts(std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return {};
  if (found->second.kind != GgufKind::text) refuse_value(key, "text");
  std::vector<std::string_view> all(found->second.count);
  std::string_view rest = found->second.bytes;
  for (std::string_view& one : all) {
    one = rest.substr(sizeof(uint64_t), stored_at<uint64_t>(rest));
    rest.remove_prefix(sizeof(uint64_t) + one.size());
  }
  return all;
}

std::vector<double> GgufFile::numbers(std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return {};
  if (found->second.kind == GgufKind::text) refuse_value(key, "made of numbers");
  std::vector<double> all(found->second.count);
  for (size_t i = 0; i < all.size(); ++i) {
    all[i] = number_at(found->second, i);
    if (std::isnan(all[i])) refuse_value(key, "made of numbers");
  }
  return all;
}

nlohmann::json GgufFile::setting(std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return nullptr;
  const Value& value = found->second;
  if (value.kind == GgufKind::text) return text(key).value_or("");
  if (value.count > kMostEntriesInSetting) refuse_value(key, "a short list");
  nlohmann::json entries = nlohmann::json::array();
  for (int64_t i = 0; i < value.count; ++i) {
    if (!std::isfinite(number_at(value, i))) refuse_value(key, "finite");
    // By way of its digits, so that an f32 gives 0.2 and not 0.20000000298023224.
    const std::string digits =
        visit_number(value.kind, [&]<typename T>(T) { return fmt::to_string(stored_at<T>(value.bytes, i)); });
    entries.push_back(value.kind == GgufKind::flag ? nlohmann::json(digits != "0") : nlohmann::json::parse(digits));
  }
  return value.is_list ? entries : entries.front();
}

}  // namespace whelp
