#include <nlohmann/json.hpp>

#include "models/bdh.h"

namespace whelp {

Bdh::Bdh(const BdhConfig& config) : config_(config) {}

nlohmann::json Bdh::config_json() const { return {}; }

}  // namespace whelp
