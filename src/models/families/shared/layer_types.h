#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "models/config_reader.h"

namespace whelp {

/// For each layer, whether layer_types calls it `other` and not "full_attention". Without that key, `is_other` says.
std::vector<bool> read_layer_types(ConfigReader& file, int layers, std::string_view other,
                                   const std::function<bool(int layer)>& is_other);

}  // namespace whelp
