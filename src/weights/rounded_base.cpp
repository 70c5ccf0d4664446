#include "weights/rounded_base.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "io/checksum.h"
#include "quant/round_to_blocks.h"

namespace whelp {

StoredWeights rounded_weights(const TensorSource& source, BlockTypes types) {
  return [&source, types = std::move(types)](const Parameter& parameter) -> StoredWeight {
    StoredWeight stored = source.read(parameter);
    const auto wanted = types.find(parameter.name);
    if (wanted == types.end() || wanted->second == stored.type.dtype) return stored;
    if (is_blocks(stored.type.dtype)) return blocks_of(parameter, floats_of(parameter, stored), wanted->second);
    return blocks_of(parameter, {{stored.type.dtype, parameter.shape}, stored.bytes}, wanted->second);
  };
}

std::string rounding_fingerprint(const TensorSource& source, const Architecture& model) {
  constexpr int64_t kSampledWeights = 8192;
  uint32_t checksum = 0;
  for (const Parameter& parameter : parameters_of(model)) {
    if (!parameter.is_kept_as_blocks()) continue;
    const StoredWeight part = source.read_parts(parameter).front();
    const int64_t count = std::min(part.type.elements(), kSampledWeights);
    const int64_t block = block_of(*parameter.kept_as);
    HostTensor sample = part.elements(0, count).to(DType::f32);
    sample.type.shape = {count / block, block};
    const HostTensor blocks = round_to_blocks(sample, *parameter.kept_as, parameter.name);
    checksum = crc32_of({reinterpret_cast<const char*>(blocks.bytes.data()), blocks.bytes.size()}, checksum);
  }
  return fmt::format("{:08x}", checksum);
}

}  // namespace whelp
