#pragma once

#include <span>

#include "device/runtime.h"
#include "whelp/phrase.h"

namespace whelp {

/// Allocates for the plans, or refuses if the device lacks the memory. `remedy` is empty, or the first items of a list.
void reserve_or_refuse(Runtime& runtime, std::span<const Plan> plans, const Phrase& remedy);

}  // namespace whelp
