#include "backends/cuda/runtime/nccl.h"

#include <array>
#include <exception>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/system.h"

namespace whelp::cuda {
namespace {

/// The binary interface of NCCL 2, as far as it is used. So building needs no header, and running alone no library.
struct Library {
  struct UniqueId {
    std::array<std::byte, 128> bytes;
  };
  static constexpr int kFloat32 = 7;
  static constexpr int kSum = 0;
  /// 2.9 brought capture into graphs.
  static constexpr int kOldestVersion = 20900;

  Library() {
    const std::string named = environment_value("WHELP_NCCL");
    const std::string file = named.empty() ? "libnccl.so.2" : named;
    if (file == "off") fail("WHELP_NCCL is off");
    const auto load = [&]<typename Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(load_symbol(file, name));
    };
    load(get_version, "ncclGetVersion");
    load(get_error_string, "ncclGetErrorString");
    load(get_unique_id, "ncclGetUniqueId");
    load(comm_init_rank, "ncclCommInitRank");
    load(comm_destroy, "ncclCommDestroy");
    load(comm_abort, "ncclCommAbort");
    load(group_start, "ncclGroupStart");
    load(group_end, "ncclGroupEnd");
    load(all_reduce, "ncclAllReduce");
    int version = 0;
    get_version(&version);
    if (version < kOldestVersion) fail("{} is older than NCCL 2.9", file);
  }

  void verify(int result, const char* doing) const {
    if (result == 0) return;
    fail("NCCL failed while {}: {}. NCCL_DEBUG=WARN says more, and WHELP_NCCL=off does without it", doing,
         get_error_string(result));
  }

  int (*get_version)(int* version) = nullptr;
  const char* (*get_error_string)(int result) = nullptr;
  int (*get_unique_id)(UniqueId* id) = nullptr;
  int (*comm_init_rank)(void** comm, int ranks, UniqueId id, int rank) = nullptr;
  int (*comm_destroy)(void* comm) = nullptr;
  int (*comm_abort)(void* comm) = nullptr;
  int (*group_start)() = nullptr;
  int (*group_end)() = nullptr;
  int (*all_reduce)(const void* from, void* to, size_t count, int type, int op, void* comm, cudaStream_t) = nullptr;
};

}  // namespace

struct Nccl::Communicator : Library {
  Communicator(int rank, int ranks, const std::function<void(std::span<std::byte>)>& broadcast) {
    UniqueId id{};
    if (rank == 0) verify(get_unique_id(&id), "starting");
    broadcast(id.bytes);
    verify(comm_init_rank(&comm, ranks, id, rank), "joining the other ranks");
  }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// An orderly end waits for the other ranks, which a failure may have taken.
  ~Communicator() { (std::uncaught_exceptions() > 0 ? comm_abort : comm_destroy)(comm); }

  /// As one group, so that NCCL makes few kernels of many small tensors.
  void sum(std::span<const std::span<float>> tensors, cudaStream_t stream) const {
    verify(group_start(), "summing");
    int result = 0;
    for (const std::span<float> tensor : tensors) {
      if (result == 0) result = all_reduce(tensor.data(), tensor.data(), tensor.size(), kFloat32, kSum, comm, stream);
    }
    const int ended = group_end();
    verify(result != 0 ? result : ended, "summing");
  }

  void* comm = nullptr;
};

Nccl::Nccl(int rank, int ranks, const std::function<void(std::span<std::byte>)>& broadcast)
    : communicator_(std::make_unique<Communicator>(rank, ranks, broadcast)) {
  warm_up();
}

Nccl::~Nccl() = default;

/// NCCL picks an algorithm by size, and connects and allocates for each when it is first used. That is better done
/// before the free memory is measured, and outside a capture.
void Nccl::warm_up() const {
  constexpr size_t kMostFloats = size_t{1} << 26;
  constexpr int64_t kBytes = kMostFloats * sizeof(float);
  const DeviceMemory memory = allocate_device(kBytes);
  check(cudaMemsetAsync(memory.get(), 0, kBytes, stream_.get()), "filling a buffer");
  for (size_t count = 1; count <= kMostFloats; count *= 4) {
    const std::array tensors{std::span(reinterpret_cast<float*>(memory.get()), count)};
    communicator_->sum(tensors, stream_.get());
  }
  check(cudaStreamSynchronize(stream_.get()), "trying NCCL");
}

Launch Nccl::compile(const op::StartReduction&, const Instruction& call) const {
  std::vector<std::span<float>> tensors;
  tensors.reserve(call.inputs.size());
  for (const Operand& input : call.inputs) tensors.emplace_back(pointer<float>(input), input.elements());
  return [this, tensors](cudaStream_t stream) {
    order_streams(stream, stream_.get(), forked_);
    communicator_->sum(tensors, stream_.get());
  };
}

/// A capture must join every stream that it has forked. In a profile, this takes what the overlap did not hide.
Launch Nccl::compile(const op::FinishReductions&, const Instruction&) const {
  return [this](cudaStream_t stream) { order_streams(stream_.get(), stream, joined_); };
}

}  // namespace whelp::cuda
