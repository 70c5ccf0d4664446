#pragma once

#include <string>

#include "whelp/phrase.h"

namespace whelp::app {

/// Without the two dashes in front.
std::string flag_name(std::string option);

/// With the options that it mentions as flags.
std::string spelled(const Phrase& message);

}  // namespace whelp::app
