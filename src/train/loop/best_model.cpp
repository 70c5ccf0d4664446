#include "train/loop/best_model.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>

namespace whelp {
namespace {

constexpr const char* kStepKey = "step";
constexpr const char* kValidationKey = "val_loss";
constexpr const char* kTrainingKey = "train_loss";

template <typename T>
void read_figure(const Metadata& metadata, const char* key, T& figure) {
  if (const auto found = metadata.find(key); found != metadata.end()) {
    std::from_chars(found->second.data(), found->second.data() + found->second.size(), figure);
  }
}

/// The base's, unless that is coarser than what the run computes with: rounding would undo small updates.
DType saved_dtype(DType base, DType precision) {
  return precision == base || precision == DType::bf16 ? base : DType::f32;
}

}  // namespace

bool improves(double loss, double best) { return std::isfinite(loss) && (std::isnan(best) || loss < best); }

void save_model(const std::filesystem::path& folder, const PlannedRun& run, const Runtime& runtime,
                SaveOptions options) {
  if (run.settings.lora > 0) {
    options.metadata[kBaseFingerprintKey] = run.base_fingerprint;
    options.base = run.base->address();
  } else if (run.base != nullptr) {
    options.dtype = saved_dtype(run.base->dtype(), run.plans.config().precision().dtype);
    options.carried = run.base->carried();
  }
  save_model_folder(folder, *run.model, run.data.tokenizer(), runtime, options);
}

BestModel::BestModel(std::filesystem::path folder, const PlannedRun& run) : folder_(std::move(folder)), run_(&run) {
  if (!std::filesystem::exists(weights_path())) return;
  try {
    const SafetensorsFile weights(weights_path());
    read_figure(weights.metadata(), kStepKey, step_);
    for (const char* key : {kValidationKey, kTrainingKey}) read_figure(weights.metadata(), key, loss_);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): any model is better than a damaged one
  }
}

void BestModel::offer(int64_t step, double loss, const Runtime& runtime, WorkQueue& writing) {
  if (run_->settings.keep == "last" ? !std::isfinite(loss) || step <= step_ : !improves(loss, loss_)) return;
  const char* loss_key = run_->holds_out() ? kValidationKey : kTrainingKey;
  save_model(folder_, *run_, runtime,
             {.metadata = {{kStepKey, fmt::to_string(step)}, {loss_key, fmt::to_string(loss)}}, .queue = &writing});
  step_ = step;
  loss_ = loss;
}

}  // namespace whelp
