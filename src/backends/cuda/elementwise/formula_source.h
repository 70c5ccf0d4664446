#pragma once

#include <string>

#include "device/formula_call.h"

namespace whelp::cuda {

/// The elements that a thread of a formula's kernel takes.
inline int elements_per_thread(const FormulaCall& call) { return call.moves_in_vectors_of(8) ? 8 : 1; }

/// The kernel `formula`, which needs no header. Its arguments are 64-bit words: the count of threads, the columns, and
/// then an address and a row's stride for each read and each write. So it serves every size.
std::string formula_source(const Formula& formula, const FormulaCall& call);

}  // namespace whelp::cuda
