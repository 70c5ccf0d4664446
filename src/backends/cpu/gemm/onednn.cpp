#include <array>
#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>

#include "backends/cpu/gemm/gemm.h"
#include "core/error.h"

namespace whelp::cpu {
namespace {

/// Empty if it is too large for oneDNN.
dnnl::memory::desc describe(const Operand& operand, int64_t rows, int64_t columns, bool transposed = false) {
  using Memory = dnnl::memory;
  return {{rows, columns},
          operand.dtype == DType::bf16 ? Memory::data_type::bf16 : Memory::data_type::f32,
          transposed ? Memory::format_tag::ba : Memory::format_tag::ab,
          /*allow_empty=*/true};
}

/// A primitive, and handles that are pointed at an instruction's operands before each run.
class OneDnnGemm {
 public:
  OneDnnGemm(const dnnl::engine& engine, const dnnl::matmul::primitive_desc& choice, bool biased, int result,
             int threads)
      : engine_(engine), stream_(engine), primitive_(choice), result_(result), threads_(threads) {
    const auto handle = [&](const dnnl::memory::desc& layout) {
      return dnnl::memory(layout, engine, DNNL_MEMORY_NONE);
    };
    a_ = handle(choice.src_desc());
    b_ = handle(choice.weights_desc());
    c_ = handle(choice.dst_desc());
    if (biased) bias_ = handle(choice.bias_desc());
    if (choice.scratchpad_desc().get_size() > 0) scratch_ = handle(choice.scratchpad_desc());
  }

  void operator()(const Instruction& call) const {
    std::array<dnnl_exec_arg_t, 5> arguments{};
    int count = 0;
    const auto bind = [&](int role, const dnnl::memory& handle, Address address) {
      handle.set_data_handle(host_pointer(address));
      arguments.at(count++) = {role, handle.get()};
    };
    bind(DNNL_ARG_SRC, a_, call.inputs[op::Matmul::kA].address());
    bind(DNNL_ARG_WEIGHTS, b_, call.inputs[op::Matmul::kB].address());
    bind(DNNL_ARG_DST, c_, call.outputs[result_].address());
    if (bias_) bind(DNNL_ARG_BIAS, bias_, call.inputs[op::Matmul::kBias].address());
    if (scratch_) bind(DNNL_ARG_SCRATCHPAD, scratch_, call.scratch);

    const LibraryThreads team(threads_);
    dnnl_status_t status = dnnl_primitive_execute(primitive_.get(), stream_.get(), count, arguments.data());
    if (status == dnnl_success) status = dnnl_stream_wait(stream_.get());
    if (status != dnnl_success) fail("oneDNN could not run a matmul: its status is {}", static_cast<int>(status));
  }

 private:
  dnnl::engine engine_;
  dnnl::stream stream_;
  dnnl::matmul primitive_;
  dnnl::memory a_, b_, c_, bias_, scratch_;
  int result_;
  int threads_;
};

}  // namespace

bool sgemm(const op::Matmul& layout, Floats a, Floats b, Floats c, int64_t m, int64_t n, int64_t k, bool accumulate) {
  const LibraryThreads alone(1);
  return dnnl_sgemm(layout.transpose_a ? 'T' : 'N', layout.transpose_b ? 'T' : 'N', m, n, k, 1, a.data, a.stride,
                    b.data, b.stride, accumulate ? 1 : 0, c.data, c.stride) == dnnl_success;
}

std::optional<Kernel> onednn_gemm(const Gemm& gemm, const Instruction& plan, int threads) try {
  // A primitive is cut for the number of threads that it is made under.
  const LibraryThreads team(threads);
  const auto [m, n, k] = static_cast<const MatmulSizes&>(gemm);
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);

  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_deterministic(true);
  if (plan.outputs[gemm.result].accumulate) {
    dnnl::post_ops after;
    after.append_sum();
    attributes.set_post_ops(after);
  }
  const dnnl::memory::desc a = describe(plan.inputs[op::Matmul::kA], m, k, gemm.transpose_a);
  const dnnl::memory::desc b = describe(plan.inputs[op::Matmul::kB], k, n, gemm.transpose_b);
  const dnnl::memory::desc c = describe(plan.outputs[gemm.result], m, n);
  if (!a || !b || !c) return std::nullopt;
  const auto bias = gemm.biased ? describe(plan.inputs[op::Matmul::kBias], 1, n) : dnnl::memory::desc();
  const dnnl::matmul::primitive_desc choice(engine, a, b, bias, c, attributes, /*allow_empty=*/true);
  if (!choice || std::string_view(choice.impl_info_str()).starts_with("ref")) return std::nullopt;
  return Kernel{OneDnnGemm(engine, choice, gemm.biased, gemm.result, threads),
                static_cast<int64_t>(choice.scratchpad_desc().get_size())};
} catch (const dnnl::error& error) {
  fail("oneDNN could not prepare a matmul: {}", error.what());
}

}  // namespace whelp::cpu
