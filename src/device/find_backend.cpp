#include "device/find_backend.h"

#include "core/error.h"
#include "core/installation.h"

namespace whelp {

const Backend& find_backend(std::string_view name) {
  try {
    return *reinterpret_cast<const Backend* (*)()>(load_module(name, kBackendEntryPoint + std::string(name)))();
  } catch (const Error& error) {
    const std::string_view cause = error.what();
    const size_t end = cause.find(": cannot open shared object file");
    if (name != "cuda" || end == std::string_view::npos || !cause.starts_with("lib")) throw;
    fail("NVIDIA's {} was not found: run `pip install 'whelp[cuda]'`, or name its folder in LD_LIBRARY_PATH",
         cause.substr(0, end));
  }
}

}  // namespace whelp
