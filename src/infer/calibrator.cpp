#include "infer/calibrator.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "infer/gram_matrices.h"
#include "quant/error_feedback.h"
#include "quant/round_to_blocks.h"

namespace whelp {
namespace {

/// An expert that saw fewer is rounded plainly.
constexpr int64_t kLeastExpertTokens = 32;

/// The matrices that share an input, or one of experts.
struct Site {
  /// The first to read it.
  size_t node;
  ValueId input;
  std::vector<const Parameter*> matrices;
};

std::vector<Site> sites_of(const Graph& graph, const BlockTypes& types) {
  std::map<ValueId, const Parameter*> wanted;
  for (const Parameter& parameter : graph.parameters) {
    if (types.contains(parameter.name) && parameter.takes_blocks()) wanted[parameter.value] = &parameter;
  }
  std::vector<Site> sites;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const bool has_experts = node.op.is<op::ExpertMatmul>();
    if (!has_experts && !node.op.is<op::Matmul>()) continue;
    const auto matrix =
        wanted.extract(has_experts ? node.inputs[op::ExpertMatmul::kMatrices] : node.inputs[op::Matmul::kB]);
    if (!matrix) continue;
    const ValueId input = has_experts ? node.inputs[op::ExpertMatmul::kX] : node.inputs[op::Matmul::kA];
    auto site = std::ranges::find_if(sites, [&](const Site& other) {
      return other.input == input && !has_experts && !other.matrices.front()->is_of_experts();
    });
    if (site == sites.end()) site = sites.insert(site, {index, input, {}});
    site->matrices.push_back(matrix.mapped());
  }
  return sites;
}

class Calibrator {
 public:
  Calibrator(Device& device, const Graph& graph, const StoredWeights& weights, const BlockTypes& types,
             const TextSample& sample, const std::function<void()>& poll)
      : graph_(graph),
        weights_(weights),
        types_(types),
        sample_(sample),
        poll_(poll),
        pass_(device, graph, weights, sample, poll),
        grams_(device) {}

  void run(const BlocksCallback& on_blocks) {
    const std::vector<Site> sites = sites_of(graph_, types_);
    for (const Site& site : sites) {
      pass_.watch(site.input);
      if (!site.matrices.front()->is_of_experts()) continue;
      pass_.watch(graph_.nodes[site.node].inputs[op::Routes::kOffsets]);
      pass_.watch(graph_.nodes[site.node].inputs[op::Routes::kChoices]);
    }
    for (const Site& site : sites) {
      pass_.run_through(site.node);
      round_site(site, on_blocks);
    }
  }

 private:
  void round_site(const Site& site, const BlocksCallback& on_blocks) {
    std::optional<HostTensor> gram;
    std::map<int64_t, ErrorFeedback> by_block;
    for (const Parameter* parameter : site.matrices) {
      poll_();
      const DType type = types_.at(parameter->name);
      const std::optional matrix = rows_to_round(*parameter, type);
      if (!matrix) continue;
      if (parameter->is_of_experts()) {
        on_blocks(*parameter, round_experts(site, *matrix, type));
        continue;
      }
      const MatrixInputs inputs = inputs_of(site);
      const int64_t tokens = std::ssize(inputs.rows);
      if (!gram) gram = gram_of(inputs, *parameter);
      const auto feedback = by_block.try_emplace(block_of(type), *gram, tokens, block_of(type)).first;
      on_blocks(*parameter, feedback->second.round(*matrix, type, parameter->name));
    }
  }

  [[nodiscard]] std::optional<HostTensor> rows_to_round(const Parameter& parameter, DType type) const {
    const StoredWeight stored = weights_(parameter);
    if (stored.type.dtype == type) return std::nullopt;
    HostTensor floats = floats_of(parameter, stored);
    return parameter.hidden == HiddenLayout::inputs_by_outputs ? transposed(floats) : std::move(floats);
  }

  HostTensor round_experts(const Site& site, const TensorView& matrices, DType type) {
    const Parameter& parameter = *site.matrices.front();
    const int64_t rows = matrices.type.rows() / parameter.experts.count;
    const std::vector<float> guessed = guess_importance(matrices, type);
    HostTensor blocks{{type, matrices.type.shape}, {}};
    for (int64_t expert = 0; expert < parameter.experts.count; ++expert) {
      poll_();
      const TensorView matrix = matrices.rows(expert * rows, rows);
      const MatrixInputs inputs = inputs_of_expert(site, expert);
      const int64_t tokens = std::ssize(inputs.rows);
      const HostTensor own =
          tokens < kLeastExpertTokens
              ? round_to_blocks(matrix, type, parameter.name, guessed)
              : ErrorFeedback(gram_of(inputs, parameter), tokens, block_of(type)).round(matrix, type, parameter.name);
      blocks.bytes.insert(blocks.bytes.end(), own.bytes.begin(), own.bytes.end());
    }
    return blocks;
  }

  [[nodiscard]] MatrixInputs inputs_of(const Site& site) const {
    MatrixInputs inputs;
    for (size_t batch = 0; batch < sample_.batches.size(); ++batch) {
      const HostTensor& x = pass_[site.input][batch];
      const int64_t rows = sample_.batches[batch].text_tokens() * x.type.rows() / sample_.shape.tokens();
      for (int64_t row = 0; row < rows; ++row) inputs.add(x, row);
    }
    return inputs;
  }

  [[nodiscard]] MatrixInputs inputs_of_expert(const Site& site, int64_t expert) const {
    const Node& node = graph_.nodes[site.node];
    const bool reads_tokens = node.op.as<op::ExpertMatmul>()->tokens == op::TokenSide::input;
    MatrixInputs inputs;
    for (size_t batch = 0; batch < sample_.batches.size(); ++batch) {
      const std::span offsets = pass_[node.inputs[op::Routes::kOffsets]][batch].as<int32_t>();
      const std::span choices = pass_[node.inputs[op::Routes::kChoices]][batch].as<int32_t>();
      const int64_t length = sample_.batches[batch].text_tokens();
      for (int32_t slot = offsets[expert]; slot < offsets[expert + 1]; ++slot) {
        const int64_t token = choices[slot] / site.matrices.front()->experts.chosen;
        if (token < length) inputs.add(pass_[site.input][batch], reads_tokens ? token : slot);
      }
    }
    return inputs;
  }

  HostTensor gram_of(const MatrixInputs& inputs, const Parameter& reader) {
    HostTensor gram = grams_.of(inputs);
    const int64_t columns = gram.type.columns();
    for (int64_t i = 0; i < columns; ++i) {
      if (std::isfinite(gram.as<float>()[i * columns + i])) continue;
      fail("the inputs of '{}' are NaN or infinite: the model's weights are damaged{}", reader.name,
           sample_.shape.precision == DType::f16 ? phrase(", or it needs {}", option("precision", "f32")) : "");
    }
    return gram;
  }

  const Graph& graph_;
  const StoredWeights& weights_;
  const BlockTypes& types_;
  const TextSample& sample_;
  const std::function<void()>& poll_;
  LayerwisePass pass_;
  GramMatrices grams_;
};

}  // namespace

void calibrate(Device& device, const Architecture& model, const StoredWeights& weights, const BlockTypes& types,
               const TextSample& sample, const BlocksCallback& on_blocks, const std::function<void()>& poll) {
  // Nothing reads the logits, so the head's matmul never runs. It only shows what the head is multiplied by.
  Graph graph;
  add_logits(graph, model, sample.shape);
  Calibrator(device, graph, weights, types, sample, poll).run(on_blocks);
}

}  // namespace whelp
