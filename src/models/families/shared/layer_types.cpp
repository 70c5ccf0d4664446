#include "models/families/shared/layer_types.h"

#include <utility>

#include "core/error.h"
#include "io/json.h"

namespace whelp {
namespace {

constexpr std::string_view kFull = "full_attention";

}  // namespace

std::vector<bool> read_layer_types(ConfigReader& file, int layers, std::string_view other,
                                   const std::function<bool(int layer)>& is_other) {
  nlohmann::json types = member(file.file(), "layer_types");
  if (types.is_null()) {
    for (int layer = 0; layer < layers; ++layer) types.push_back(is_other(layer) ? other : kFull);
  }
  if (!types.is_array() || std::ssize(types) != layers) {
    refuse("layer_types must have an entry for each of the {} layers, and cannot be {}", layers, excerpt(types));
  }
  std::vector<bool> others;
  for (const nlohmann::json& type : types) {
    if (type != other && type != kFull) {
      refuse(R"(layer_types has {}, but whelp computes only with "{}" and "{}")", excerpt(type), kFull, other);
    }
    others.push_back(type == other);
  }
  file.write("layer_types", std::move(types));
  return others;
}

nlohmann::json layer_types_where(std::span<const int> marks, int value, std::string_view other) {
  nlohmann::json types = nlohmann::json::array();
  for (const int mark : marks) types.push_back(mark == value ? other : kFull);
  return types;
}

}  // namespace whelp
