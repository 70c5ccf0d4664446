#include "weights/gguf_model.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>
#include <variant>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "io/gguf.h"
#include "io/messages.h"
#include "quant/round_to_blocks.h"
#include "text/chat/encoding.h"
#include "weights/generation_config.h"
#include "weights/gguf_tokenizer.h"

namespace whelp {
namespace {

/// llama.cpp's numbers for "mostly f16", and for the layout of its blocks.
constexpr int kMostlyF16 = 1;
constexpr int kQuantizationVersion = 2;
/// About so many weights are rounded between two writes.
constexpr int64_t kRunWeights = 1 << 23;

GgufMetadata metadata_of(const GgufLayout& layout) {
  GgufMetadata metadata;
  metadata.add_text("general.architecture", layout.architecture);
  for (const auto& [name, value] : layout.metadata) {
    const std::string key = layout.architecture + '.' + name;
    if (const auto* count = std::get_if<int64_t>(&value)) {
      metadata.add_count(key, *count);
    } else if (const auto* text = std::get_if<std::string>(&value)) {
      metadata.add_text(key, *text);
    } else if (const auto* flag = std::get_if<bool>(&value)) {
      metadata.add_flag(key, *flag);
    } else if (const auto* flags = std::get_if<std::vector<bool>>(&value)) {
      metadata.add_flags(key, *flags);
    } else if (const auto* integers = std::get_if<std::vector<int32_t>>(&value)) {
      metadata.add_integers(key, *integers);
    } else {
      metadata.add_float(key, std::get<float>(value));
    }
  }
  return metadata;
}

/// These rows of a weight, with the columns that a tensor takes. Blocks move whole.
HostTensor gathered(const TensorView& weight, std::span<const int64_t> rows, std::span<const int64_t> columns) {
  const DType dtype = weight.type.dtype;
  HostTensor result =
      HostTensor::zeros({dtype, {std::ssize(rows), columns.empty() ? weight.type.columns() : std::ssize(columns)}});
  std::byte* next = result.bytes.data();
  for (const int64_t index : rows) {
    const TensorView row = weight.rows(index, 1);
    if (columns.empty()) next = std::ranges::copy(row.bytes, next).out;
    for (size_t i = 0; i < columns.size(); i += block_of(dtype)) {
      next = std::ranges::copy(row.elements(columns[i], block_of(dtype)).bytes, next).out;
    }
  }
  return result;
}

/// `weight` has a row for each output. It goes in runs of rows, since one table may take gigabytes.
void write_in_form(const TensorView& tensor, const GgufLayout::Module& form, DType dtype,
                   const GgufTensor::Sink& sink) {
  TensorView weight = tensor;
  if (weight.type.shape.size() == 1) weight.type.shape.push_back(1);
  const std::vector<int64_t> rows = form.rows_taken(weight.type.rows());
  const bool is_kept = is_blocks(dtype) && weight.type.dtype == dtype;
  // Of the whole parameter, as when it is loaded.
  const std::vector<float> guessed = is_kept ? std::vector<float>{} : guess_importance(weight, dtype);
  std::vector<float> importance = guessed;
  if (!guessed.empty()) std::ranges::transform(form.columns, importance.begin(), [&](int64_t i) { return guessed[i]; });
  const size_t run = ceil_div(kRunWeights, weight.type.columns());
  for (size_t first = 0; first < rows.size(); first += run) {
    HostTensor part =
        gathered(weight, std::span(rows).subspan(first, std::min(run, rows.size() - first)), form.columns);
    if (form.offset != 0 || form.function) part = part.to(DType::f32);
    if (form.offset != 0) std::ranges::for_each(part.as<float>(), [&](float& value) { value += form.offset; });
    if (form.function) std::ranges::transform(part.as<float>(), part.as<float>().begin(), form.function);
    if (!is_kept) part = round_to_blocks(part, dtype, form.name, importance);
    sink(part.bytes);
  }
}

bool has_file_columns(const Parameter& parameter, DType dtype) {
  return is_blocks(dtype) && parameter.columns_of_blocks(dtype).stride > 1;
}

/// Gives a parameter with a row for each output. Its columns are in their own order, unless it has blocks of the wanted
/// type in that of the file. It reads each once, however many tensors in a row are made of it.
class WeightsByOutput {
 public:
  explicit WeightsByOutput(const StoredWeights& read) : read_(&read) {}

  const StoredWeight& of(const Parameter& parameter, DType wanted) {
    if (name_ == parameter.name) return *weight_;
    weight_.reset();
    weight_ = (*read_)(parameter);
    if (const DType dtype = weight_->type.dtype; !is_blocks(dtype)) {
      if (parameter.hidden == HiddenLayout::inputs_by_outputs) weight_ = transposed(*weight_);
    } else if (dtype != wanted && has_file_columns(parameter, dtype)) {
      weight_ = floats_of(parameter, *weight_);
    }
    name_ = parameter.name;
    return *weight_;
  }

 private:
  const StoredWeights* read_;
  std::string name_;
  std::optional<StoredWeight> weight_;
};

/// Vectors and positions are small and are added, not multiplied, so they stay in f32.
DType float_type_of(const GgufLayout::Module& form, const Shape& shape) {
  return form.stays_f32 || shape.size() == 1 || form.name == "position_embd.weight" ? DType::f32 : DType::f16;
}

void tell_of_fallbacks(std::span<const GgufTensor> tensors, const Mix& mix, const NoticeCallback& on_notice) {
  const auto is_ragged = [&](const GgufTensor& tensor) { return tensor.type.columns() % block_of(mix.type) != 0; };
  int64_t in_small_blocks = 0;
  int64_t in_f16 = 0;
  for (const GgufTensor& tensor : tensors | std::views::filter(is_ragged)) {
    in_small_blocks += is_blocks(tensor.type.dtype) ? 1 : 0;
    in_f16 += tensor.type.dtype == DType::f16 ? 1 : 0;
  }
  std::vector<Phrase> left;
  if (in_small_blocks > 0)
    left.push_back(phrase("{} in smaller blocks with more bits", counted(in_small_blocks, "tensor")));
  if (in_f16 > 0) left.push_back(phrase("{} in f16", counted(in_f16, "tensor")));
  if (left.empty()) return;
  notify(on_notice, "{} needs rows that are a multiple of {} long, which leaves {}", mix.name, block_of(mix.type),
         joined(left, " and "));
}

double bits_per_weight(std::span<const GgufTensor> tensors) {
  int64_t bytes = 0;
  int64_t weights = 0;
  for (const GgufTensor& tensor : tensors) {
    bytes += tensor.type.bytes();
    weights += tensor.type.elements();
  }
  return 8 * static_cast<double>(bytes) / static_cast<double>(weights);
}

void add_sampling(GgufMetadata& metadata, const SamplingDefaults& sampling, int64_t context) {
  if (sampling.top_k) metadata.add_count("general.sampling.top_k", *sampling.top_k);
  for (const auto& [key, value] : {std::pair{"general.sampling.temp", sampling.temperature},
                                   {"general.sampling.top_p", sampling.top_p},
                                   {"general.sampling.min_p", sampling.min_p},
                                   {"general.sampling.penalty_repeat", sampling.repetition_penalty}}) {
    if (value) metadata.add_float(key, static_cast<float>(*value));
  }
  // By itself llama.cpp penalizes only the latest 64 tokens.
  if (sampling.repetition_penalty.value_or(1) != 1) metadata.add_count("general.sampling.penalty_last_n", context);
}

/// whelp also stops at the token with which the chat template ends a turn. llama.cpp must be told of it.
TokenizerInfo with_end_of_turn(const Tokenizer& tokenizer) {
  TokenizerInfo info = tokenizer.info();
  if (!info.chat_template) return info;
  try {
    const std::vector<int32_t> end = tokenizer.encode(chat_template_of(tokenizer).end_of_turn()).span().ids();
    std::vector<int32_t>& ends = info.roles.ends;
    if (end.size() == 1 && tokenizer.is_special(end[0]) && std::ranges::count(ends, end[0]) == 0) {
      ends.push_back(end[0]);
    }
  } catch (const InputError&) {
    return info;  // llama.cpp may read a template that whelp cannot
  }
  return info;
}

}  // namespace

double write_gguf_model(const std::filesystem::path& path, const Architecture& model, const Tokenizer& tokenizer,
                        const StoredWeights& read, const BlockTypes& blocks, const Mix* mix,
                        const NoticeCallback& on_notice) {
  const GgufLayout layout = model.gguf();
  GgufMetadata metadata = metadata_of(layout);
  if (mix != nullptr || blocks.empty())
    metadata.add_count("general.file_type", mix != nullptr ? mix->file_type : kMostlyF16);
  metadata.add_count("general.quantization_version", kQuantizationVersion);
  add_sampling(metadata, sampling_defaults(tokenizer, on_notice), model.context());
  add_gguf_tokenizer(metadata, tokenizer.vocabulary(), with_end_of_turn(tokenizer), model.vocabulary(), on_notice);
  std::vector<GgufTensor> tensors;
  for (const auto& constant : layout.constants) {
    const TensorType type{DType::f32, {std::ssize(constant.second)}};
    tensors.push_back(
        {constant.first, type, [=](const auto& sink) { sink(HostTensor::from(type, constant.second).bytes); }});
  }
  WeightsByOutput weights(read);
  for (const Parameter& parameter : parameters_of(model)) {
    for (const GgufLayout::Module& form : layout.tensors_for(parameter.name)) {
      const Shape shape = form.shape_for(parameter);
      const TensorType type{blocks.contains(parameter.name) ? blocks.at(parameter.name) : float_type_of(form, shape),
                            shape};
      tensors.push_back({form.name, type, [=, &weights](const auto& sink) {
                           const StoredWeight& weight = weights.of(parameter, type.dtype);
                           GgufLayout::Module remaining = form;
                           if (has_file_columns(parameter, weight.type.dtype)) remaining.columns.clear();
                           write_in_form(weight, remaining, type.dtype, sink);
                         }});
    }
  }
  if (mix != nullptr) tell_of_fallbacks(tensors, *mix, on_notice);
  write_gguf(path, metadata, tensors);
  return bits_per_weight(tensors);
}

}  // namespace whelp
