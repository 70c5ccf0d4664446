#include "train/loop/step_input.h"

#include <bit>
#include <limits>

#include "core/error.h"
#include "io/messages.h"

namespace whelp {
namespace {

void check_shape(const TrainBatch& given, const Settings& settings) {
  if (given.ids.empty() || std::ssize(given.ids) > settings.sequences_per_step()) {
    refuse("the batch has {}, but a step is planned for 1 to {} (batch_size x grad_accum)",
           counted(std::ssize(given.ids), "row"), settings.sequences_per_step());
  }
  if (!given.labels.empty() && given.labels.size() != given.ids.size()) {
    refuse("the batch has {} of ids, but {} of labels", counted(std::ssize(given.ids), "row"), given.labels.size());
  }
  for (size_t row = 0; row < given.ids.size(); ++row) {
    const int64_t length = std::ssize(given.ids[row]);
    if (length > settings.context + 1) {
      refuse("ids[{}] has {} tokens, but a row holds {}: a context of {}, and a last token that is only predicted", row,
             length, settings.context + 1, settings.context);
    }
    if (!given.labels.empty() && std::ssize(given.labels[row]) != length) {
      refuse("ids[{0}] has {1}, but labels[{0}] has {2}: give a label for each id, unshifted", row,
             counted(length, "token"), given.labels[row].size());
    }
  }
}

/// Shifts the labels, and pads each row to the context.
Batch to_batch(const TrainBatch& given, const Settings& settings, int64_t vocabulary) {
  check_shape(given, settings);
  const auto is_token = [&](int32_t id) { return id >= 0 && id < vocabulary; };
  Batch batch = Batch::blank(std::ssize(given.ids), settings.context);
  for (int64_t row = 0; row < batch.sequences(); ++row) {
    const std::vector<int32_t>& ids = given.ids[row];
    const std::vector<int32_t>& labels = given.labels.empty() ? ids : given.labels[row];
    batch.set_length(row, std::ssize(ids) - 1);
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (!is_token(ids[i])) refuse("ids[{}][{}] is {}, but ids run from 0 to {}", row, i, ids[i], vocabulary - 1);
      if (!is_token(labels[i]) && labels[i] != kMaskedLabel) {
        refuse("labels[{}][{}] is {}, but a label is an id from 0 to {}, or {} where the loss is masked", row, i,
               labels[i], vocabulary - 1, kMaskedLabel);
      }
      const int64_t place = row * batch.length + i;
      if (i < batch.length) batch.tokens[place] = ids[i];
      if (i > 0 && labels[i] != kMaskedLabel) batch.targets[place - 1] = labels[i];
    }
  }
  if (batch.label_count() == 0) {
    refuse("the batch has nothing to learn: some token after a row's first needs a label other than {}", kMaskedLabel);
  }
  return batch;
}

}  // namespace

StepInput::StepInput(const StepOptions& options, const PlannedRun& run) {
  if (options.lr && !(*options.lr >= 0 && *options.lr <= std::numeric_limits<float>::max())) {
    refuse("a step's lr must be a finite number, 0 or more, not {}", *options.lr);
  }
  if (options.lr) lr = static_cast<float>(*options.lr);
  if (options.batch) batch = to_batch(*options.batch, run.settings, run.model->vocabulary());
}

uint32_t StepInput::checksum() const {
  constexpr uint32_t kMultiplier = 16'777'619;
  auto sum = std::bit_cast<uint32_t>(lr.value_or(-1));
  if (!batch) return sum;
  for (const auto* ids : {&batch->tokens, &batch->targets}) {
    for (const int32_t id : *ids) sum = sum * kMultiplier + static_cast<uint32_t>(id);
  }
  return sum;
}

}  // namespace whelp
