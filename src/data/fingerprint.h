#pragma once

#include <functional>
#include <string>

#include "data/prepared.h"

namespace whelp {

/// Sixteen hexadecimal digits that depend on the ids alone. They tell whether a resumed run has the same data.
/// `between_blocks` may throw, to stop it.
std::string fingerprint(const TokenChain& tokens, const std::function<void()>& between_blocks = {});
/// Likewise, of where the rows end and what is scored.
std::string rows_fingerprint(const Prepared& rows);

}  // namespace whelp
