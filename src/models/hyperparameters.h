#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "whelp/definition.h"

// A definition's own hyperparameters, in its config.json.

namespace whelp {

/// Adds none if it has none. Refuses what JSON cannot hold.
void write_hyperparameters(const Definition& definition, nlohmann::json& config);

/// The definition, or what it restores from the config. Refuses one whose hyperparameters differ from those there, but
/// not one that has gained some since.
std::shared_ptr<const Definition> with_stored_hyperparameters(std::shared_ptr<const Definition> definition,
                                                              const nlohmann::json& config);

/// As in `expansion = 4, norm = "rms"`.
std::string describe_hyperparameters(const Definition& definition);

}  // namespace whelp
