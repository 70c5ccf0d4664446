#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace whelp {

/// A formula in the primitives of graph/primitives.h, from which its gradient and its kernels follow.
struct Activation {
  /// A number that the formula takes after x.
  struct Argument {
    std::string_view name;
    float usual = 0;
    Value (*formula)(Value x, float argument) = nullptr;
  };

  std::string_view name;
  std::string_view help;
  /// It has one of these two.
  Value (*formula)(Value x) = nullptr;
  std::optional<Argument> argument;

  Value operator()(Value x) const { return argument ? argument->formula(x, argument->usual) : formula(x); }
};

std::span<const Activation> activations();
/// By any of its names; null if there is none.
const Activation* find_activation(std::string_view name);
/// Their own, and the others that Hugging Face's hidden_act has for them.
std::vector<std::string_view> activation_names();

/// The row gelu_tanh is an operation, which a matmul takes into its epilogue. This is the same in primitives, to fuse
/// with what follows it.
Value gelu_tanh_formula(Value x);

/// cap · tanh(x / cap), or x itself if the cap is 0.
Value soft_capped(Value x, float cap);

}  // namespace whelp
