#include "backends/webgpu/runtime/gpu.h"

#include <wgpu.h>

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "core/owner.h"
#include "core/system.h"

namespace whelp::webgpu {
namespace {

using AdapterOwner = Owner<WGPUAdapter, wgpuAdapterRelease>;
using BufferOwner = Owner<WGPUBuffer, wgpuBufferRelease>;
using EncoderOwner = Owner<WGPUCommandEncoder, wgpuCommandEncoderRelease>;

/// Shaders index with 32 bits.
constexpr int64_t kLargestBuffer = (int64_t{2} << 30) - kTensorAlignment;
/// Decoding reads a few bytes at every step, so buffers for such reads have one size and are used again.
constexpr int64_t kSmallReadBytes = 4096;
constexpr size_t kMostSpareBuffers = 16;
constexpr auto kSubgroups = static_cast<WGPUFeatureName>(WGPUNativeFeature_Subgroup);

WGPUStringView view(std::string_view text) { return {text.data(), text.size()}; }

std::string text_of(WGPUStringView text) {
  if (text.data == nullptr) return {};
  return text.length == WGPU_STRLEN ? std::string(text.data) : std::string(text.data, text.length);
}

Adapter describe(WGPUAdapter handle) {
  WGPUAdapterInfo info{.adapterType = WGPUAdapterType_Unknown};
  WGPULimits limits{};
  if (wgpuAdapterGetInfo(handle, &info) != WGPUStatus_Success) fail("WebGPU cannot describe an adapter");
  Adapter adapter{text_of(info.device),   "Vulkan",      text_of(info.description),
                  Adapter::Kind::unknown, info.vendorID, info.deviceID};
  if (info.backendType == WGPUBackendType_Metal) adapter.api = "Metal";
  if (info.backendType == WGPUBackendType_D3D12) adapter.api = "Direct3D 12";
  if (info.adapterType == WGPUAdapterType_DiscreteGPU) adapter.kind = Adapter::Kind::discrete;
  if (info.adapterType == WGPUAdapterType_IntegratedGPU) adapter.kind = Adapter::Kind::integrated;
  if (info.adapterType == WGPUAdapterType_CPU) adapter.kind = Adapter::Kind::software;
  wgpuAdapterInfoFreeMembers(info);

  if (wgpuAdapterGetLimits(handle, &limits) != WGPUStatus_Success) fail("WebGPU cannot tell an adapter's limits");
  const auto buffer_bytes = static_cast<int64_t>(std::min<uint64_t>(limits.maxBufferSize, kLargestBuffer));
  adapter.limits = {
      buffer_bytes, static_cast<int64_t>(std::min<uint64_t>(limits.maxStorageBufferBindingSize, buffer_bytes)),
      wgpuAdapterHasFeature(handle, kSubgroups) != 0, wgpuAdapterHasFeature(handle, WGPUFeatureName_ShaderF16) != 0};
  return adapter;
}

/// One for the life of the process. Releasing the last instance unloads the drivers, and NVIDIA's cannot be loaded
/// again more than a few times.
WGPUInstance instance() {
  static WGPUInstanceImpl* const handle = [] {
    // Left to itself, wgpu falls back to OpenGL without a word.
    const WGPUInstanceExtras extras{.chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)},
                                    .backends = WGPUInstanceBackend_Primary};
    const WGPUInstanceDescriptor descriptor{.nextInChain = &extras.chain};
    return wgpuCreateInstance(&descriptor);
  }();
  if (handle == nullptr) fail("WebGPU did not start");
  return handle;
}

std::vector<std::pair<Adapter, AdapterOwner>> find_adapters() {
  std::vector<WGPUAdapter> handles(wgpuInstanceEnumerateAdapters(instance(), nullptr, nullptr));
  if (handles.empty()) fail("there is no Vulkan, Metal or Direct3D 12 driver");
  wgpuInstanceEnumerateAdapters(instance(), nullptr, handles.data());
  std::vector<std::pair<Adapter, AdapterOwner>> found;
  found.reserve(handles.size());
  for (WGPUAdapter handle : handles) found.emplace_back(Adapter{}, AdapterOwner(handle));
  for (auto& [adapter, handle] : found) adapter = describe(handle.get());
  std::ranges::stable_sort(found, {}, [](const auto& entry) { return entry.first.kind; });
  return found;
}

struct Pipeline {
  Owner<WGPUBindGroupLayout, wgpuBindGroupLayoutRelease> layout;
  Owner<WGPUComputePipeline, wgpuComputePipelineRelease> handle;
};

}  // namespace

struct Dispatch {
  WGPUComputePipeline pipeline;
  BufferOwner uniforms;
  Owner<WGPUBindGroup, wgpuBindGroupRelease> bindings;
  std::array<uint32_t, 2> workgroups;
};

struct Gpu::State {
  /// Throws what the callbacks have reported. Only a lost device stays wrong.
  void check(std::string_view doing) {
    if (lost) fail("{} was lost while {}: its driver reset it, or it ran out of memory", adapter.name, doing);
    if (const auto error = std::exchange(first_error, std::nullopt)) {
      if (error->first == WGPUErrorType_OutOfMemory) {
        fail("{} ran out of memory while {}: lower {}, or set {}", adapter.name, doing, option("batch_size"),
             option("max_memory"));
      }
      fail("WebGPU failed while {}: {}", doing, error->second);
    }
  }

  /// wgpu-native aborts when submitting or polling finds that the device has gone.
  void guard(std::string_view doing, const std::function<void()>& call) {
    check(doing);
    lost = !survives(call) || lost;
    check(doing);
  }

  BufferOwner create_buffer(int64_t bytes, WGPUBufferUsage usage) {
    const WGPUBufferDescriptor descriptor{.usage = usage, .size = static_cast<uint64_t>(round_up(bytes, kWordBytes))};
    BufferOwner buffer(wgpuDeviceCreateBuffer(device.get(), &descriptor));
    check(fmt::format("allocating {} bytes", bytes));
    return buffer;
  }

  BufferOwner staging_buffer(int64_t bytes) {
    if (bytes > kSmallReadBytes || spare_staging.empty()) {
      return create_buffer(std::max(bytes, kSmallReadBytes), WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst);
    }
    BufferOwner buffer = std::move(spare_staging.back());
    spare_staging.pop_back();
    return buffer;
  }

  [[nodiscard]] EncoderOwner begin() const {
    return EncoderOwner(wgpuDeviceCreateCommandEncoder(device.get(), nullptr));
  }

  WGPUSubmissionIndex submit(const EncoderOwner& encoder) {
    const Owner<WGPUCommandBuffer, wgpuCommandBufferRelease> commands(wgpuCommandEncoderFinish(encoder.get(), nullptr));
    WGPUCommandBuffer handle = commands.get();
    WGPUSubmissionIndex index = 0;
    guard("submitting work", [&] { index = wgpuQueueSubmitForIndex(queue.get(), 1, &handle); });
    return index;
  }

  void wait_for(WGPUSubmissionIndex index) {
    guard("running a program", [&] { wgpuDevicePoll(device.get(), 1, &index); });
  }

  const Pipeline& pipeline_for(const Job& job);

  std::optional<std::pair<WGPUErrorType, std::string>> first_error;
  bool lost = false;
  int64_t allocated_bytes = 0;
  Adapter adapter;
  Limits limits;
  Owner<WGPUDevice, wgpuDeviceRelease> device;
  Owner<WGPUQueue, wgpuQueueRelease> queue;
  std::map<std::string, Pipeline> pipelines;
  std::vector<BufferOwner> spare_staging;
};

namespace {

class GpuBuffer final : public Buffer {
 public:
  GpuBuffer(Gpu::State& gpu, int64_t bytes)
      : handle_(gpu.create_buffer(bytes, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst)),
        gpu_(gpu),
        bytes_(bytes) {
    gpu_.allocated_bytes += bytes_;
  }
  ~GpuBuffer() override { gpu_.allocated_bytes -= bytes_; }

  static WGPUBuffer at(Address address) { return static_cast<GpuBuffer*>(address.buffer)->handle_.get(); }

 private:
  BufferOwner handle_;
  Gpu::State& gpu_;
  int64_t bytes_;
};

class MappedReadback final : public Readback {
 public:
  MappedReadback(Gpu::State& gpu, Address source, int64_t bytes)
      : gpu_(gpu), skipped_(source.offset % kWordBytes), bytes_(bytes), staging_(gpu.staging_buffer(staged_bytes())) {
    const EncoderOwner encoder = gpu.begin();
    wgpuCommandEncoderCopyBufferToBuffer(encoder.get(), GpuBuffer::at(source), source.offset - skipped_, staging_.get(),
                                         0, staged_bytes());
    submission_ = gpu.submit(encoder);

    // The callback may come after this object is gone, so it holds the status too.
    const auto on_mapped = [](WGPUMapAsyncStatus status, WGPUStringView, void* shared, void*) {
      **std::unique_ptr<Status>(static_cast<Status*>(shared)) = status;
    };
    wgpuBufferMapAsync(
        staging_.get(), WGPUMapMode_Read, 0, staged_bytes(),
        {.mode = WGPUCallbackMode_AllowProcessEvents, .callback = on_mapped, .userdata1 = new Status(status_)});
  }

  std::vector<std::byte> wait() override {
    while (!status_->has_value()) gpu_.wait_for(submission_);
    gpu_.check("reading a tensor");
    if (*status_ != WGPUMapAsyncStatus_Success) fail("WebGPU failed while reading a tensor from {}", gpu_.adapter.name);
    const void* mapped = nullptr;
    gpu_.guard("reading a tensor", [&] { mapped = wgpuBufferGetConstMappedRange(staging_.get(), 0, staged_bytes()); });
    const auto* first = static_cast<const std::byte*>(mapped) + skipped_;
    std::vector<std::byte> bytes(first, first + bytes_);
    if (staged_bytes() <= kSmallReadBytes && gpu_.spare_staging.size() < kMostSpareBuffers) {
      gpu_.guard("reading a tensor", [&] { wgpuBufferUnmap(staging_.get()); });
      gpu_.spare_staging.push_back(std::move(staging_));
    }
    return bytes;
  }

 private:
  using Status = std::shared_ptr<std::optional<WGPUMapAsyncStatus>>;

  [[nodiscard]] int64_t staged_bytes() const { return round_up(skipped_ + bytes_, kWordBytes); }

  Gpu::State& gpu_;
  int64_t skipped_;
  int64_t bytes_;
  BufferOwner staging_;
  WGPUSubmissionIndex submission_ = 0;
  Status status_ = std::make_shared<Status::element_type>();
};

WGPULimits required_limits(const Limits& limits) {
  WGPULimits required{};
  // All ones means "undefined", that is, the default.
  std::ranges::fill(std::as_writable_bytes(std::span(&required, 1)), std::byte{0xff});
  required.nextInChain = nullptr;
  required.maxBufferSize = limits.buffer_bytes;
  required.maxStorageBufferBindingSize = limits.binding_bytes;
  return required;
}

}  // namespace

const Pipeline& Gpu::State::pipeline_for(const Job& job) {
  if (const auto known = pipelines.find(job.source); known != pipelines.end()) return known->second;
  const std::string doing = "compiling the shader " + job.label;
  const WGPUShaderSourceWGSL source{.chain = {.sType = WGPUSType_ShaderSourceWGSL}, .code = view(job.source)};
  const WGPUShaderModuleDescriptor module_descriptor{&source.chain, view(job.label)};
  const Owner<WGPUShaderModule, wgpuShaderModuleRelease> module(
      wgpuDeviceCreateShaderModule(device.get(), &module_descriptor));
  check(doing);

  std::vector<WGPUBindGroupLayoutEntry> entries;
  const auto add_entry = [&](WGPUBufferBindingType type) {
    entries.push_back({.binding = static_cast<uint32_t>(entries.size()),
                       .visibility = WGPUShaderStage_Compute,
                       .buffer = {.type = type}});
  };
  add_entry(WGPUBufferBindingType_Uniform);
  for (const Job::Binding& binding : job.bindings) {
    add_entry(binding.writable ? WGPUBufferBindingType_Storage : WGPUBufferBindingType_ReadOnlyStorage);
  }
  Pipeline pipeline;
  const WGPUBindGroupLayoutDescriptor group_descriptor{.entryCount = entries.size(), .entries = entries.data()};
  pipeline.layout.reset(wgpuDeviceCreateBindGroupLayout(device.get(), &group_descriptor));
  WGPUBindGroupLayout group = pipeline.layout.get();
  const WGPUPipelineLayoutDescriptor layout_descriptor{.bindGroupLayoutCount = 1, .bindGroupLayouts = &group};
  const Owner<WGPUPipelineLayout, wgpuPipelineLayoutRelease> layout(
      wgpuDeviceCreatePipelineLayout(device.get(), &layout_descriptor));
  const WGPUComputePipelineDescriptor descriptor{.label = view(job.label),
                                                 .layout = layout.get(),
                                                 .compute = {.module = module.get(), .entryPoint = view("main")}};
  pipeline.handle.reset(wgpuDeviceCreateComputePipeline(device.get(), &descriptor));
  check(doing);
  return pipelines[job.source] = std::move(pipeline);
}

std::vector<Adapter> list_adapters() {
  std::vector<Adapter> adapters;
  for (const auto& [adapter, handle] : find_adapters()) adapters.push_back(adapter);
  return adapters;
}

Gpu::Gpu(int adapter_index, bool minimal) : state_(std::make_unique<State>()) {
  const auto adapters = find_adapters();
  const auto& [adapter, handle] = adapters.at(adapter_index);
  state_->adapter = adapter;
  state_->limits = minimal ? Limits{} : adapter.limits;
  const WGPULimits limits = required_limits(state_->limits);

  const auto on_lost = [](const WGPUDevice*, WGPUDeviceLostReason, WGPUStringView, void* state, void*) {
    static_cast<State*>(state)->lost = true;
  };
  const auto on_error = [](const WGPUDevice*, WGPUErrorType type, WGPUStringView message, void* state, void*) {
    auto& error = static_cast<State*>(state)->first_error;
    if (!error) error = {type, text_of(message)};
  };
  const auto on_device = [](WGPURequestDeviceStatus status, WGPUDevice device, WGPUStringView message, void* state,
                            void*) {
    static_cast<State*>(state)->device.reset(device);
    if (status != WGPURequestDeviceStatus_Success)
      static_cast<State*>(state)->first_error = {WGPUErrorType_Unknown, text_of(message)};
  };
  std::vector<WGPUFeatureName> features;
  if (state_->limits.subgroups) features.push_back(kSubgroups);
  if (state_->limits.f16) features.push_back(WGPUFeatureName_ShaderF16);
  const WGPUDeviceDescriptor descriptor{
      .requiredFeatureCount = features.size(),
      .requiredFeatures = features.data(),
      .requiredLimits = &limits,
      .deviceLostCallbackInfo = {.mode = WGPUCallbackMode_AllowSpontaneous,
                                 .callback = on_lost,
                                 .userdata1 = state_.get()},
      .uncapturedErrorCallbackInfo = {.callback = on_error, .userdata1 = state_.get()}};
  // wgpu-native answers before it returns.
  wgpuAdapterRequestDevice(
      handle.get(), &descriptor,
      {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = on_device, .userdata1 = state_.get()});
  state_->check("opening " + adapter.name);
  state_->queue.reset(wgpuDeviceGetQueue(state_->device.get()));
}

Gpu::~Gpu() {
  // Releasing a device waits for it, which aborts if it has gone.
  WGPUDevice device = state_->device.get();
  if (state_->lost || !survives([=] { wgpuDevicePoll(device, 1, nullptr); })) {
    std::ignore = state_->queue.release();
    std::ignore = state_->device.release();
  }
}

const Adapter& Gpu::adapter() const { return state_->adapter; }
const Limits& Gpu::limits() const { return state_->limits; }
int64_t Gpu::allocated_bytes() const { return state_->allocated_bytes; }

std::unique_ptr<Buffer> Gpu::create_buffer(int64_t bytes) { return std::make_unique<GpuBuffer>(*state_, bytes); }

void Gpu::write(Address target, std::span<const std::byte> bytes) {
  // wgpu keeps a copy until the next submission is done, so weights are sent on at once.
  constexpr size_t kLarge = size_t{1} << 20;
  wgpuQueueWriteBuffer(state_->queue.get(), GpuBuffer::at(target), target.offset, bytes.data(), bytes.size());
  state_->check("writing a tensor");
  if (bytes.size() > kLarge) wait_until_idle();
}

std::unique_ptr<Readback> Gpu::read(Address source, int64_t bytes) {
  return std::make_unique<MappedReadback>(*state_, source, bytes);
}

std::shared_ptr<const Dispatch> Gpu::prepare(const Job& job) {
  const Pipeline& pipeline = state_->pipeline_for(job);
  const size_t uniform_bytes = std::span(job.uniforms).size_bytes();
  const int64_t padded_bytes = round_up(static_cast<int64_t>(uniform_bytes), 16);
  BufferOwner uniforms = state_->create_buffer(padded_bytes, WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst);
  wgpuQueueWriteBuffer(state_->queue.get(), uniforms.get(), 0, job.uniforms.data(), uniform_bytes);

  std::vector<WGPUBindGroupEntry> entries;
  const auto add_entry = [&](WGPUBuffer buffer, uint64_t offset, uint64_t bytes) {
    entries.push_back(
        {.binding = static_cast<uint32_t>(entries.size()), .buffer = buffer, .offset = offset, .size = bytes});
  };
  add_entry(uniforms.get(), 0, padded_bytes);
  for (const auto& [slice, writable] : job.bindings)
    add_entry(GpuBuffer::at(slice.address), slice.address.offset, round_up(slice.bytes, kWordBytes));
  const WGPUBindGroupDescriptor descriptor{
      .layout = pipeline.layout.get(), .entryCount = entries.size(), .entries = entries.data()};
  Owner<WGPUBindGroup, wgpuBindGroupRelease> bindings(wgpuDeviceCreateBindGroup(state_->device.get(), &descriptor));
  state_->check("binding the shader " + job.label);
  return std::make_shared<Dispatch>(
      Dispatch{pipeline.handle.get(), std::move(uniforms), std::move(bindings), job.workgroups});
}

void Gpu::submit(std::span<const std::shared_ptr<const Dispatch>> dispatches) {
  const EncoderOwner encoder = state_->begin();
  {
    const Owner<WGPUComputePassEncoder, wgpuComputePassEncoderRelease> pass(
        wgpuCommandEncoderBeginComputePass(encoder.get(), nullptr));
    for (const std::shared_ptr<const Dispatch>& dispatch : dispatches) {
      wgpuComputePassEncoderSetPipeline(pass.get(), dispatch->pipeline);
      wgpuComputePassEncoderSetBindGroup(pass.get(), 0, dispatch->bindings.get(), 0, nullptr);
      wgpuComputePassEncoderDispatchWorkgroups(pass.get(), dispatch->workgroups[0], dispatch->workgroups[1], 1);
    }
    wgpuComputePassEncoderEnd(pass.get());
  }
  state_->submit(encoder);
}

void Gpu::wait_until_idle() { state_->wait_for(state_->submit(state_->begin())); }

}  // namespace whelp::webgpu
