#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "models/family.h"
#include "whelp/definition.h"

namespace whelp {

/// A user's Definition as one more family. Refuses a model_type that is no plain name.
Family defined_family(std::shared_ptr<const Definition> definition);

/// Whether a config.json is that of a Definition.
bool is_defined_config(const nlohmann::json& file);

/// Completes a refusal that has named a model whose definition is not at hand.
constexpr std::string_view kNeedsDefinition =
    "an architecture that a C++ program defines. Only a program that passes that whelp::Definition in its options "
    "can train, run or export it";

}  // namespace whelp
