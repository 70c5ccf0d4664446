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

BestModel::BestModel(std::filesystem::path folder, const Job& job) : folder_(std::move(folder)), job_(&job) {
  if (!std::filesystem::exists(weights_path())) return;
  try {
    const SafetensorsFile weights(weights_path());
    read_figure(weights.metadata(), kStepKey, step_);
    read_figure(weights.metadata(), kLossKey, loss_);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): any model is better than a damaged one
  }
}

void BestModel::offer(int64_t step, double loss, const Runtime& runtime, WorkQueue& writing) {
  if (job_->settings.keep == "last" ? !std::isfinite(loss) || step <= step_ : !improves(loss, loss_)) return;
  SaveOptions options{.metadata = {{kStepKey, fmt::to_string(step)}, {kLossKey, fmt::to_string(loss)}},
                      .queue = &writing};
  if (job_->settings.lora > 0) {
    options.metadata[kBaseFingerprintKey] = job_->base_fingerprint;
    options.base = job_->base->address();
  } else if (job_->base != nullptr) {
    options.dtype = job_->base->dtype();
  }
  save_model_folder(folder_, *job_->model, job_->data.tokenizer(), runtime, options);
  step_ = step;
  loss_ = loss;
}

}  // namespace whelp
