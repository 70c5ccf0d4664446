#pragma once

#include <cstdint>
#include <memory>

#include "data/batches/batch.h"

namespace whelp {

/// Tokens laid out in sequences of one length: windows of a text, or rows. Threads may share it.
class Examples {
 public:
  Examples() = default;
  Examples(const Examples&) = delete;
  Examples& operator=(const Examples&) = delete;
  virtual ~Examples() = default;

  /// Without padding.
  [[nodiscard]] virtual int64_t tokens() const = 0;
  /// The labels in one epoch: all of a text but its first token, or the answers of rows.
  [[nodiscard]] virtual int64_t label_count() const = 0;
  /// In one epoch. A batch of more is partly padding.
  [[nodiscard]] virtual int64_t sequences() const = 0;
  /// Whether a sequence may hold several rows, so that its pass needs PassShape::packed.
  [[nodiscard]] virtual bool packed() const = 0;

  // `batch` is a number of sequences.

  /// Whole for rows, each of which an epoch shows once. A text's windows are sampled at random.
  [[nodiscard]] virtual double steps_per_epoch(int64_t batch) const = 0;
  /// The share of padding in the training batches, from 0 to 1.
  [[nodiscard]] virtual double padding(int64_t batch) const = 0;
  /// It depends on its arguments alone and takes as long for any step, so a run's position in its data is its step.
  [[nodiscard]] virtual Batch training_batch(int64_t batch, uint64_t seed, int64_t step) const = 0;
  /// Those from 0 to ⌈sequences / batch⌉ − 1 hold each label once.
  [[nodiscard]] virtual Batch evaluation_batch(int64_t batch, int64_t index) const = 0;
};

/// What a run trains and validates on. It refers to the tokens that it was made from.
struct DataSet {
  std::unique_ptr<const Examples> training;
  /// No more of what is held out than SequenceLayout::validation_tokens allows.
  std::unique_ptr<const Examples> validation;
  /// 0 if there are too few rows to hold any out; `validation` is then the training rows, which give samples their
  /// prompt.
  int64_t held_out_tokens = 0;
};

struct SequenceLayout {
  int64_t context = 1;
  /// False gives each row a sequence of its own, as a model that carries its state from chunk to chunk needs.
  bool pack = true;
  /// Validation stops at about so many; 0 for no limit.
  int64_t validation_tokens = 0;
};

}  // namespace whelp
