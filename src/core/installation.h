#pragma once

#include <filesystem>

namespace whelp {

/// The folder of loadable modules: whelp/ beside libwhelp, or ../lib/whelp/ from a program with the engine inside it.
std::filesystem::path module_folder();

}  // namespace whelp
