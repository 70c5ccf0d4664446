#pragma once

#include <functional>

#include "train/run/training_data.h"

namespace whelp {

/// Whether a run with these settings has the memory that it needs.
using FitsMemory = std::function<bool(const Settings&)>;

/// Lengthens a default context until it holds 99% of the rows, as far as the model's positions and the memory allow.
void hold_long_rows(Settings& settings, const TrainingData& data, int64_t positions, const FitsMemory& fits,
                    const NoticeCallback& on_notice);

}  // namespace whelp
