#include <numeric>

#include "backends/cuda/mma/lora_sums.h"
#include "backends/cuda/runtime/vectors.cuh"

// Bound by the latency of the L2 cache, where the partial sums mostly still are. One launch finishes them all.

namespace whelp::cuda::mma {
namespace {

constexpr int kThreads = 256;
constexpr int kVector = 4;
/// Weights are few and their groups many, so this many lanes share each vector.
constexpr int kLanesPerWeights = 8;

template <typename T>
struct LowRankJob {
  const float* partial_sums;
  T* result;
  int64_t tokens;
  int rank, bands;
  int first_strips[kMostBands + 1];
  float factor;
};

struct WeightJob {
  const float* partial_sums;
  float* result;
  int64_t elements;
  int groups;
  float factor;
  bool accumulate;
  unsigned blocks;
};

template <typename T>
struct Jobs {
  WeightJob weights[2];
  LowRankJob<T> low_rank;
};

template <typename T>
__device__ void finish(const LowRankJob<T>& job, int64_t thread) {
  const int64_t band_elements = job.tokens * job.rank;
  const int64_t band = thread * kVector / band_elements;
  const int64_t at = thread * kVector - band * band_elements;
  if (band >= job.bands) return;
  Floats<kVector> sum = filled<kVector>(0);
#pragma unroll 4
  for (int strip = job.first_strips[band]; strip < job.first_strips[band + 1]; ++strip) {
    sum += load<kVector>(job.partial_sums + strip * band_elements + at);
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum[i] *= job.factor;
  store(job.result + (at / job.rank * job.bands + band) * job.rank + at % job.rank, sum);
}

__device__ void finish(const WeightJob& job, int64_t thread) {
  constexpr int kVectorsPerWarp = kWarp / kLanesPerWeights;
  const int64_t at = (thread / kWarp * kVectorsPerWarp + thread % kVectorsPerWarp) * kVector;
  const auto first_group = static_cast<int>(thread % kWarp / kVectorsPerWarp);
  const int groups = at < job.elements ? job.groups : 0;
  Floats<kVector> sum = filled<kVector>(0);
#pragma unroll 4
  for (int group = first_group; group < groups; group += kLanesPerWeights) {
    sum += load<kVector>(job.partial_sums + group * job.elements + at);
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum[i] = job.factor * lanes_sum<kLanesPerWeights, kVectorsPerWarp>(sum[i]);
  if (first_group > 0 || at >= job.elements) return;
  if (job.accumulate) sum += load<kVector>(job.result + at);
  store(job.result + at, sum);
}

template <typename T>
__global__ __launch_bounds__(kThreads) void finish_kernel(const __grid_constant__ Jobs<T> jobs) {
  int64_t block = blockIdx.x;
  for (const WeightJob& job : jobs.weights) {
    if (block < job.blocks) return finish(job, block * kThreads + threadIdx.x);
    block -= job.blocks;
  }
  finish(jobs.low_rank, block * kThreads + threadIdx.x);
}

template <typename T>
Launch finish_as(const LoraSums& sums) {
  const Operand& low_rank = sums.low_rank.tensor;
  Jobs<T> jobs{.low_rank = {.partial_sums = sums.low_rank_partial_sums(),
                            .result = pointer<T>(low_rank),
                            .tokens = low_rank.rows(),
                            .rank = static_cast<int>(sums.rank()),
                            .bands = static_cast<int>(sums.strips_of_bands.size()),
                            .factor = sums.low_rank.factor}};
  std::partial_sum(sums.strips_of_bands.begin(), sums.strips_of_bands.end(), jobs.low_rank.first_strips + 1);
  auto blocks = static_cast<unsigned>(ceil_div(low_rank.elements() / kVector, kThreads));
  for (size_t i = 0; i < sums.weights.size(); ++i) {
    const auto& [tensor, factor] = sums.weights[i];
    jobs.weights[i] = {sums.weight_partial_sums(i),
                       pointer<float>(tensor),
                       tensor.elements(),
                       sums.groups,
                       factor,
                       tensor.accumulate,
                       static_cast<unsigned>(ceil_div(tensor.elements() / kVector * kLanesPerWeights, kThreads))};
    blocks += jobs.weights[i].blocks;
  }
  return launcher(finish_kernel<T>, {blocks, kThreads}, jobs);
}

}  // namespace

int LoraSums::strips() const { return std::reduce(strips_of_bands.begin(), strips_of_bands.end()); }

int64_t LoraSums::floats_before(size_t weights_index) const {
  int64_t floats = strips() * low_rank.tensor.rows() * rank();
  for (size_t i = 0; i < weights_index; ++i) floats += groups * weights[i].tensor.elements();
  return floats;
}

int64_t LoraSums::scratch_bytes() const { return floats_before(weights.size()) * size_of(DType::f32); }

Launch LoraSums::finish() const {
  return low_rank.tensor.dtype == DType::bf16 ? finish_as<bf16>(*this) : finish_as<f16>(*this);
}

}  // namespace whelp::cuda::mma
