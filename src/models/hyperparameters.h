#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "whelp/definition.h"

// A definition's own hyperparameters, in its config.json.

namespace whelp {

/// An object, which is absent if there are none.
constexpr const char* kHyperparametersKey = "hyperparameters";

/// Refuses what JSON cannot hold.
nlohmann::json hyperparameters_of(const Definition& definition);

/// The definition, or what it restores from those that are `stored`, which may be null. Refuses one whose own differ,
/// but not one that has gained some since.
std::shared_ptr<const Definition> with_stored_hyperparameters(std::shared_ptr<const Definition> definition,
                                                              const nlohmann::json& stored);

/// Of a config.json, as in `expansion = 4, norm = rms`.
std::string describe_hyperparameters(const nlohmann::json& config);

}  // namespace whelp
