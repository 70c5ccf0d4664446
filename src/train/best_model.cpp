#include "train/best_model.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>

namespace whelp {
namespace {

constexpr const char* kStepKey = "step";
constexpr const char* kLossKey = "val_loss";

template <typename T>
void read_figure(const Metadata& metadata, const char* key, T& figure) {
  if (const auto found = metadata.find(key); found != metadata.end()) {
    std::from_chars(found->second.data(), found->second.data() + found->second.size(), figure);
  }
}

}  // namespace

bool improves(double loss, double best) { return std::isfinite(loss) && (std::isnan(best) || loss < best); }

BestModel::BestModel(std::filesystem::path folder) : folder_(std::move(folder)) {
  if (!std::filesystem::exists(folder_ / kWeightsFile)) return;
  try {
    const SafetensorsFile weights(folder_ / kWeightsFile);
    read_figure(weights.metadata(), kStepKey, step_);
    read_figure(weights.metadata(), kLossKey, loss_);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): any model is better than a damaged one
  }
}

void BestModel::offer(int64_t step, double loss, const Architecture& model, const Tokenizer& tokenizer,
                      const Runtime& runtime) {
  if (!improves(loss, loss_)) return;
  save_model_folder(folder_, model, tokenizer, runtime,
                    {{kStepKey, fmt::to_string(step)}, {kLossKey, fmt::to_string(loss)}});
  step_ = step;
  loss_ = loss;
}

}  // namespace whelp
