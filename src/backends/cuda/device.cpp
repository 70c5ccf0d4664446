#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "backends/cuda/attention/cudnn_attention.h"
#include "backends/cuda/elementwise/formulas.h"
#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/runtime/kernel_images.h"
#include "backends/cuda/runtime/kernels.h"
#include "backends/cuda/runtime/nccl.h"
#include "backends/cuda/runtime/offloading.h"
#include "backends/cuda/runtime/transfers.h"
#include "core/error.h"

namespace whelp::cuda {
namespace {

/// For the kernels that cuBLAS and cuDNN load on first use, and for the graphs.
constexpr int64_t kReservedBytes = int64_t{512} << 20;

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describing a device");
  return properties;
}

/// Of one multiprocessor, for dense 16-bit GEMMs that are summed in f32.
double flops_per_clock(const cudaDeviceProp& properties) {
  if (properties.major == 10) return 8192;
  if (properties.major == 9) return 4096;
  return properties.major == 8 && properties.minor == 0 ? 2048 : 512;
}

NominalRates nominal_rates(int ordinal, const cudaDeviceProp& properties) {
  // What good kernels reach of the peaks.
  constexpr double kShareOfFlops = 0.65;
  constexpr double kShareOfBus = 0.85;
  const auto hertz = [&](cudaDeviceAttr clock) {
    int kilohertz = 0;
    check(cudaDeviceGetAttribute(&kilohertz, clock, ordinal), "describing a device");
    return kilohertz > 0 ? 1e3 * kilohertz : 1e9;
  };
  const double flops = flops_per_clock(properties) * properties.multiProcessorCount * hertz(cudaDevAttrClockRate);
  // The bus moves data on both edges of its clock.
  const double bytes = 2 * hertz(cudaDevAttrMemoryClockRate) * std::max(properties.memoryBusWidth, 64) / 8;
  return {.flops_per_second = kShareOfFlops * flops,
          .bytes_per_second = kShareOfBus * bytes,
          .launch_seconds = 3e-6,
          .offload_bytes_per_second = 25e9};
}

DeviceInfo describe(int index, int ordinal, const cudaDeviceProp& properties) {
  const auto memory = static_cast<int64_t>(properties.totalGlobalMem);
  return {.id = fmt::format("cuda:{}", index),
          .name = properties.name,
          .memory_bytes = memory,
          .precisions = {DType::bf16, DType::f32, DType::f16},
          .has_fp8 = properties.major * 10 + properties.minor >= 89,
          .stacks_matmuls = true,
          .features = {fmt::format("sm_{}{}", properties.major, properties.minor), Cublas::version(),
                       CudnnAttention::version()},
          .rates = nominal_rates(ordinal, properties),
          .link_id = fmt::format("{:02x}", fmt::join(std::bit_cast<std::array<uint8_t, 16>>(properties.uuid), "")),
          .is_asynchronous = true};
}

/// CUDA's numbers for the GPUs that have bf16.
std::vector<int> usable_ordinals() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) fail("there is no NVIDIA driver, or it is older than CUDA 13 needs (580)");
  check(status, "looking for devices");
  std::vector<int> ordinals;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    if (properties_of(ordinal).major >= 8) ordinals.push_back(ordinal);
  }
  if (ordinals.empty() && count > 0) fail("{} is older than sm_80 (Ampere)", properties_of(0).name);
  return ordinals;
}

void select(int ordinal) { check(cudaSetDevice(ordinal), "selecting a device"); }

class CudaProgram final : public Program {
 public:
  CudaProgram(int ordinal, cudaStream_t stream, std::vector<Launch> launches)
      : ordinal_(ordinal), stream_(stream), launches_(std::move(launches)), cuda_graph_(stream, in_order(launches_)) {}

  void run() override {
    select(ordinal_);
    cuda_graph_.replay(stream_);
  }

  std::vector<double> profile() override {
    select(ordinal_);
    std::vector<Event> marks;
    const auto mark = [&] {
      marks.push_back(make_event(cudaEventDefault));
      check(cudaEventRecordWithFlags(marks.back().get(), stream_, cudaEventRecordExternal), "marking a time");
    };
    const CudaGraph marked(stream_, [&](cudaStream_t stream) {
      mark();
      for (const Launch& launch : launches_) {
        launch(stream);
        mark();
      }
    });
    marked.replay(stream_);
    std::vector<double> seconds(launches_.size());
    for (size_t i = 0; i < seconds.size(); ++i) seconds[i] = seconds_between(marks[i], marks[i + 1]);
    return seconds;
  }

 private:
  int ordinal_;
  cudaStream_t stream_;
  std::vector<Launch> launches_;  // they own tables that the recording points to
  CudaGraph cuda_graph_;
};

class CudaDevice final : public Device {
 public:
  /// The device must have been selected.
  CudaDevice(int index, int ordinal, const cudaDeviceProp& properties, const DeviceOptions& options)
      : ordinal_(ordinal),
        info_(describe(index, ordinal, properties)),
        cudnn_(options.deterministic),
        formulas_(properties.major * 10 + properties.minor, kernel_cache()),
        context_{options,
                 info_.name,
                 properties.multiProcessorCount,
                 static_cast<int>(properties.sharedMemPerMultiprocessor),
                 properties.major >= 9 && !options.portable,
                 properties.major == 9 && !options.portable,
                 stream_.get(),
                 tuning(),
                 cublas_,
                 cudnn_} {}
  ~CudaDevice() override { cudaStreamSynchronize(stream_.get()); }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] std::set<Fusion> fusions() const override {
    std::set<Fusion> taken = context_.is_hopper ? all_fusions() : common_fusions();
    taken.insert(Fusion::expert_matmul);
    return taken;
  }

  [[nodiscard]] int64_t available_bytes() const override {
    select(ordinal_);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measuring free memory");
    return std::max<int64_t>(static_cast<int64_t>(free) - kReservedBytes, 0);
  }

  std::unique_ptr<Buffer> allocate(int64_t bytes, std::byte fill) override {
    select(ordinal_);
    auto buffer = std::make_unique<CudaBuffer>(bytes);
    check(cudaMemsetAsync(buffer->memory.get(), std::to_integer<int>(fill), bytes, stream_.get()), "filling a buffer");
    return buffer;
  }

  std::unique_ptr<Buffer> allocate_on_host(int64_t bytes) override {
    select(ordinal_);
    return std::make_unique<CudaBuffer>(allocate_pinned(bytes));
  }

  void write(Address target, std::span<const std::byte> bytes) override {
    select(ordinal_);
    transfers_.write(pointer(target), bytes);
  }

  std::unique_ptr<Readback> read(Address source, int64_t bytes) override {
    select(ordinal_);
    return transfers_.read(pointer(source), bytes);
  }

  std::unique_ptr<Buffer> wrap(void* memory, int64_t bytes) override {
    // Kernels move up to 16 bytes at once, and never more than a tensor has.
    const uint64_t alignment = std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(bytes, 1, 16)));
    if (reinterpret_cast<uintptr_t>(memory) % alignment != 0) {
      refuse("its address must be a multiple of {} bytes on {}: use a copy of it", alignment, info_.id);
    }
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, memory), "looking up an address");
    if (attributes.type != cudaMemoryTypeManaged &&
        (attributes.type != cudaMemoryTypeDevice || attributes.device != ordinal_)) {
      refuse("its memory is not on {}, which is CUDA's device {}", info_.id, ordinal_);
    }
    return std::make_unique<CudaBuffer>(static_cast<std::byte*>(memory));
  }

  void* pointer_to(Address address) override { return pointer(address); }

  void wait_for(uintptr_t queue) override {
    if (callers_ordinal_ < 0) check(cudaGetDevice(&callers_ordinal_), "finding the current device");
    select(ordinal_);
    auto* const theirs = std::bit_cast<cudaStream_t>(queue);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(theirs, &capture), "looking at the caller's stream");
    if (capture != cudaStreamCaptureStatusNone) {
      restore_callers_device();
      refuse("whelp cannot be called while a CUDA graph is being captured");
    }
    order_streams(theirs, stream_.get(), between_streams_);
  }

  /// It also gives the thread back the device that was current at wait_for.
  void hand_over(uintptr_t queue) override {
    select(ordinal_);
    order_streams(stream_.get(), std::bit_cast<cudaStream_t>(queue), between_streams_);
    restore_callers_device();
  }

  void link(int rank, int ranks, const std::function<void(std::span<std::byte>)>& broadcast) override {
    select(ordinal_);
    nccl_.emplace(rank, ranks, broadcast);
  }

  int64_t scratch_bytes(const Instruction& call) override {
    select(ordinal_);
    return call.op.visit([&](const auto& kind) -> int64_t {
      if constexpr (requires { cuda::scratch_bytes(context_, kind, call); }) {
        return cuda::scratch_bytes(context_, kind, call);
      }
      return 0;
    });
  }

  std::unique_ptr<Program> compile(std::vector<Instruction> instructions) override {
    select(ordinal_);
    formulas_.prepare(instructions);
    std::vector<Launch> launches(instructions.size());
    for (const bool generated : {false, true}) {
      for (size_t i = 0; i < instructions.size(); ++i) {
        if (instructions[i].op.is<op::Elementwise>() == generated) launches[i] = launch_of(instructions[i]);
      }
    }
    return std::make_unique<CudaProgram>(ordinal_, stream_.get(), std::move(launches));
  }

 private:
  Launch launch_of(const Instruction& call) {
    return call.op.visit([&](const auto& kind) -> Launch {
      if constexpr (requires { cuda::compile(context_, kind, call); }) {
        return cuda::compile(context_, kind, call);
      } else if constexpr (requires { formulas_.compile(kind, call); }) {
        return formulas_.compile(kind, call);
      } else if constexpr (requires { offloading_.compile(kind, call); }) {
        return offloading_.compile(kind, call);
      } else if constexpr (requires { nccl_->compile(kind, call); }) {
        if (!nccl_) fail("{} needs a device that is linked to others", kind.kTraits.name);
        return nccl_->compile(kind, call);
      } else {
        fail("device cuda has no operation {}", kind.kTraits.name);
      }
    });
  }

  void restore_callers_device() {
    if (const int callers = std::exchange(callers_ordinal_, -1); callers >= 0 && callers != ordinal_) select(callers);
  }

  int ordinal_;
  int callers_ordinal_ = -1;
  /// A wait is for what the event held when it was queued, so one event serves them all.
  Event between_streams_ = make_event(cudaEventDisableTiming);
  DeviceInfo info_;
  Stream stream_ = make_stream();
  Transfers transfers_{stream_.get()};
  Offloading offloading_;
  Cublas cublas_;
  CudnnAttention cudnn_;
  Formulas formulas_;
  Context context_;
  std::optional<Nccl> nccl_;
};

std::vector<DeviceInfo> list_devices() {
  std::vector<DeviceInfo> devices;
  for (const int ordinal : usable_ordinals()) {
    devices.push_back(describe(static_cast<int>(devices.size()), ordinal, properties_of(ordinal)));
  }
  return devices;
}

std::unique_ptr<Device> open(int index, const DeviceOptions& options) {
  const int ordinal = usable_ordinals().at(index);
  select(ordinal);
  const cudaDeviceProp properties = properties_of(ordinal);
  require_kernel_images(properties);
  return std::make_unique<CudaDevice>(index, ordinal, properties, options);
}

constexpr Backend kBackend{list_devices, open};

}  // namespace

WHELP_BACKEND_ENTRY_POINT(cuda) { return &kBackend; }

}  // namespace whelp::cuda
