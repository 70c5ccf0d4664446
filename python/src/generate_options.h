#pragma once

#include <nanobind/nanobind.h>

#include "whelp/generation.h"

namespace whelp::python {

/// From what prompt_fields and sampling_fields of _prompts.py give.
GenerateOptions generate_options(const nanobind::dict& given);

}  // namespace whelp::python
