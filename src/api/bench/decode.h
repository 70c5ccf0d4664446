#pragma once

#include "whelp/bench.h"

namespace whelp {

/// The workloads "decode" and "prefill".
BenchResult bench_decode(const BenchOptions& options, const NoticeCallback& on_notice);

}  // namespace whelp
