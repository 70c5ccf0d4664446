#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "models/config_reader.h"

namespace whelp {

/// For each layer, whether layer_types calls it `other` and not "full_attention". Without that key, `is_other` says.
std::vector<bool> read_layer_types(ConfigReader& file, int layers, std::string_view other,
                                   const std::function<bool(int layer)>& is_other);

/// The list in which those layers are of the `other` type whose mark is `value`.
nlohmann::json layer_types_where(std::span<const int> marks, int value, std::string_view other);

}  // namespace whelp
