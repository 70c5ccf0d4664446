#include "weights/gguf_mix.h"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "core/error.h"

namespace whelp {
namespace {

constexpr auto kMixes = std::to_array<Mix>({{"q8_0", DType::q8_0, 7},
                                            {"q6_k", DType::q6_k, 18},
                                            {"q5_k_m", DType::q5_k, 17, true},
                                            {"q4_k_m", DType::q4_k, 15, true},
                                            {"q4_0", DType::q4_0, 2},
                                            {"tq2_0", DType::tq2_0, 37}});

enum class Role : uint8_t { head, embedding, keys, values, attention_output, mlp_output, other, floats };

struct Matrix {
  const Parameter* parameter;
  Role role;
  /// The order of its columns in a GGUF file, unless that is their own.
  std::vector<int64_t> columns;
};

Role role_in_gguf(const GgufLayout::Module& form) {
  const auto is = [&](std::string_view name) { return form.name.ends_with(fmt::format(".{}.weight", name)); };
  if (form.stays_f32 || form.name == "position_embd.weight" || form.name == "per_layer_model_proj.weight") {
    return Role::floats;
  }
  if (is("attn_v") || is("attn_qkv")) return Role::values;
  if (is("attn_k")) return Role::keys;
  if (is("attn_output")) return Role::attention_output;
  return is("ffn_down") || is("ffn_down_exps") ? Role::mlp_output : Role::other;
}

std::optional<GgufLayout> layout_of(const Architecture& model) {
  try {
    return model.has_gguf() ? std::optional(model.gguf()) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::vector<Matrix> matrices_of(const Architecture& model, const std::vector<Parameter>& parameters) {
  const std::optional<GgufLayout> layout = layout_of(model);
  const bool is_tied = std::ranges::any_of(parameters, [](const Parameter& p) { return p.is_head && p.is_embedding; });
  std::vector<Matrix> matrices;
  for (const Parameter& parameter : parameters) {
    if (!parameter.takes_blocks()) continue;
    Matrix matrix{&parameter, Role::other};
    if (layout) {
      const std::vector<GgufLayout::Module> forms = layout->tensors_for(parameter.name);
      if (!forms.empty()) matrix = {&parameter, role_in_gguf(forms.front()), forms.front().columns};
    }
    if (matrix.role == Role::floats) continue;
    if (parameter.is_embedding || parameter.is_extra_embedding) matrix.role = is_tied ? Role::head : Role::embedding;
    if (parameter.is_head) matrix.role = Role::head;
    matrices.push_back(matrix);
  }
  return matrices;
}

/// Of the matrices of one role: the first and the last eighth, and every third between them.
bool gets_more_bits(int64_t index, int64_t count) {
  return index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
}

/// Where a few more bits cost little: beside eight experts, and in the narrow values of a model of 70B.
struct Proportions {
  bool has_eight_experts = false;
  bool has_eighty_layers = false;
};

DType wanted_type(const Mix& mix, Role role, bool is_favoured, const Proportions& model) {
  const DType favoured = mix.is_medium && is_favoured ? DType::q6_k : mix.type;
  switch (role) {
    case Role::head: return mix.type == DType::q8_0 ? mix.type : DType::q6_k;
    case Role::embedding: return mix.type == DType::tq2_0 ? DType::q4_k : mix.type;
    case Role::keys: return model.has_eight_experts ? DType::q8_0 : mix.type;
    case Role::values:
      if (model.has_eight_experts) return DType::q8_0;
      return model.has_eighty_layers && favoured == DType::q4_k ? DType::q5_k : favoured;
    case Role::attention_output: return model.has_eight_experts && mix.type == DType::q4_k ? DType::q5_k : mix.type;
    case Role::mlp_output: return favoured;
    default: return mix.type;
  }
}

/// Its blocks of 32 are at least as fine.
DType fallback_of(DType type) {
  switch (type) {
    case DType::tq2_0: return DType::q4_0;
    case DType::q4_k: return DType::q5_0;
    case DType::q5_k: return DType::q5_1;
    case DType::q6_k: return DType::q8_0;
    default: return type;
  }
}

/// Rows must be whole blocks, and the same ones in whelp's order of columns as in the file's.
bool fits(const Matrix& matrix, DType type) {
  const int64_t block = block_of(type);
  for (int64_t i = 0; i < std::ssize(matrix.columns); ++i) {
    const int64_t start = matrix.columns[i - i % block];
    if (start % block != 0 || matrix.columns[i] != start + i % block) return false;
  }
  return matrix.parameter->shape_of_blocks()[1] % block == 0;
}

}  // namespace

const Mix* find_mix(std::string_view name) {
  const auto* found = std::ranges::find(kMixes, name, &Mix::name);
  return found == kMixes.end() ? nullptr : found;
}

std::string mix_names() {
  std::string names;
  for (const Mix& mix : kMixes) {
    if (!names.empty()) names += &mix == &kMixes.back() ? " or " : ", ";
    names += mix.name;
  }
  return names;
}

BlockTypes block_types(const Architecture& model, const Mix& mix) {
  const std::vector<Parameter> parameters = parameters_of(model.base().with_blocks({}));
  const std::vector<Matrix> matrices = matrices_of(model.base(), parameters);
  const Proportions proportions{
      .has_eight_experts = std::ranges::any_of(parameters, [](const Parameter& p) { return p.experts.count == 8; }),
      .has_eighty_layers = model.sizes().layers == 80};
  BlockTypes types;
  for (auto matrix = matrices.begin(); matrix != matrices.end(); ++matrix) {
    const bool is_favoured = gets_more_bits(std::ranges::count(matrices.begin(), matrix, matrix->role, &Matrix::role),
                                            std::ranges::count(matrices, matrix->role, &Matrix::role));
    DType type = wanted_type(mix, matrix->role, is_favoured, proportions);
    if (!fits(*matrix, type)) type = fallback_of(type);
    if (fits(*matrix, type)) types.emplace(matrix->parameter->name, type);
  }
  return types;
}

}  // namespace whelp
