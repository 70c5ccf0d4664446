#include "weights/gguf_model.h"

#include <algorithm>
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
    } else {
      metadata.add_float(key, std::get<float>(value));
    }
  }
  return metadata;
}

/// See GgufLayout::Module.
HostTensor interleaved(const HostTensor& tensor, int64_t head_size) {
  const int64_t outputs = tensor.type.shape[0];
  const int64_t row_bytes = tensor.type.bytes() / outputs;
  HostTensor result = HostTensor::zeros(tensor.type);
  for (int64_t row = 0; row < outputs; ++row) {
    const int64_t place = row % head_size;
    const int64_t source = row - place + place / 2 + (place % 2) * (head_size / 2);
    std::copy_n(tensor.bytes.data() + source * row_bytes, row_bytes, result.bytes.data() + row * row_bytes);
  }
  return result;
}

GgufTensor converted(const Parameter& parameter, const WeightReader& weight_of, const GgufLayout::Module& form) {
  GgufTensor tensor{form.name, parameter.shape};
  const bool transposes = parameter.hidden == HiddenLayout::inputs_by_outputs;
  if (transposes) std::ranges::reverse(tensor.shape);
  tensor.values = [=, &weight_of] {
    HostTensor weight = converted(weight_of(parameter), DType::f32);
    if (transposes) weight = transposed(weight);
    if (form.interleaved_head != 0) weight = interleaved(weight, form.interleaved_head);
    if (form.offset != 0) std::ranges::for_each(weight.as<float>(), [&](float& value) { value += form.offset; });
    return weight;
  };
  return tensor;
}

/// Vectors and positions are small and are added, not multiplied, so they stay in f32.
void choose_types(std::span<GgufTensor> tensors, GgufType matrices, const NoticeCallback& on_notice) {
  int64_t kept_in_f16 = 0;
  for (GgufTensor& tensor : tensors) {
    if (tensor.shape.size() == 1 || tensor.name == "position_embd.weight") continue;
    tensor.type = tensor.shape.back() % kGgufBlock == 0 ? matrices : GgufType::f16;
    if (tensor.type != matrices) ++kept_in_f16;
  }
  if (kept_in_f16 > 0) {
    notify(on_notice, "q8_0 needs rows that are a multiple of {} long, which leaves {} in f16", kGgufBlock,
           counted(kept_in_f16, "tensor"));
  }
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
    tensors.push_back(converted(parameter, weight_of, layout.tensor_for(parameter.name)));
  }
  choose_types(tensors, matrices, on_notice);
  write_gguf(path, metadata, tensors);
}

}  // namespace whelp
