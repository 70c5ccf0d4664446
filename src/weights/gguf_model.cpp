#include "weights/gguf_model.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <variant>

#include "core/error.h"
#include "io/messages.h"
#include "text/chat/encoding.h"
#include "weights/generation_config.h"
#include "weights/gguf_tokenizer.h"

namespace whelp {
namespace {

/// llama.cpp's numbers for "mostly f16" and "mostly q8_0", and for the layout of its blocks.
constexpr int kMostlyF16 = 1;
constexpr int kMostlyQ8 = 7;
constexpr int kQuantizationVersion = 2;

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

std::vector<int64_t> indices(int64_t count) {
  std::vector<int64_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

/// The rows that a tensor takes of so many. See GgufLayout::Module.
std::vector<int64_t> rows_taken(const GgufLayout::Module& form, int64_t count) {
  std::vector<int64_t> rows = form.rows.empty() ? indices(count) : form.rows;
  if (const int64_t head = form.interleaved_head; head != 0) {
    for (int64_t& row : rows) row += (row % head) / 2 + (row % 2) * (head / 2) - row % head;
  }
  return rows;
}

int64_t row_length(const Shape& shape) { return shape.size() == 1 ? 1 : shape.back(); }

/// The weight may be of any float type, and the result is f32.
HostTensor in_form(const HostTensor& weight, const GgufLayout::Module& form, const Shape& shape) {
  const int64_t length = row_length(weight.type.shape);
  HostTensor result = HostTensor::zeros({DType::f32, shape});
  auto next = result.as<float>().begin();
  for (const int64_t index : rows_taken(form, weight.type.elements() / length)) {
    const HostTensor floats = TensorView(weight).elements(index * length, length).to(DType::f32);
    const std::span row = floats.as<float>();
    if (form.columns.empty()) next = std::ranges::copy(row, next).out;
    for (const int64_t column : form.columns) *next++ = row[column];
  }
  if (form.offset != 0) std::ranges::for_each(result.as<float>(), [&](float& value) { value += form.offset; });
  if (form.function) std::ranges::transform(result.as<float>(), result.as<float>().begin(), form.function);
  return result;
}

Shape shape_in_form(const Parameter& parameter, const GgufLayout::Module& form) {
  Shape shape = parameter.shape;
  if (parameter.hidden == HiddenLayout::inputs_by_outputs) std::ranges::reverse(shape);
  if (!form.rows.empty())
    shape = shape.size() == 1 ? Shape{std::ssize(form.rows)} : Shape{std::ssize(form.rows), shape.back()};
  if (!form.columns.empty()) shape.back() = std::ssize(form.columns);
  if (form.shape.empty()) return shape;
  const TensorType taken{DType::f32, shape};
  const TensorType wanted{DType::f32, form.shape};
  if (taken.elements() != wanted.elements()) fail("{} is {}, which cannot become {}", form.name, taken, wanted);
  return form.shape;
}

/// Vectors and positions are small and are added, not multiplied, so they stay in f32.
GgufType type_for(const GgufTensor& tensor, const GgufLayout::Module& form, GgufType matrices) {
  if (form.stays_f32 || tensor.shape.size() == 1 || tensor.name == "position_embd.weight") return GgufType::f32;
  return tensor.shape.back() % kGgufBlock == 0 ? matrices : GgufType::f16;
}

GgufTensor converted(const Parameter& parameter, const WeightReader& weight_of, const GgufLayout::Module& form,
                     GgufType matrices) {
  GgufTensor tensor{form.name, shape_in_form(parameter, form)};
  tensor.type = type_for(tensor, form, matrices);
  tensor.values = [parameter, form, shape = tensor.shape, &weight_of] {
    const HostTensor weight = weight_of(parameter);
    if (parameter.hidden == HiddenLayout::inputs_by_outputs) return in_form(transposed(weight), form, shape);
    return in_form(weight, form, shape);
  };
  return tensor;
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

void write_gguf_model(const std::filesystem::path& path, const Architecture& model, const Tokenizer& tokenizer,
                      const WeightReader& weight_of, GgufType matrices, const NoticeCallback& on_notice) {
  const GgufLayout layout = model.gguf();
  GgufMetadata metadata = metadata_of(layout);
  metadata.add_count("general.file_type", matrices == GgufType::q8_0 ? kMostlyQ8 : kMostlyF16);
  metadata.add_count("general.quantization_version", kQuantizationVersion);
  add_sampling(metadata, sampling_defaults(tokenizer, on_notice), model.context());
  add_gguf_tokenizer(metadata, tokenizer.vocabulary(), with_end_of_turn(tokenizer), model.vocabulary(), on_notice);
  std::vector<GgufTensor> tensors;
  for (const auto& constant : layout.constants) {
    const TensorType type{DType::f32, {std::ssize(constant.second)}};
    tensors.push_back(
        {constant.first, type.shape, GgufType::f32, [=] { return HostTensor::from(type, constant.second); }});
  }
  for (const Parameter& parameter : parameters_of(model)) {
    for (const GgufLayout::Module& form : layout.tensors_for(parameter.name)) {
      tensors.push_back(converted(parameter, weight_of, form, matrices));
    }
  }
  if (const auto in_f16 = std::ranges::count(tensors, GgufType::f16, &GgufTensor::type);
      in_f16 > 0 && matrices != GgufType::f16) {
    notify(on_notice, "q8_0 needs rows that are a multiple of {} long, which leaves {} in f16", kGgufBlock,
           counted(in_f16, "tensor"));
  }
  write_gguf(path, metadata, tensors);
}

}  // namespace whelp
