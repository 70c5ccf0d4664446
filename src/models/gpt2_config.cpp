#include <nlohmann/json.hpp>

#include "models/gpt2.h"

namespace whelp {

Gpt2::Gpt2(const Gpt2Config& config) : config_(config) {}

nlohmann::json Gpt2::config_json() const { return {}; }

}  // namespace whelp
