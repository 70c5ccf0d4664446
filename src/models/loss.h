#pragma once

#include <span>
#include <vector>

#include "device/runtime.h"
#include "graph/functions.h"
#include "graph/passes/autodiff.h"
#include "models/output_head.h"

// The cross-entropy at a model's end. Its logits would be a step's largest tensor by far, and in a chat a third of them
// or more have no label. So the output head, the loss and their gradients can run on the labelled tokens alone, a chunk
// at a time. The graph has a repeating stage for each of a few sizes of chunk, and the host, which knows the labels,
// says how often each runs and on which rows.

namespace whelp {

namespace port {
/// i32 [tokens]: the next token, or kIgnored.
constexpr const char* kTargets = "targets";
/// f32 [1]: the sum over the tokens that have a label.
constexpr const char* kLoss = "loss";
}  // namespace port

struct LossShape {
  int64_t classes = 0;
  /// The most in a chunk. With 0 there are no chunks.
  int64_t chunk_tokens = 0;
  /// With chunks: the plan gives each row's loss in place of their sum.
  bool per_token = false;
};

/// The largest chunk whose logits take no more than `bytes`.
int64_t chunk_tokens_within(int64_t bytes, int64_t classes, DType precision);

/// What is fastest with memory to spare. It is 0 if every token has a label and their logits are small.
int64_t usual_chunk_tokens(int64_t tokens, int64_t classes, DType precision, bool has_loss_mask);

/// What a pass over so many `tokens` makes of LossShape::chunk_tokens.
int64_t largest_chunk(int64_t chunk_tokens, int64_t tokens);

/// Without chunks: adds the input for the targets and the output for the loss.
Loss add_whole_loss(Value logits, int64_t classes, float soft_cap = 0);

/// Applies the head too.
void add_loss(const OutputHead& head, const LossShape& shape);

/// Also appends the backward pass, as `differentiate` does: of this loss, and of any `auxiliary` one of the blocks.
std::vector<Value> add_loss_and_gradients(const OutputHead& head, const LossShape& shape, Value seed,
                                          std::span<const Value> sources, std::span<const Value> sums_so_far,
                                          const Seeded& auxiliary = {});

/// Queues a plan that has one of these losses, and whose other inputs are written. A negative target is no label.
/// Gives the parts of the loss's sum. If not null, `stages` gets each stage that was run.
std::vector<PendingTensor> run_with_targets(Executable& executable, std::span<const int32_t> targets,
                                            std::vector<size_t>* stages = nullptr);

}  // namespace whelp
