#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "whelp/definition.h"

namespace whelp::python {

/// Of a whelp.nn.Definition or a subclass of it; null for None. This needs the GIL, but the result may be called and
/// destroyed without it. What the user's code raises leaves it as a nanobind::python_error.
std::shared_ptr<const Definition> to_definition(nanobind::handle given);

}  // namespace whelp::python
