#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "whelp/tensor.h"
#include "whelp/update_rules.h"

// What follows a backward pass, on the caller's tensors. Every decision is made on the device, so nothing here waits
// for it. docs/library.md has an example.

namespace whelp {

/// What was found in some gradients. Both have the shape [1].
struct GradientCheck {
  /// The L2 norm of all of them, unscaled and not yet clipped; +inf with `found_inf`. It is f32, or f64 if any element
  /// was.
  Tensor norm;
  /// f32: 1 if an unscaled element is infinite or NaN, or the sum of squares overflows; else 0.
  Tensor found_inf;
};

/// Divides gradients of any float types by `loss_scale`, in place. Then, if their norm is finite and above `max_norm`,
/// it multiplies them by max_norm / (norm + 1e-6). A `max_norm` of 0 turns clipping off. The scale is rounded to f32.
GradientCheck unscale_clip(const std::vector<Tensor>& gradients, double max_norm, double loss_scale = 1);
GradientCheck unscale_clip(const Tensor& gradient, double max_norm, double loss_scale = 1);
/// The scale is one f32 on the device. One that is not above 0 gives `found_inf`.
GradientCheck unscale_clip(const std::vector<Tensor>& gradients, double max_norm, const Tensor& loss_scale);
GradientCheck unscale_clip(const Tensor& gradient, double max_norm, const Tensor& loss_scale);

/// Moves a dynamic loss scale in place, within 2^-126 and 2^126. `found_inf` and `scale` are one f32 each, and
/// `tracker` is one i32 that counts the steps since the scale last moved. An overflow multiplies the scale by
/// `backoff`, and `growth_interval` steps in a row without one double it.
void update_loss_scale(const Tensor& found_inf, const Tensor& scale, const Tensor& tracker, int growth_interval = 2000,
                       double backoff = 0.5);

/// Whether Muon takes a tensor as a hidden matrix, and which way round it is. PyTorch's linear layers are stored as
/// outputs by inputs. More than two dimensions are a stack of matrices.
enum class HiddenMatrix : uint8_t { no, inputs_by_outputs, outputs_by_inputs };

/// A tensor for an Optimizer to update.
struct LearnedTensor {
  /// Its state is named after it. An empty name means its index.
  std::string name;
  /// f32, of one shape. The gradient is only read.
  Tensor weight;
  Tensor gradient;
  /// Optional, in f16 or bf16, and of one type for all. Each applied step rounds the new weight into it.
  Tensor copy;
  double weight_decay = 0;
  HiddenMatrix hidden = HiddenMatrix::no;
  /// An index into OptimizerOptions::group_rules.
  size_t group = 0;
};

struct OptimizerOptions {
  UpdateRule rule;
  /// 0 turns clipping off.
  double max_norm = 0;
  /// What the gradients were multiplied by: nothing; one f32 that the caller sets; or a scale that each step moves.
  std::variant<std::monostate, Tensor, LossScaling> loss_scale;
  /// If not empty, it takes the place of `rule`. Each group has its own rule, learning rate and step count, and
  /// clipping is over them all.
  std::vector<UpdateRule> group_rules;
  /// The caller's tensors for some or all of Optimizer::state(). Their values are kept.
  std::map<std::string, Tensor> state;
};

/// Unscales, clips and applies gradients, as the training step does. It keeps its tensors alive.
class Optimizer {
 public:
  explicit Optimizer(const std::vector<LearnedTensor>& tensors, const OptimizerOptions& options = {});
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer();

  /// Queues one step. With `found_inf` it changes nothing but a dynamic loss scale. Every step gives the same two
  /// tensors, and overwrites them.
  GradientCheck step(double learning_rate);
  /// With a learning rate for each group.
  GradientCheck step(std::span<const double> learning_rates);

  /// What to multiply the next loss by: one f32, or no tensor without loss scaling.
  [[nodiscard]] const Tensor& loss_scale() const;

  /// The live state, such as "adamw.m.NAME" and "adamw.count". To resume, write it back with the weights.
  [[nodiscard]] const std::map<std::string, Tensor>& state() const;

 private:
  friend struct Internals;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace whelp
