#include "generate/decoder.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>

#include "core/error.h"
#include "models/neuron_layers.h"

namespace whelp {
namespace {

enum PlanIndex : uint8_t { kChunk, kStep, kFold };

int64_t cache_tokens(const Graph& graph) {
  for (const auto& [name, id] : graph.variables) {
    if (name.role == Role::cache) return graph.values[id].type.shape[1];
  }
  fail("the plan has no key-value cache");
}

class CachedDecoder final : public Decoder {
 public:
  CachedDecoder(Runtime& runtime, std::span<const Plan> plans)
      : capacity_(cache_tokens(plans[kStep].graph)), chunk_(runtime, plans[kChunk]), step_(runtime, plans[kStep]) {
    for (Stage* stage : {&chunk_, &step_}) stage->executable.write_one(port::kSlots, int32_t{0});
  }

  [[nodiscard]] int64_t capacity() const override { return capacity_; }

 private:
  Stage& prepare(int64_t count) override { return count == 1 ? step_ : chunk_; }

  int64_t capacity_;
  Stage chunk_;
  Stage step_;
};

class RecurrentDecoder final : public Decoder {
 public:
  RecurrentDecoder(Runtime& runtime, std::span<const Plan> plans)
      : chunk_(runtime, plans[kChunk]), step_(runtime, plans[kStep]) {
    if (plans.size() > kFold) fold_ = runtime.load(plans[kFold]);
  }

  [[nodiscard]] int64_t capacity() const override { return std::numeric_limits<int32_t>::max(); }

 private:
  Stage& prepare(int64_t count) override {
    // Only a chunk forgets the state, and only a fold clears the recent tokens, so a new sequence needs both.
    const bool chunked = count > 1 || position() == 0;
    if (recent_ == kRecentTokens || (chunked && recent_ > 0)) {
      fold_->run();
      recent_ = 0;
    }
    if (chunked) return chunk_;
    if (fold_) step_.executable.write_one(port::kRecentCount, recent_++);
    return step_;
  }

  Stage chunk_;
  Stage step_;
  /// These two are for a packed state.
  std::optional<Executable> fold_;
  int32_t recent_ = 0;
};

}  // namespace

std::vector<Plan> plan_generation(Device& device, const Architecture& model, DType precision,
                                  const DecodingForm& form) {
  PassShape chunk{.length = std::min(model.context(), kChunkTokens), .precision = precision};
  PassShape step{.precision = precision};
  std::vector<Plan> plans;
  if (!model.is_recurrent()) {
    const int64_t capacity = std::min(form.cache_tokens, model.context());
    for (const PassShape& shape : {chunk, step}) plans.emplace_back(device, decoding_graph(model, shape, 1, capacity));
    return plans;
  }
  chunk.state = step.state = form.packed_state ? StateForm::int8 : StateForm::f32;
  const Graph step_graph = recurrent_graph(model, step, !form.dense);
  plans.emplace_back(device, recurrent_graph(model, chunk, false));
  plans.emplace_back(device, step_graph);
  if (step_graph.inputs.contains(port::kRecentCount)) plans.emplace_back(device, folding_graph(step_graph));
  return plans;
}

Decoder::Stage::Stage(Runtime& runtime, const Plan& plan)
    : executable(runtime.load(plan)), length(plan.tensor(plan.graph.inputs.at(port::kTokens)).elements()) {
  executable.write_one(port::kPredicted, int32_t{0});
}

HostTensor Decoder::feed(std::span<const int32_t> tokens) {
  if (tokens.empty() || std::ssize(tokens) > capacity() - position_) {
    fail("cannot feed {} tokens with room for {}", tokens.size(), capacity() - position_);
  }
  while (true) {
    Stage& stage = prepare(std::ssize(tokens));
    const int64_t count = std::min<int64_t>(stage.length, std::ssize(tokens));
    run(stage, tokens.first(count));
    tokens = tokens.subspan(count);
    if (tokens.empty()) return stage.executable.read(port::kLogits).wait().to(DType::f32);
  }
}

void Decoder::run(Stage& stage, std::span<const int32_t> tokens) {
  constexpr int32_t kPaddingPosition = -1;
  std::vector<int32_t> padded(tokens.begin(), tokens.end());
  std::vector<int32_t> positions(tokens.size());
  std::iota(positions.begin(), positions.end(), static_cast<int32_t>(position_));
  padded.resize(stage.length, 0);
  positions.resize(stage.length, kPaddingPosition);

  stage.executable.write<int32_t>(port::kTokens, padded);
  stage.executable.write<int32_t>(port::kPositions, positions);
  if (stage.length > 1) stage.executable.write_one(port::kPredicted, static_cast<int32_t>(tokens.size() - 1));
  stage.executable.run();
  position_ += std::ssize(tokens);
}

std::unique_ptr<Decoder> make_decoder(Runtime& runtime, std::span<const Plan> plans, const Architecture& model) {
  if (model.is_recurrent()) return std::make_unique<RecurrentDecoder>(runtime, plans);
  return std::make_unique<CachedDecoder>(runtime, plans);
}

}  // namespace whelp
