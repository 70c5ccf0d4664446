#pragma once

#include "quant/block_matmuls.h"

namespace whelp {

/// The variable, f32 [1], by which a matrix that is kept in e4m3 is multiplied. The parts of a stack have equal ones.
VariableName frozen_scale_name(const std::string& matrix);

/// Rewrites a graph so that its variables hold each matrix as Parameter::kept_as says. Every node that reads one gets
/// an upcast copy of its own, which is gone again when that node has run. Of a table, only the rows that are looked up
/// are upcast. For blocks, see use_blocks.
void keep_frozen_weights_narrow(Graph& graph, BlockUse use = BlockUse::training);

}  // namespace whelp
