#include "device/device.h"

#include <algorithm>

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

}  // namespace whelp
