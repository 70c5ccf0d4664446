#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string_view>
#include <vector>

#include "models/architecture.h"
#include "models/family.h"

namespace whelp {

class Definition;

/// One for each file in models/families/, in the order of their names.
std::span<const Family> families();
/// Null if there is none.
const Family* find_family(std::string_view model_type);
const Family& default_family();
/// Their model_types.
std::vector<std::string_view> architecture_names();
/// Those of all of them, each once.
std::vector<FamilySetting> family_settings();

/// The config.json that a GGUF file stands for. Refuses an architecture that no family reads.
nlohmann::json config_from_gguf(GgufKeys& keys);

/// `source` names the config.json in a refusal, and comes quoted. With a definition, it must be of that one.
Architecture read_architecture(const nlohmann::json& config, std::string_view source,
                               const NoticeCallback& on_notice = {},
                               const std::shared_ptr<const Definition>& definition = {});

}  // namespace whelp
