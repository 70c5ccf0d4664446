#include "backends/reference/mirrored_ranks.h"

#include <algorithm>

#include "core/error.h"

namespace whelp::reference {
namespace {

constexpr std::byte kInFlight{0xff};

std::span<std::byte> bytes_of(const Operand& operand) {
  return {host_pointer(operand.address()), static_cast<size_t>(operand.bytes())};
}

}  // namespace

void MirroredRanks::run(const op::StartReduction&, const Instruction& call) {
  for (const Operand& input : call.inputs) {
    for (double& value : sums_.emplace_back(input, load(input)).second.values) value *= ranks_;
    std::ranges::fill(bytes_of(input), kInFlight);
  }
}

void MirroredRanks::run(const op::FinishReductions&, const Instruction& call) {
  if (sums_.size() != call.inputs.size()) fail("{} reductions began, and {} finish", sums_.size(), call.inputs.size());
  for (const auto& [operand, sum] : std::exchange(sums_, {})) {
    if (std::ranges::count(bytes_of(operand), kInFlight) != operand.bytes()) fail("a node wrote during a reduction");
    store(sum, operand);
  }
}

}  // namespace whelp::reference
