#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "models/architecture.h"
#include "whelp/definition.h"

namespace whelp {

struct DefinedConfig : nn::Sizes {
  std::shared_ptr<const Definition> definition;
};

/// A user's Definition, at some sizes.
class DefinedModel final : public Architecture {
 public:
  /// Calls the definition, and refuses its mistakes.
  explicit DefinedModel(DefinedConfig config);

  [[nodiscard]] int64_t vocabulary() const override { return config_.vocabulary; }
  [[nodiscard]] int64_t context() const override { return config_.context; }
  [[nodiscard]] Value logits(const Scope& root, Value tokens) const override;
  [[nodiscard]] nlohmann::json config_json() const override;
  [[nodiscard]] const DefinedConfig& config() const { return config_; }
  /// See LayerGraph::checksum.
  [[nodiscard]] std::string checksum() const;

  /// Refuses the config.json of a model that computed something else. `source` names it, and comes quoted.
  void check_same_computation(const nlohmann::json& file, std::string_view source) const;

 private:
  DefinedConfig config_;
  std::string model_type_;
  std::shared_ptr<const LayerGraph> layers_;
};

/// Refuses one that cannot be a definition's.
std::string model_type_of(const Definition& definition);

/// Completes a refusal that has named a model whose definition is not at hand.
constexpr std::string_view kNeedsDefinition =
    "an architecture that a C++ program defines. Only a program that passes that whelp::Definition in its options "
    "can train, run or export it";

bool is_defined_config(const nlohmann::json& file);
/// Refuses a file that is not of this definition, which may be null.
DefinedConfig read_defined_config(const nlohmann::json& file, std::string_view source,
                                  std::shared_ptr<const Definition> definition);

}  // namespace whelp
