#pragma once

#include <memory>
#include <type_traits>

namespace whelp {

/// A failed release has no one to report to.
template <auto release>
struct Releaser {
  void operator()(auto* handle) const { static_cast<void>(release(handle)); }
};

/// Owns a C library's handle.
template <typename Handle, auto release>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<release>>;

}  // namespace whelp
