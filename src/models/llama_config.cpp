#include <nlohmann/json.hpp>

#include "models/llama.h"

namespace whelp {

Llama::Llama(const LlamaConfig& config) : config_(config) {}

nlohmann::json Llama::config_json() const { return {}; }

}  // namespace whelp
