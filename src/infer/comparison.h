#pragma once

#include <functional>
#include <optional>

#include "data/batches/examples.h"
#include "infer/layerwise.h"
#include "text/tokenizer.h"
#include "whelp/divergence.h"

// How far a model's predictions are from a reference's. Both are on one device, and their logits stay there.

namespace whelp {

/// Refuses a reference whose ids stand for other tokens. `name` is the reference's, and comes quoted.
void check_same_vocabulary(const Architecture& model, const Tokenizer& tokenizer, const Architecture& reference,
                           const Tokenizer& reference_tokenizer, std::string_view name);

/// A model whose weights are in a runtime.
struct LoadedModel {
  Runtime& runtime;
  const Architecture& model;
  WeightForm form;
};

/// A batch at a time. Asks `cancelled` before each, and gives nothing once it says yes.
std::optional<Divergence> compare(const LoadedModel& model, const LoadedModel& reference, const Examples& examples,
                                  const PassShape& shape, const std::function<bool()>& cancelled);

/// A model that need not fit the device.
struct StoredModel {
  const Architecture& model;
  StoredWeights weights;
};

/// A layer at a time; see LayerwisePass.
Divergence compare(Device& device, const StoredModel& model, const StoredModel& reference, const TextSample& sample,
                   const std::function<void()>& poll);

}  // namespace whelp
