#pragma once

#include "backends/cuda/hopper/tensor_map.h"
#include "backends/cuda/runtime/vectors.cuh"

// TMA copies, which move boxes of a matrix, and the barriers that wait for them. Shared memory goes by its 32-bit
// addresses.

namespace whelp::cuda::hopper {

constexpr int kWarpgroup = 4 * kWarp;
/// The most that a block can have.
constexpr int kSharedBytes = 227 << 10;
/// Eight rows of a box, after which the swizzle repeats. Boxes are aligned to it.
constexpr int kAtomBytes = 8 * kRowBytes;

/// A block's dynamic shared memory. It is aligned to kAtomBytes in a kernel that has no static shared memory.
__device__ inline uint32_t shared_memory() {
  extern __shared__ __align__(kAtomBytes) uint8_t shared_start[];  // NOLINT(*-non-const-global-variables)
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_start));
}

/// The place of a row's byte in a box.
__device__ inline uint32_t swizzled(uint32_t row, uint32_t byte) { return row * kRowBytes + (byte ^ (row % 8 * 16)); }

__device__ inline int lane() { return static_cast<int>(threadIdx.x % kWarp); }

/// As threadIdx.x / kWarp, in a form that the compiler knows to be the same for all lanes.
__device__ inline int warp_in_block() { return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarp, 0); }

/// True for one lane of a converged warp, always the same.
__device__ inline bool is_elected() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Each warpgroup calls one of the two, once, in its own branch.
template <int kRegisters>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// One of a block's sixteen barriers, for some of its warps. __syncthreads has number 0.
struct NamedBarrier {
  int number;
  int threads;

  __device__ void wait() const { asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
  __device__ void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
};

/// An mbarrier: eight bytes of shared memory that count arrivals and copied bytes. When all have come, a new phase
/// begins.
struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  /// publish_barriers() and a barrier of the block or cluster must follow.
  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  /// At its twin in a block of the cluster.
  __device__ void arrive_at(uint32_t block) const {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::
            "r"(address),
        "r"(block)
        : "memory");
  }
  __device__ void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  /// Without arriving.
  __device__ void expect(uint32_t bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  /// Arrives when all of this thread's cp.async copies so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  /// For the end of a phase of this parity. A new barrier counts as having ended an odd one.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }" ::
            "r"(address),
        "r"(parity)
        : "memory");
  }
};

__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// A place in a ring of stages, and the parity of this round through it.
template <int kStages>
struct PipelineState {
  uint32_t stage = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
  __device__ void skip(uint32_t count) {
    parity ^= (stage + count) / kStages % 2;
    stage = (stage + count) % kStages;
  }
};

/// A box's first element in a MatrixGrid.
struct Corner {
  int column, row, head, sequence;
};

/// One thread starts a copy. The barrier counts the whole box, also what lies outside the matrix.
__device__ inline void load_box(uint32_t target, const CUtensorMap& map, Corner at, Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(target),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.sequence), "r"(landed.address)
      : "memory");
}

/// Brings a box into the L2 cache.
__device__ inline void prefetch_box(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.head), "r"(at.sequence));
}

/// As load_box, for bytes as they lie. Both addresses and the count are multiples of 16.
__device__ inline void load_bytes(uint32_t target, const void* source, uint32_t bytes, Barrier landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(landed.address)
               : "memory");
}

/// To the same address, and barrier, in each block of the cluster whose bit is set.
__device__ inline void multicast_box(uint32_t target, const CUtensorMap& map, Corner at, Barrier landed,
                                     uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, "
      "%3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.sequence), "r"(landed.address), "h"(blocks)
      : "memory");
}

/// Between threads' own use of shared memory and a later one by TMA or a wgmma.
__device__ inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// For tensors far larger than the cache, which should not push out of it what is read again and again.
__device__ inline uint64_t first_to_leave_cache() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline void stream_box_in(uint32_t target, const CUtensorMap& map, Corner at, Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, "
      "%4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.sequence), "r"(landed.address),
      "l"(first_to_leave_cache())
      : "memory");
}

__device__ inline void stream_box_out(const CUtensorMap& map, Corner at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(
          &map),
      "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.sequence), "r"(source), "l"(first_to_leave_cache())
      : "memory");
}

/// Makes a group of the stores that this thread has started since the last.
__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Until all but this thread's newest groups have read their shared memory.
template <int kPending>
__device__ void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// Four matrices of 8 x 8 16-bit elements. Lane l has two neighbours in row l / 4 of each, and gives the address of row
/// l % 8 of matrix l / 8.
using Fragments = Vector<uint32_t, 4>;

template <bool kTransposed = false>
__device__ Fragments load_fragments(uint32_t address) {
  Fragments f;
  if constexpr (kTransposed) {  // NOLINT(bugprone-branch-clone): it does not compare the instructions' text
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
  }
  return f;
}

__device__ inline void store_fragments(uint32_t address, const Fragments& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(f[0]), "r"(f[1]),
               "r"(f[2]), "r"(f[3])
               : "memory");
}

/// Two floats in a 16-bit type, the first in the low half.
template <typename T = bf16>
__device__ uint32_t packed(float first, float second) {
  const Vector<T, 2> pair = cast<T>(Floats<2>{first, second});
  return reinterpret_cast<const uint32_t&>(pair);
}
template <typename T = bf16>
__device__ float2 unpacked(uint32_t pair) {
  if constexpr (std::is_same_v<T, f16>) return __half22float2(reinterpret_cast<const __half2&>(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

}  // namespace whelp::cuda::hopper
