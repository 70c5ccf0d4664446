#include "weights/gguf_source.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "io/messages.h"
#include "models/gguf_keys.h"
#include "models/registry.h"
#include "text/files/gguf_vocabulary.h"
#include "weights/expert_tensors.h"

namespace whelp {
namespace {

using Form = GgufLayout::Module;

/// llama.cpp leaves them out when it writes a file.
TensorType without_outer_ones(TensorType type) {
  while (type.shape.size() > 1 && type.shape.front() == 1) type.shape.erase(type.shape.begin());
  return type;
}

/// Whether each stretch of so many indices counts up from a multiple of that.
bool moves_in_runs(std::span<const int64_t> order, int64_t run) {
  for (int64_t i = 0; i < std::ssize(order); ++i) {
    if (order[i] % run != i % run || (i % run != 0 && order[i] != order[i - 1] + 1)) return false;
  }
  return true;
}

bool reorders(std::span<const int64_t> order) { return !std::ranges::is_sorted(order); }

/// Of the parameter with a row for each output, as the file has it. A vector's elements are rows.
TensorType as_matrix(const Parameter& parameter, DType dtype) {
  if (parameter.shape.size() == 1) return {dtype, {parameter.shape[0], 1}};
  return {dtype, parameter.hidden == HiddenLayout::inputs_by_outputs ? parameter.shape_of_blocks() : parameter.shape};
}

/// Puts a tensor's rows and columns where the parameter has them. Both are of one type, whose blocks stay whole.
void scatter(const TensorView& tensor, const Form& form, HostTensor& matrix) {
  const DType dtype = matrix.type.dtype;
  const int64_t row_bytes = matrix.type.row_bytes();
  const std::byte* from = tensor.bytes.data();
  for (const int64_t row : form.rows_taken(matrix.type.rows())) {
    std::byte* to = &matrix.bytes[row * row_bytes];
    if (form.columns.empty()) std::memcpy(to, from, row_bytes);
    for (int64_t column = 0; column < std::ssize(form.columns); column += block_of(dtype)) {
      std::memcpy(to + bytes_of(dtype, form.columns[column]), from + bytes_of(dtype, column), size_of(dtype));
    }
    from += row_bytes;
  }
}

/// In f32, without the form's function and offset.
HostTensor original_values(const TensorView& tensor, const Form& form) {
  HostTensor floats = tensor.to(DType::f32);
  const std::span values = floats.as<float>();
  if (form.function) std::ranges::transform(values, values.begin(), form.inverse);
  if (form.offset != 0) std::ranges::for_each(values, [&](float& value) { value -= form.offset; });
  return floats;
}

class GgufSource final : public ModelSource {
 public:
  explicit GgufSource(const std::filesystem::path& path);

  [[nodiscard]] nlohmann::json config() const override { return config_; }
  [[nodiscard]] std::string config_origin() const override { return "the config from " + file_->name(); }
  [[nodiscard]] std::unique_ptr<Tokenizer> tokenizer() const override { return read_gguf_tokenizer(*file_); }
  [[nodiscard]] const Metadata& metadata() const override { return no_metadata_; }
  [[nodiscard]] StoredWeight read(const Parameter& parameter) const override;
  [[nodiscard]] std::vector<StoredWeight> read_parts(const Parameter& parameter) const override;
  void expect(const Architecture& model) override;
  [[nodiscard]] BlockTypes block_types(std::span<const Parameter> parameters) const override;

 private:
  [[nodiscard]] Names names() const override { return {file_->name(), "its metadata"}; }
  [[nodiscard]] std::vector<std::string> keys() const override { return keys_of(file_->tensors()); }
  [[nodiscard]] TensorType type(const std::string& key) const override {
    return without_outer_ones(file_->tensors().at(key).type);
  }
  [[nodiscard]] std::vector<Entry> entries_for(const Parameter& parameter) const override;
  [[nodiscard]] bool is_spare(const std::string& key, std::span<const Parameter> /*parameters*/) const override {
    return keys_.is_spare(key, *layout_);
  }

  [[nodiscard]] const TensorView& tensor_of(const Form& form) const { return file_->tensors().at(form.name); }
  /// What is to be undone.
  [[nodiscard]] std::vector<Form> forms_of(const Parameter& parameter) const;
  /// The type of its tensors if undoing their forms only moves whole elements or blocks of it, and else f32.
  [[nodiscard]] DType dtype_for(const Parameter& parameter, std::span<const Form> forms) const;

  std::shared_ptr<const GgufFile> file_;
  GgufKeys keys_;
  nlohmann::json config_;
  /// Set by `expect`.
  std::unique_ptr<GgufLayout> layout_;
  Metadata no_metadata_;
};

GgufSource::GgufSource(const std::filesystem::path& path) : file_(std::make_shared<GgufFile>(path)), keys_(*file_) {
  if (const auto type = file_->text("general.type"); type && type != "model") {
    refuse("{} is not a model: its general.type is {}", file_->name(), quote(*type));
  }
  // The one setting outside the architecture's keys that changes what llama.cpp computes.
  if (constexpr std::string_view kRotation = "prism.hadamard.version"; file_->values().contains(kRotation)) {
    refuse("{} sets {}, so its matrices are rotated, which whelp cannot follow", file_->name(), quote(kRotation));
  }
  try {
    config_ = config_from_gguf(keys_);
  } catch (const InputError& error) {
    refuse("{}: {}", file_->name(), error);
  }
}

void GgufSource::expect(const Architecture& model) {
  try {
    layout_ = std::make_unique<GgufLayout>(model.gguf());
    keys_.check(*layout_);
  } catch (const InputError& error) {
    refuse("{}: {}", file_->name(), error);
  }
}

std::vector<TensorSource::Entry> GgufSource::entries_for(const Parameter& parameter) const {
  std::vector<Entry> entries;
  for (const Form& form : layout_->tensors_for(parameter.name)) {
    entries.push_back({form.name, without_outer_ones({DType::f32, form.shape_for(parameter)})});
  }
  return entries;
}

std::vector<Form> GgufSource::forms_of(const Parameter& parameter) const {
  std::vector<Form> forms = layout_->tensors_for(parameter.name);
  for (Form& form : forms) {
    if (parameter.columns_of_blocks(tensor_of(form).type.dtype).stride > 1) form.columns.clear();
  }
  return forms;
}

DType GgufSource::dtype_for(const Parameter& parameter, std::span<const Form> forms) const {
  const DType dtype = tensor_of(forms.front()).type.dtype;
  const auto only_moves = [&](const Form& form) {
    return tensor_of(form).type.dtype == dtype && !form.function && form.offset == 0 &&
           moves_in_runs(form.columns, block_of(dtype));
  };
  return std::ranges::all_of(forms, only_moves) && (!is_blocks(dtype) || parameter.takes_blocks()) ? dtype : DType::f32;
}

BlockTypes GgufSource::block_types(std::span<const Parameter> parameters) const {
  BlockTypes types;
  for (const Parameter& parameter : parameters) {
    const DType dtype = dtype_for(parameter, forms_of(parameter));
    if (is_blocks(dtype)) types[parameter.name] = dtype;
  }
  return types;
}

StoredWeight GgufSource::read(const Parameter& parameter) const {
  const std::vector<Form> forms = forms_of(parameter);
  const DType dtype = dtype_for(parameter, forms);
  const TensorType type{dtype, is_blocks(dtype) ? parameter.shape_of_blocks() : stored_shape(parameter)};
  const bool is_flipped = parameter.hidden == HiddenLayout::inputs_by_outputs && !is_blocks(dtype);
  const auto has_own_values = [&](const Form& form) {
    return tensor_of(form).type.dtype == dtype && !form.function && form.offset == 0;
  };
  if (const Form& form = forms.front(); forms.size() == 1 && has_own_values(form) && form.interleaved_head == 0 &&
                                        !reorders(form.rows) && !reorders(form.columns) && !is_flipped) {
    return {TensorView{type, tensor_of(form).bytes}, file_};
  }

  HostTensor matrix = HostTensor::zeros(as_matrix(parameter, dtype));
  for (const Form& form : forms) {
    has_own_values(form) ? scatter(tensor_of(form), form, matrix)
                         : scatter(original_values(tensor_of(form), form), form, matrix);
  }
  if (is_flipped) return transposed(matrix);
  matrix.type = type;
  return matrix;
}

/// Each part of each expert is one stretch of a tensor, which need not be copied.
std::vector<StoredWeight> GgufSource::read_parts(const Parameter& parameter) const {
  const std::vector<Form> forms = forms_of(parameter);
  if (!parameter.is_of_experts() || forms.size() == 1) return {read(parameter)};
  const int64_t rows = expert_part_shape(parameter).front();
  std::vector<StoredWeight> parts(parameter.shape[0] / rows, TensorView{});
  for (const Form& form : forms) {
    for (int64_t first = 0; first < std::ssize(form.rows); first += rows) {
      parts[form.rows[first] / rows] = {tensor_of(form).rows(first, rows), file_};
    }
  }
  return parts;
}

}  // namespace

std::unique_ptr<ModelSource> open_gguf_model(const std::filesystem::path& path) {
  return std::make_unique<GgufSource>(path);
}

}  // namespace whelp
