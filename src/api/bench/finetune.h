#pragma once

#include "whelp/bench.h"

namespace whelp {

BenchResult bench_finetune(const BenchOptions& options, const NoticeCallback& on_notice);

}  // namespace whelp
