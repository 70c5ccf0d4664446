#pragma once

#include "backends/cuda/runtime/kernels.h"

namespace whelp::cuda {

struct Candidate {
  std::string name;
  Launch launch;
};

struct Gemm;

/// The ways that cuBLASLt has.
std::vector<Candidate> gemm_candidates(const Context& context, const Gemm& gemm);

/// Lists the ways to run an instruction, the safest guess first. The names depend on types, never on addresses.
using ListCandidates = std::function<std::vector<Candidate>(const Instruction&)>;

/// The candidate that was picked for `problem` before, or else the fastest, which becomes the pick. Under
/// DeviceOptions::deterministic it is the first. Timing disturbs only what is transient.
Launch pick_fastest(Context& context, const std::string& problem, const Instruction& call, const ListCandidates& list);

}  // namespace whelp::cuda
