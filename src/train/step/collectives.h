#pragma once

#include <functional>
#include <optional>

#include "data/batches/examples.h"
#include "device/runtime.h"
#include "distributed/process_group.h"
#include "infer/evaluator.h"

// What ranks do together on the host. Each of these is called by all of them.

namespace whelp {

/// Replaces the runtime's gradients by their sums over the ranks.
void all_reduce_gradients(ProcessGroup& group, Runtime& runtime, int64_t bucket_bytes);

/// Loads a plan with the kernels that rank 0 picks. Others would round differently, and an update that does would make
/// the ranks' weights drift apart.
Executable load_with_same_kernels(ProcessGroup& group, Runtime& runtime, const Plan& plan);

/// The loss over all the examples, of whose batches each rank scores its share. Nothing if any rank was cancelled.
std::optional<double> evaluate_across_ranks(ProcessGroup& group, Evaluator& evaluator, const Examples& examples,
                                            int64_t batch, const std::function<bool()>& cancelled);

}  // namespace whelp
