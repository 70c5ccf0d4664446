#include "core/installation.h"

#include <dlfcn.h>

#include <filesystem>

#include "core/error.h"
#include "core/system.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

fs::path module_folder() {
  static constexpr char kAnchor = 0;
  // For a program the loader gives the name that it was started by, which need not lead to it.
  if (Dl_info owner{}; dladdr(&kAnchor, &owner) != 0 && owner.dli_fname != nullptr) {
    const fs::path file = owner.dli_fname;
    if (file.filename().string().starts_with("libwhelp.")) return fs::weakly_canonical(file).parent_path() / "whelp";
  }
  return executable_path().parent_path().parent_path() / "lib" / "whelp";
}

}  // namespace

void* load_module(std::string_view name, const std::string& symbol) {
  const fs::path module = module_folder() / fmt::format("{}.so", name);
  if (!fs::exists(module)) {
    fail("the {} module was not built: there is no {}; run `make build` in whelp's source", name, module.string());
  }
  return load_symbol(module, symbol.c_str());
}

}  // namespace whelp
