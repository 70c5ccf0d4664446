#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>

#include "whelp/model.h"

// What the page asks of the model, under /inspect/. A request that is wrong gets an InputError.

namespace whelp::app {

/// GET /inspect/model
nlohmann::json inspect_model(const Model& model);
/// GET /inspect/curves
nlohmann::json inspect_curves(const Model& model);
/// POST /inspect/surprise. It gives up once the client has left.
nlohmann::json inspect_surprise(Model& model, const nlohmann::json& request, const std::function<bool()>& has_left);
/// POST /inspect/layer. Likewise.
nlohmann::json inspect_layer(Model& model, const nlohmann::json& request, const std::function<bool()>& has_left);

}  // namespace whelp::app
