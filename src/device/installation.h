#pragma once

#include <filesystem>

namespace whelp {

/// The folder of the back ends: whelp/ beside libwhelp, or ../lib/whelp/ from a program that has the engine inside it.
std::filesystem::path module_folder();

}  // namespace whelp
