#include "backends/cuda/elementwise/formulas.h"

#include <nvrtc.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/cuda/elementwise/formula_source.h"
#include "core/arithmetic.h"
#include "core/error.h"

namespace whelp::cuda {
namespace {

constexpr int kThreads = 256;

void check_nvrtc(nvrtcResult status) {
  if (status != NVRTC_SUCCESS) fail("NVRTC failed to compile a kernel: {}", nvrtcGetErrorString(status));
}

void destroy(nvrtcProgram program) { nvrtcDestroyProgram(&program); }

std::string result_of(nvrtcProgram program, nvrtcResult (*measure)(nvrtcProgram, size_t*),
                      nvrtcResult (*copy)(nvrtcProgram, char*)) {
  size_t size = 0;
  check_nvrtc(measure(program, &size));
  std::string bytes(size, '\0');
  check_nvrtc(copy(program, bytes.data()));
  return bytes;
}

bool knows(int architecture) {
  int count = 0;
  check_nvrtc(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check_nvrtc(nvrtcGetSupportedArchs(known.data()));
  return std::ranges::count(known, architecture) > 0;
}

/// Machine code, or PTX for a chip that is newer than NVRTC, which its driver then compiles.
std::string binary_of(const std::string& source, int architecture) {
  nvrtcProgram created = nullptr;
  check_nvrtc(nvrtcCreateProgram(&created, source.c_str(), "formula.cu", 0, nullptr, nullptr));
  const Owner<nvrtcProgram, destroy> program(created);
  const bool is_known = knows(architecture);
  const std::string target = is_known ? fmt::format("-arch=sm_{}", architecture) : "-arch=compute_80";
  const std::array options{target.c_str(), "-minimal"};
  if (const nvrtcResult status = nvrtcCompileProgram(created, options.size(), options.data());
      status != NVRTC_SUCCESS) {
    fail("NVRTC failed to compile a kernel: {}: {}", nvrtcGetErrorString(status),
         result_of(created, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
  }
  return is_known ? result_of(created, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                  : result_of(created, nvrtcGetPTXSize, nvrtcGetPTX);
}

Launch launch_of(cudaKernel_t kernel, const FormulaCall& layout, const Instruction& call) {
  const int64_t threads = layout.rows * layout.columns / elements_per_thread(layout);
  std::vector<int64_t> words{threads, layout.columns};
  const auto pass = [&](const FormulaCall::Access& access, const Operand& operand) {
    words.push_back(std::bit_cast<int64_t>(pointer(operand) + access.first * size_of(access.dtype)));
    words.push_back(access.row_stride);
  };
  for (const FormulaCall::Access& read : layout.reads) pass(read, call.inputs[read.operand]);
  for (const FormulaCall::Access& write : layout.writes) pass(write, call.outputs[write.operand]);
  return [=](cudaStream_t stream) mutable {
    std::vector<void*> arguments(words.size());
    std::ranges::transform(words, arguments.begin(), [](int64_t& word) { return &word; });
    const auto blocks = static_cast<unsigned>(ceil_div(threads, kThreads));
    check(cudaLaunchKernel(static_cast<const void*>(kernel), blocks, kThreads, arguments.data(), 0, stream),
          "launching a generated kernel");
  };
}

}  // namespace

void Formulas::prepare(std::span<const Instruction> instructions) {
  Binaries missing;
  for (const Instruction& call : instructions) {
    const auto* elementwise = call.op.as<op::Elementwise>();
    if (elementwise == nullptr) continue;
    for (const Formula& formula : elementwise->formulas) {
      std::string source = formula_source(formula, {formula, call});
      if (!binaries_.contains(source)) missing.try_emplace(std::move(source));
    }
  }
  if (missing.empty()) return;
  pending_ = std::async(std::launch::async, [this, binaries = std::move(missing)]() mutable {
    int major = 0;
    int minor = 0;
    check_nvrtc(nvrtcVersion(&major, &minor));
    for (auto& [source, binary] : binaries) {
      binary = (*cache_)(fmt::format("NVRTC {}.{}, sm_{}\n{}", major, minor, architecture_, source),
                         [&] { return binary_of(source, architecture_); });
    }
    return std::move(binaries);
  });
}

Launch Formulas::compile(const op::Elementwise& elementwise, const Instruction& call) {
  if (pending_.valid()) binaries_.merge(pending_.get());
  std::vector<Launch> launches;
  for (const Formula& formula : elementwise.formulas) {
    const FormulaCall layout(formula, call);
    const std::string source = formula_source(formula, layout);
    Library& library = libraries_[source];
    if (!library) {
      cudaLibrary_t loaded = nullptr;
      check(cudaLibraryLoadData(&loaded, binaries_.at(source).data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
            "loading a generated kernel");
      library.reset(loaded);
    }
    cudaKernel_t kernel = nullptr;
    check(cudaLibraryGetKernel(&kernel, library.get(), "formula"), "finding a generated kernel");
    launches.push_back(launch_of(kernel, layout, call));
  }
  return in_order(std::move(launches));
}

}  // namespace whelp::cuda
