#pragma once

#include <optional>
#include <string_view>

#include "models/families/bdh.h"

namespace whelp {

/// Refuses a newer version, and any setting that it does not know. `source` names the file in a refusal, and comes
/// quoted.
BdhConfig read_bdh_config(const nlohmann::json& file, std::string_view source);

/// "float", "int8", "ternary" or "binary".
std::optional<WeightFormat> weight_format_named(std::string_view name);
std::string_view name_of(WeightFormat format);

/// "int8", "int4" or "unsigned".
std::optional<CodeRange> input_format_named(std::string_view name);
std::string_view name_of(CodeRange range);

}  // namespace whelp
