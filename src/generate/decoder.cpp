#include "generate/decoder.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "models/passes.h"

namespace whelp {
namespace {

/// Long enough to keep a device busy, and short enough that a short prompt wastes little on padding.
int64_t chunk_length(int64_t context) { return std::min<int64_t>(context, 64); }

}  // namespace

std::vector<Plan> plan_generation(Device& device, const Architecture& model, DType precision) {
  std::vector<Plan> plans;
  for (const int64_t length : {chunk_length(model.context()), int64_t{1}}) {
    plans.emplace_back(device, decoding_graph(model, {.length = length, .precision = precision}, 1));
  }
  return plans;
}

CachedDecoder::CachedDecoder(Runtime& runtime, std::span<const Plan> plans, const Architecture& model)
    : context_(model.context()), prefill_(runtime.load(plans[0])), step_(runtime.load(plans[1])) {
  for (Executable* executable : {&prefill_, &step_}) executable->write_one(port::kSlots, int32_t{0});
  step_.write_one(port::kPredicted, int32_t{0});
}

HostTensor CachedDecoder::feed(std::span<const int32_t> tokens) {
  if (tokens.empty() || std::ssize(tokens) > room())
    fail("cannot feed {} tokens with room for {}", tokens.size(), room());
  Executable& executable = tokens.size() == 1 ? step_ : prefill_;
  const int64_t length = tokens.size() == 1 ? 1 : chunk_length(context_);
  while (!tokens.empty()) {
    const int64_t count = std::min<int64_t>(length, std::ssize(tokens));
    run(executable, length, tokens.first(count));
    tokens = tokens.subspan(count);
  }
  return executable.read(port::kLogits).wait().to(DType::f32);
}

void CachedDecoder::run(Executable& executable, int64_t length, std::span<const int32_t> tokens) {
  constexpr int32_t kPaddingPosition = -1;
  std::vector<int32_t> padded(tokens.begin(), tokens.end());
  std::vector<int32_t> positions(tokens.size());
  std::iota(positions.begin(), positions.end(), static_cast<int32_t>(position_));
  padded.resize(length, 0);
  positions.resize(length, kPaddingPosition);

  executable.write<int32_t>(port::kTokens, padded);
  executable.write<int32_t>(port::kPositions, positions);
  if (&executable == &prefill_) executable.write_one(port::kPredicted, static_cast<int32_t>(tokens.size() - 1));
  executable.run();
  position_ += std::ssize(tokens);
}

}  // namespace whelp
