#include "weights/gguf_model.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "io/messages.h"
#include "models/families/gpt2.h"
#include "models/families/llama.h"
#include "models/passes.h"
#include "text/chat/encoding.h"
#include "weights/generation_config.h"
#include "weights/gguf_tokenizer.h"

namespace whelp {
namespace {

/// llama.cpp's numbers for "mostly f16" and "mostly q8_0", and for the layout of its blocks.
constexpr int kMostlyF16 = 1;
constexpr int kMostlyQ8 = 7;
constexpr int kQuantizationVersion = 2;

using Renaming = std::pair<std::string_view, std::string_view>;

/// Hugging Face's names and GGUF's, for GPT-2 and then for Llama. Each applies once, where it is found.
constexpr auto kRenamings = std::to_array<Renaming>({
    {"transformer.wte.", "token_embd."},
    {"transformer.wpe.", "position_embd."},
    {"transformer.ln_f.", "output_norm."},
    {"transformer.h.", "blk."},
    {".ln_1.", ".attn_norm."},
    {".attn.c_attn.", ".attn_qkv."},
    {".attn.c_proj.", ".attn_output."},
    {".ln_2.", ".ffn_norm."},
    {".mlp.c_fc.", ".ffn_up."},
    {".mlp.c_proj.", ".ffn_down."},

    {"model.embed_tokens.", "token_embd."},
    {"model.norm.", "output_norm."},
    {"lm_head.", "output."},
    {"model.layers.", "blk."},
    {".input_layernorm.", ".attn_norm."},
    {".self_attn.q_proj.", ".attn_q."},
    {".self_attn.k_proj.", ".attn_k."},
    {".self_attn.v_proj.", ".attn_v."},
    {".self_attn.o_proj.", ".attn_output."},
    {".self_attn.q_norm.", ".attn_q_norm."},
    {".self_attn.k_norm.", ".attn_k_norm."},
    {".post_attention_layernorm.", ".ffn_norm."},
    {".mlp.gate_proj.", ".ffn_gate."},
    {".mlp.up_proj.", ".ffn_up."},
    {".mlp.down_proj.", ".ffn_down."},
});

std::string renamed(std::string name) {
  for (const auto& [ours, theirs] : kRenamings) {
    if (const size_t at = name.find(ours); at != std::string::npos) name.replace(at, ours.size(), theirs);
  }
  return name;
}

/// What an architecture adds to its parameters.
struct Description {
  GgufMetadata metadata;
  std::vector<GgufTensor> tensors;
  /// If not 0, the heads of this size have their queries and keys interleaved.
  int64_t interleaved_head = 0;
};

template <typename Config>
Description common_description(const std::string& name, const Config& config, int64_t hidden) {
  Description description;
  description.metadata.add_text("general.architecture", name);
  description.metadata.add_count(name + ".context_length", config.context);
  description.metadata.add_count(name + ".embedding_length", config.width);
  description.metadata.add_count(name + ".feed_forward_length", hidden);
  description.metadata.add_count(name + ".block_count", config.layers);
  description.metadata.add_count(name + ".attention.head_count", config.heads);
  return description;
}

Description describe(const Gpt2Config& config) {
  Description description = common_description("gpt2", config, 4 * config.width);
  description.metadata.add_float("gpt2.attention.layer_norm_epsilon", config.norm_epsilon);
  return description;
}

std::string family_name(const LlamaConfig& config) {
  switch (config.family) {
    case LlamaConfig::Family::qwen2: return "qwen2";
    case LlamaConfig::Family::qwen3: return "qwen3";
    case LlamaConfig::Family::llama: break;
  }
  return "llama";
}

/// What a config may ask for, but llama.cpp's code for its family lacks. Empty if there is nothing.
std::string_view missing_feature(const LlamaConfig& config) {
  if (config.family == LlamaConfig::Family::llama) return {};
  if (config.rope_scaling) return "Llama 3's rope scaling";
  if (config.output_bias || config.mlp_bias) return "biases in o_proj or the MLP";
  if (config.family == LlamaConfig::Family::qwen2 && config.heads * config.head_size != config.width) {
    return "a head_dim other than hidden_size / num_attention_heads";
  }
  return {};
}

/// llama.cpp divides each pair's plain frequency by these.
GgufTensor frequency_divisors(LlamaConfig config) {
  const std::vector<double> scaled = rotary_frequencies(config);
  config.rope_scaling.reset();
  std::vector<double> divisors = rotary_frequencies(config);
  std::ranges::transform(divisors, scaled, divisors.begin(), std::divides{});
  const TensorType type{DType::f32, {std::ssize(divisors)}};
  return {"rope_freqs.weight", type.shape, GgufType::f32, [=] { return HostTensor::from(type, divisors); }};
}

Description describe(const LlamaConfig& config) {
  const std::string name = family_name(config);
  if (const std::string_view missing = missing_feature(config); !missing.empty()) {
    refuse("llama.cpp cannot run a {} model with {}; --format hf keeps the model as it is", name, missing);
  }
  Description description = common_description(name, config, config.hidden);
  GgufMetadata& metadata = description.metadata;
  metadata.add_count(name + ".vocab_size", config.vocabulary);
  metadata.add_count(name + ".attention.head_count_kv", config.key_heads);
  metadata.add_count(name + ".attention.key_length", config.head_size);
  metadata.add_count(name + ".attention.value_length", config.head_size);
  metadata.add_float(name + ".attention.layer_norm_rms_epsilon", config.norm_epsilon);
  metadata.add_count(name + ".rope.dimension_count", config.head_size);
  metadata.add_float(name + ".rope.freq_base", static_cast<float>(config.rope_theta));
  if (config.rope_scaling) description.tensors.push_back(frequency_divisors(config));
  if (config.family == LlamaConfig::Family::llama) description.interleaved_head = config.head_size;
  return description;
}

Description describe(const Architecture& model) {
  if (const auto* gpt2 = dynamic_cast<const Gpt2*>(&model)) return describe(gpt2->config());
  if (const auto* llama = dynamic_cast<const Llama*>(&model)) return describe(llama->config());
  fail("GGUF has no form for this architecture");
}

/// Hugging Face turns output j of a head together with j + size / 2. llama.cpp's "llama" turns 2j with 2j + 1.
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

GgufTensor converted(const Parameter& parameter, const WeightSource& weight_of, int64_t interleaved_head) {
  GgufTensor tensor{renamed(parameter.name), parameter.shape};
  const auto is_part = [&](std::string_view part) { return tensor.name.find(part) != std::string::npos; };
  const bool transposes = parameter.hidden == HiddenLayout::inputs_by_outputs;
  const bool interleaves = interleaved_head != 0 && (is_part(".attn_q.") || is_part(".attn_k."));
  if (transposes) std::ranges::reverse(tensor.shape);
  tensor.values = [=, &weight_of] {
    HostTensor weight = converted(weight_of(parameter), DType::f32);
    if (transposes) return transposed(weight);
    if (interleaves) return interleaved(weight, interleaved_head);
    return weight;
  };
  return tensor;
}

/// Vectors and positions are small and are added, not multiplied, so they stay in f32.
void choose_types(std::span<GgufTensor> tensors, GgufType matrices, const NoticeCallback& on_notice) {
  int64_t kept_wide = 0;
  for (GgufTensor& tensor : tensors) {
    if (tensor.shape.size() == 1 || tensor.name == "position_embd.weight") continue;
    tensor.type = tensor.shape.back() % kGgufBlock == 0 ? matrices : GgufType::f16;
    if (tensor.type != matrices) ++kept_wide;
  }
  if (kept_wide > 0) {
    notify(on_notice, "q8_0 needs rows that are a multiple of {} long, which leaves {} in f16", kGgufBlock,
           counted(kept_wide, "tensor"));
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
                      const WeightSource& weight_of, GgufType matrices, const NoticeCallback& on_notice) {
  auto [metadata, tensors, interleaved_head] = describe(model);
  metadata.add_count("general.file_type", matrices == GgufType::q8_0 ? kMostlyQ8 : kMostlyF16);
  metadata.add_count("general.quantization_version", kQuantizationVersion);
  add_sampling(metadata, sampling_defaults(tokenizer, on_notice), model.context());
  add_gguf_tokenizer(metadata, tokenizer.vocabulary(), with_end_of_turn(tokenizer), model.vocabulary(), on_notice);
  for (const Parameter& parameter : parameters_of(model)) {
    tensors.push_back(converted(parameter, weight_of, interleaved_head));
  }
  choose_types(tensors, matrices, on_notice);
  write_gguf(path, metadata, tensors);
}

}  // namespace whelp
