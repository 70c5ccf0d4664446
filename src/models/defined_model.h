#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "models/architecture.h"
#include "whelp/definition.h"

namespace whelp {

/// A user's Definition as one more family. Refuses a model_type that is no plain name.
Family defined_family(std::shared_ptr<const Definition> definition);

/// What a run keeps of its definition: the checksum, and the hyperparameters if it has any.
std::string definition_fingerprint(const Architecture& model);
/// From one of those to another, as a clause.
std::string describe_definition_change(std::string_view before, std::string_view now);

/// Whether a config.json is that of a Definition.
bool is_defined_config(const nlohmann::json& file);

/// Completes a refusal that has named a model whose definition is not at hand.
constexpr std::string_view kNeedsDefinition =
    "an architecture that a program defines. Only a program that passes it as `definition` (a whelp::Definition in "
    "C++, a whelp.nn.Definition in Python) can train, run or export it";

}  // namespace whelp
