#pragma once

#include <nlohmann/json_fwd.hpp>

#include "nn/scope.h"

namespace whelp {

/// A model without its weights.
class Architecture {
 public:
  Architecture() = default;
  Architecture(const Architecture&) = delete;
  Architecture& operator=(const Architecture&) = delete;
  virtual ~Architecture() = default;

  [[nodiscard]] virtual int64_t vocabulary() const = 0;
  /// The most tokens that it can see at once.
  [[nodiscard]] virtual int64_t context() const = 0;
  /// It decodes from a state of a fixed size, and can go on past its context.
  [[nodiscard]] virtual bool is_recurrent() const { return false; }

  /// From i32 [tokens] to [tokens, at least vocabulary].
  [[nodiscard]] virtual Value logits(const Scope& root, Value tokens) const = 0;

  /// Hugging Face's config.json.
  [[nodiscard]] virtual nlohmann::json config_json() const = 0;
};

}  // namespace whelp
