#include "weights/gguf_adapter.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "io/gguf.h"

namespace whelp {
namespace {

using Form = GgufLayout::Module;

std::vector<Parameter> adapted_matrices(const Architecture& model) {
  std::vector<Parameter> matrices = parameters_of(model.base());
  std::erase_if(matrices, [&](const Parameter& matrix) {
    return !is_adaptable(matrix) || !model.lora()->modules.contains(module_of(matrix));
  });
  return matrices;
}

bool ignores_lora(const Form& form) { return form.name == "per_layer_model_proj.weight"; }

/// A has the columns of its matrix, so it takes their order in the file.
std::vector<float> a_in_form(const HostTensor& a, const Form& form) {
  const std::span values = a.as<float>();
  if (form.columns.empty()) return {values.begin(), values.end()};
  std::vector<float> result;
  for (int64_t row = 0; row < a.type.rows(); ++row) {
    for (const int64_t column : form.columns) result.push_back(values[row * a.type.columns() + column]);
  }
  return result;
}

/// B has its rows.
std::vector<float> b_in_form(const HostTensor& b, const Form& form, float scale) {
  const int64_t rank = b.type.columns();
  std::vector<float> result;
  for (const int64_t row : form.rows_taken(b.type.rows())) {
    for (const float value : b.as<float>().subspan(row * rank, rank)) result.push_back(scale * value);
  }
  return result;
}

/// Experts have a dimension of their own before the last two, which the factors keep.
std::pair<Shape, Shape> factor_shapes(const Shape& matrix, int64_t rank) {
  std::pair shapes{matrix, matrix};
  shapes.first.rbegin()[1] = rank;
  shapes.second.back() = rank;
  return shapes;
}

}  // namespace

std::set<std::string> matrices_to_merge(const Architecture& model) {
  const GgufLayout layout = model.gguf();
  std::set<std::string> names;
  for (const Parameter& matrix : adapted_matrices(model)) {
    if (std::ranges::any_of(layout.tensors_for(matrix.name), ignores_lora)) names.insert(matrix.name);
  }
  return names;
}

void write_gguf_adapter(const std::filesystem::path& path, const Architecture& model, const WeightReader& read) {
  const GgufLayout layout = model.gguf();
  const LoraConfig& lora = *model.lora();
  GgufMetadata metadata;
  metadata.add_text("general.architecture", layout.architecture);
  metadata.add_text("general.type", "adapter");
  metadata.add_text("adapter.type", "lora");
  // llama.cpp divides alpha by each tensor's own rank, and takes 0 for no scale. So B carries it, whatever the ranks.
  metadata.add_float("adapter.lora.alpha", 0);

  std::vector<GgufTensor> tensors;
  const auto add = [&](std::string name, Shape shape, const Parameter& factor, const auto& in_form) {
    tensors.push_back({std::move(name), {DType::f32, std::move(shape)}, [=, &read](const GgufTensor::Sink& sink) {
                         const std::vector<float> values = in_form(converted(read(factor), DType::f32));
                         sink(std::as_bytes(std::span(values)));
                       }});
  };
  for (const Parameter& matrix : adapted_matrices(model)) {
    const auto [a, b] = factors_of(matrix, lora);
    for (const Form& form : layout.tensors_for(matrix.name)) {
      if (ignores_lora(form)) continue;
      const auto [a_shape, b_shape] = factor_shapes(form.shape_for(matrix), b.shape[1]);
      add(form.name + ".lora_a", a_shape, a, [form](const HostTensor& factor) { return a_in_form(factor, form); });
      add(form.name + ".lora_b", b_shape, b,
          [form, &lora](const HostTensor& factor) { return b_in_form(factor, form, lora.scale); });
    }
  }
  write_gguf(path, metadata, tensors);
}

}  // namespace whelp
