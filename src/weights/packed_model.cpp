#include "weights/packed_model.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/checksum.h"
#include "io/json.h"
#include "io/messages.h"
#include "text/files/tokenizer_json.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr std::string_view kFormat = "whelp-packed";
constexpr std::string_view kVersion = "2";
/// It lacks kInfoKey.
constexpr std::string_view kFirstVersion = "1";
constexpr const char* kInfoKey = "tokenizer_info";

std::string codes_key(const Parameter& matrix) { return matrix.name + ".codes"; }
std::string scales_key(const Parameter& matrix) { return matrix.name + ".scales"; }

/// The floats, or else the codes and then the scales.
std::vector<TensorSource::Entry> layout_of(const Parameter& parameter) {
  if (!is_low_bit(parameter)) return {{parameter.name, {DType::f32, stored_shape(parameter)}}};
  Shape shape{parameter.shape[0] / parameter.matrices(),
              packed_row_bytes(parameter.shape[1], bits_of(parameter.quantization.weights))};
  if (stored_shape(parameter).size() == 3) shape.insert(shape.begin(), parameter.matrices());
  return {{codes_key(parameter), {DType::i8, shape}}, {scales_key(parameter), {DType::f32, {parameter.matrices()}}}};
}

/// `bytes_of` gives a tensor's bytes from its entry in `tensors`, which is sorted by name.
std::string checksum_of(const Metadata& metadata, const auto& tensors, const auto& bytes_of) {
  uint32_t sum = crc32_of(metadata.at("tokenizer"), crc32_of(metadata.at("config")));
  if (metadata.contains(kInfoKey)) sum = crc32_of(metadata.at(kInfoKey), sum);
  for (const auto& [name, tensor] : tensors) sum = crc32_of(std::invoke(bytes_of, tensor), sum);
  return fmt::format("{:08x}", sum);
}

bool is_finite(const HostTensor& tensor) {
  return std::ranges::all_of(tensor.as<float>(), [](float value) { return std::isfinite(value); });
}

[[noreturn]] void refuse_damaged(const SafetensorsFile& file, std::string_view cause) {
  refuse("{} is damaged: {}; copy or export it again", quote_path(file.path()), cause);
}

const std::string& metadata_at(const SafetensorsFile& file, const char* key) {
  const auto found = file.metadata().find(key);
  if (found == file.metadata().end()) refuse_damaged(file, fmt::format("its metadata has no {}", key));
  return found->second;
}

json json_at(const SafetensorsFile& file, const char* key) {
  return parse_json_object(metadata_at(file, key), fmt::format("the {} in {}", key, quote_path(file.path())));
}

json info_json(const TokenizerInfo& info) {
  const TokenRoles& roles = info.roles;
  json saved{{"eos", roles.ends}, {"prefix", roles.first}, {"suffix", roles.last}, {"files", info.files}};
  for (const auto& [key, id] : {std::pair{"bos", roles.begin}, {"pad", roles.padding}, {"unk", roles.unknown}}) {
    if (id) saved[key] = *id;
  }
  if (info.chat_template) saved["chat_template"] = *info.chat_template;
  return saved;
}

TokenizerInfo read_info(const SafetensorsFile& file, int64_t vocabulary) {
  const json saved = json_at(file, kInfoKey);
  const auto checked = [&](const json& id) {
    if (!id.is_number_unsigned() || std::cmp_greater_equal(id.get<uint64_t>(), vocabulary)) {
      refuse_damaged(file, fmt::format("its {} has {} for a token's id", kInfoKey, excerpt(id)));
    }
    return id.get<int32_t>();
  };
  const auto id_at = [&](const char* key) {
    return saved.contains(key) ? std::optional(checked(saved[key])) : std::nullopt;
  };
  const auto ids_at = [&](const char* key) {
    std::vector<int32_t> ids;
    for (const json& id : member(saved, key)) ids.push_back(checked(id));
    return ids;
  };
  TokenizerInfo info{.roles = {.begin = id_at("bos"),
                               .ends = ids_at("eos"),
                               .padding = id_at("pad"),
                               .unknown = id_at("unk"),
                               .first = ids_at("prefix"),
                               .last = ids_at("suffix")}};
  try {
    if (saved.contains("chat_template")) info.chat_template = saved["chat_template"].get<std::string>();
    saved.at("files").get_to(info.files);
  } catch (const json::exception&) {
    refuse_damaged(file, fmt::format("the chat_template or the files of its {} are not text", kInfoKey));
  }
  return info;
}

/// Kernels count on what is checked here: some negate a code, and some sum over whole words.
void check_codes(const SafetensorsFile& file, const Parameter& matrix) {
  const std::string key = codes_key(matrix);
  const int bits = bits_of(matrix.quantization.weights);
  const int64_t columns = matrix.shape[1];
  const int64_t row_bytes = packed_row_bytes(columns, bits);
  const auto* row = reinterpret_cast<const uint8_t*>(file.entries().at(key).bytes.data());
  for (int64_t r = 0; r < matrix.shape[0]; ++r, row += row_bytes) {
    const auto refuse_row = [&](std::string_view what) {
      refuse_damaged(file, fmt::format("row {} of tensor {} has {}", r, quote(key), what));
    };
    for (const uint8_t byte : std::span(row, row_bytes)) {
      if (bits == 8 && byte == 0x80) refuse_row("the code -128");
      if (bits == 2 && (byte & byte >> 1 & 0x55) != 0) refuse_row("the 2-bit field 3, which is no ternary code");
    }
    for (int64_t bit = columns * bits; bit < row_bytes * 8; ++bit) {
      if (packed_code(row, bit, 1) > 0) refuse_row("padding that is not 0");
    }
  }
}

void check_scales(const SafetensorsFile& file, const Parameter& matrix) {
  for (const double scale : file.read(scales_key(matrix)).values()) {
    if (std::isfinite(scale) && scale > 0) continue;
    refuse_damaged(file, fmt::format("tensor {} holds {}, but a scale is finite and above 0", quote(scales_key(matrix)),
                                     static_cast<float>(scale)));
  }
}

class PackedSource final : public ModelSource {
 public:
  explicit PackedSource(SafetensorsFile file) : file_(std::move(file)) {
    if (const std::string& version = metadata_at(file_, "version"); version != kVersion && version != kFirstVersion) {
      refuse("{} is a packed model of version {}, and this whelp reads up to version {}; use a newer whelp",
             quote_path(file_.path()), quote(version), kVersion);
    }
  }

  [[nodiscard]] json config() const override { return json_at(file_, "config"); }
  [[nodiscard]] std::string config_origin() const override { return "the config in " + quote_path(file_.path()); }
  [[nodiscard]] const Metadata& metadata() const override { return file_.metadata(); }

  [[nodiscard]] std::unique_ptr<Tokenizer> tokenizer() const override {
    auto result = read_tokenizer(json_at(file_, "tokenizer"), quote_path(file_.path()) + ": its tokenizer");
    if (metadata_at(file_, "version") != kFirstVersion) result->set_info(read_info(file_, result->size()));
    return result;
  }

  [[nodiscard]] StoredWeight read(const Parameter& parameter) const override {
    if (!is_low_bit(parameter)) return file_.view(parameter.name);
    StoredWeight matrix = file_.view(codes_key(parameter));
    matrix.type.shape = {matrix.type.rows(), matrix.type.columns()};
    matrix.scales = file_.view(scales_key(parameter));
    return matrix;
  }

 private:
  [[nodiscard]] Names names() const override { return {quote_path(file_.path()), "its config"}; }
  [[nodiscard]] std::vector<std::string> keys() const override { return keys_of(file_.entries()); }
  [[nodiscard]] TensorType type(const std::string& key) const override { return file_.type(key); }
  [[nodiscard]] std::vector<Entry> entries_for(const Parameter& parameter) const override {
    return layout_of(parameter);
  }

  void check_contents(std::span<const Parameter> parameters) const override {
    for (const Parameter& parameter : parameters) {
      if (is_low_bit(parameter)) {
        check_codes(file_, parameter);
        check_scales(file_, parameter);
      } else if (!is_finite(file_.view(parameter.name).to(DType::f32))) {
        refuse_damaged(file_, fmt::format("tensor {} is not finite", quote(parameter.name)));
      }
    }
    if (metadata_at(file_, "crc32") != checksum_of(metadata(), file_.entries(), &SafetensorsFile::Entry::bytes)) {
      refuse_damaged(file_, "its contents do not match its checksum");
    }
  }

  SafetensorsFile file_;
};

SafetensorsFile open_packed_file(const std::filesystem::path& path) try {
  SafetensorsFile file(path);
  const auto format = file.metadata().find("format");
  if (format == file.metadata().end() || format->second != kFormat) {
    refuse("{} is a safetensors file, but not a packed model", quote_path(path));
  }
  return file;
} catch (const InputError& error) {
  refuse("{} (a model is a folder with config.json, or a file from {})", error,
         command("export", {option("format", "packed")}));
}

}  // namespace

std::unique_ptr<ModelSource> open_packed_model(const std::filesystem::path& path) {
  return std::make_unique<PackedSource>(open_packed_file(path));
}

void write_packed_model(const std::filesystem::path& path, const Architecture& model, const Tokenizer& tokenizer,
                        const WeightReader& weight_of) {
  const std::vector<Parameter> parameters = parameters_of(model);
  std::map<std::string, HostTensor> tensors;
  for (const Parameter& parameter : parameters) {
    HostTensor weight = converted(weight_of(parameter), DType::f32);
    if (!is_finite(weight)) {
      refuse("tensor {} is not finite: the model is damaged, or its training diverged", quote(parameter.name));
    }
    if (is_low_bit(parameter)) {
      PackedMatrix matrix = pack_matrix(parameter, weight);
      tensors[codes_key(parameter)] = std::move(matrix.codes);
      tensors[scales_key(parameter)] = std::move(matrix.scales);
    } else {
      tensors[parameter.name] = to_stored_layout(parameter, std::move(weight));
    }
  }

  Metadata metadata{{"format", std::string(kFormat)},
                    {"version", std::string(kVersion)},
                    {"config", model.config_json().dump()},
                    {"tokenizer", tokenizer.tokenizer_json().dump()},
                    {kInfoKey, info_json(tokenizer.info()).dump(-1, ' ', false, json::error_handler_t::replace)}};
  metadata["crc32"] = checksum_of(metadata, tensors, [](const HostTensor& tensor) {
    return std::string_view(tensor.as<char>().data(), tensor.bytes.size());
  });
  std::vector<TensorToWrite> list;
  for (const Parameter& parameter : parameters) {
    for (const TensorSource::Entry& entry : layout_of(parameter)) {
      const auto fetch = [&tensors, entry] { return HostTensor{entry.type, std::move(tensors.at(entry.key).bytes)}; };
      list.push_back({entry.key, entry.type, fetch});
    }
  }
  write_safetensors(path, list, metadata);
}

}  // namespace whelp
