#include "train/config/schedule.h"

#include <cmath>
#include <numbers>

namespace whelp {

double learning_rate(const Settings& settings, int64_t step) {
  if (step < settings.warmup) return settings.lr * static_cast<double>(step + 1) / static_cast<double>(settings.warmup);
  if (settings.schedule == "constant") return settings.lr;
  const auto done = static_cast<double>(step - settings.warmup) / static_cast<double>(settings.steps - settings.warmup);
  const double left = settings.schedule == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return settings.min_lr + (settings.lr - settings.min_lr) * left;
}

}  // namespace whelp
