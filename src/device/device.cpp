#include "device/device.h"

#include <algorithm>

#include "core/error.h"

namespace whelp {

size_t Tuning::pick(const std::string& problem, std::span<const std::string> names,
                    const std::function<size_t()>& race) {
  size_t index = names.size();
  for (const KernelPicks* known : {&picks, &cached}) {
    const auto found = known->find(problem);
    if (index == names.size() && found != known->end()) index = std::ranges::find(names, found->second) - names.begin();
  }
  if (index == names.size()) index = race();
  picks[problem] = names[index];
  return index;
}

std::unique_ptr<Buffer> Device::wrap(void*, int64_t) {
  refuse("device {} cannot use another library's memory", info().id);
}

void* Device::pointer_to(Address) { refuse("device {} cannot lend its memory to another library", info().id); }

void Device::link(int, int, const std::function<void(std::span<std::byte>)>&) {
  fail("device {} cannot be linked to others", info().id);
}

}  // namespace whelp
