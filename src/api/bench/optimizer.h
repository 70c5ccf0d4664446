#pragma once

#include "train/config/settings.h"
#include "whelp/bench.h"

namespace whelp {

/// The workload "optimizer": the public Optimizer on the parameters of a preset, with its rule and clipping.
BenchResult bench_optimizer(const Settings& settings, const BenchOptions& options, const NoticeCallback& on_notice);

}  // namespace whelp
