#include <array>
#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>

#include "backends/cpu/gemm/gemm.h"
#include "core/error.h"

namespace whelp::cpu {
namespace {

dnnl::memory::data_type type_of(DType dtype) {
  return dtype == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

/// Empty if it is too large for oneDNN.
dnnl::memory::desc describe(const Operand& operand, int64_t rows, int64_t columns, bool transposed = false) {
  using Tag = dnnl::memory::format_tag;
  return {{rows, columns}, type_of(operand.dtype), transposed ? Tag::ba : Tag::ab, /*allow_empty=*/true};
}

dnnl::memory::desc describe(const View& view, int64_t rows, int64_t columns) {
  using Strides = dnnl::memory::dims;
  return {{rows, columns}, type_of(view.dtype), view.is_transposed ? Strides{1, view.stride} : Strides{view.stride, 1}};
}

dnnl::primitive_attr attributes_for(bool accumulate) {
  dnnl::primitive_attr attributes;
  attributes.set_deterministic(true);
  if (accumulate) {
    dnnl::post_ops after;
    after.append_sum();
    attributes.set_post_ops(after);
  }
  return attributes;
}

bool is_fast(const dnnl::matmul::primitive_desc& choice) {
  return choice && !std::string_view(choice.impl_info_str()).starts_with("ref");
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

bool onednn_local_gemm(const ViewGemm& gemm) try {
  const LibraryThreads alone(1);
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const dnnl::memory a(describe(gemm.a, gemm.m, gemm.k), engine, gemm.a.data);
  const dnnl::memory b(describe(gemm.b, gemm.k, gemm.n), engine, gemm.b.data);
  const dnnl::memory c(describe(gemm.c, gemm.m, gemm.n), engine, gemm.c.data);
  const dnnl::matmul::primitive_desc choice(engine, a.get_desc(), b.get_desc(), c.get_desc(),
                                            attributes_for(gemm.accumulate), /*allow_empty=*/true);
  if (!is_fast(choice)) return false;
  dnnl::stream stream(engine);
  dnnl::matmul(choice).execute(stream, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}});
  stream.wait();
  return true;
} catch (const dnnl::error&) {
  return false;
}

std::optional<Kernel> onednn_gemm(const Gemm& gemm, const Instruction& plan, int threads) try {
  // A primitive is cut for the number of threads that it is made under.
  const LibraryThreads team(threads);
  const auto [m, n, k] = static_cast<const MatmulSizes&>(gemm);
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);

  dnnl::primitive_attr attributes = attributes_for(plan.outputs[gemm.result].accumulate);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  const dnnl::memory::desc a = describe(plan.inputs[op::Matmul::kA], m, k, gemm.transpose_a);
  const dnnl::memory::desc b = describe(plan.inputs[op::Matmul::kB], k, n, gemm.transpose_b);
  const dnnl::memory::desc c = describe(plan.outputs[gemm.result], m, n);
  if (!a || !b || !c) return std::nullopt;
  const auto bias = gemm.biased ? describe(plan.inputs[op::Matmul::kBias], 1, n) : dnnl::memory::desc();
  const dnnl::matmul::primitive_desc choice(engine, a, b, bias, c, attributes, /*allow_empty=*/true);
  if (!is_fast(choice)) return std::nullopt;
  return Kernel{OneDnnGemm(engine, choice, gemm.biased, gemm.result, threads),
                static_cast<int64_t>(choice.scratchpad_desc().get_size())};
} catch (const dnnl::error& error) {
  fail("oneDNN could not prepare a matmul: {}", error.what());
}

}  // namespace whelp::cpu
