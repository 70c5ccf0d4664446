#include "infer/reservation.h"

#include "core/error.h"
#include "core/mentions.h"
#include "infer/kv_pools.h"

namespace whelp {

void reserve_or_refuse(Runtime& runtime, std::span<const Plan> plans, const Phrase& remedy) {
  const Device& device = runtime.device();
  if (const int64_t bytes = runtime.missing_bytes(plans); bytes > device.available_bytes()) {
    refuse("the model needs {} MiB{}, but {} has {} MiB free; use {}another device, or a lower {}", bytes >> 20,
           runtime.variables().empty() ? "" : " beside its weights", device.info().id, device.available_bytes() >> 20,
           remedy, option("precision"));
  }
  reserve_pools(runtime, plans.front().graph);
  runtime.reserve(plans);
}

}  // namespace whelp
