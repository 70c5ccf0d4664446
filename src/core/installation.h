#pragma once

#include <string>
#include <string_view>

namespace whelp {

/// Loads <name>.so and returns one of its symbols. Modules are in whelp/ beside libwhelp, or in ../lib/whelp/ from a
/// program with the engine inside it.
void* load_module(std::string_view name, const std::string& symbol);

}  // namespace whelp
