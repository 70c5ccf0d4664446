#pragma once

#include <nanobind/nanobind.h>

#include "whelp/phrase.h"

namespace whelp::python {

/// With the options that it mentions as keywords.
nanobind::str spelled(const Phrase& message);

}  // namespace whelp::python
