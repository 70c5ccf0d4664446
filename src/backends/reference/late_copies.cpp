#include "backends/reference/late_copies.h"

#include <algorithm>

namespace whelp::reference {

void LateCopies::start(const Operand& source, const Operand& target) {
  std::fill_n(host_pointer(target.address()), target.bytes(), std::byte{0xff});
  started_.emplace_back(source, target);
}

void LateCopies::run(const op::AwaitCopies&, const Instruction&) {
  for (const auto& [source, target] : std::exchange(started_, {})) {
    std::copy_n(host_pointer(source.address()), source.bytes(), host_pointer(target.address()));
  }
}

}  // namespace whelp::reference
