#pragma once

#include "backends/trial.h"

namespace whelp::testing {

using Cases = std::vector<Case>;

Cases row_cases();
Cases matmul_cases();
Cases embedding_cases();
Cases attention_cases();
Cases cached_attention_cases();
Cases loss_cases();
Cases clip_cases();
Cases optimizer_cases();
Cases all_cases();

}  // namespace whelp::testing
