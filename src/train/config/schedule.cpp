#include "train/config/schedule.h"

#include <cmath>
#include <numbers>

namespace whelp {

double learning_rate(const Settings& settings, int64_t step) {
  if (step < settings.warmup) return settings.lr * static_cast<double>(step + 1) / static_cast<double>(settings.warmup);
  const double decay_steps = settings.decay_fraction * static_cast<double>(settings.steps - settings.warmup);
  const double decayed_steps = decay_steps - static_cast<double>(settings.steps - step);
  if (settings.schedule == "constant" || decayed_steps < 0) return settings.lr;
  const double done = decayed_steps / decay_steps;
  const double left = settings.schedule == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return settings.min_lr + (settings.lr - settings.min_lr) * left;
}

}  // namespace whelp
