#include "backends/cuda/attention/cudnn_attention.h"

#include <cudnn_frontend.h>

#include <cmath>
#include <map>
#include <unordered_map>

#include "core/error.h"

namespace whelp::cuda {
namespace {

namespace fe = cudnn_frontend;
using FusedGraph = std::shared_ptr<fe::graph::Graph>;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

enum Uid : uint8_t { kQ = 1, kK, kV, kY, kLogSums, kDy, kDq, kDk, kDv, kSeed, kOffset, kQueryLengths, kKeyLengths };

void check(cudnnStatus_t status, const char* doing) {
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN failed while {}: {}", doing, cudnnGetErrorString(status));
}

void check(fe::error_t status, const char* doing) {
  if (status.is_bad()) fail("cuDNN failed while {}: {}", doing, status.get_message());
}

struct Problem {
  Problem(const op::Attention& attention, const Instruction& call)
      : sequences(call.inputs[0].rows() / attention.length),
        heads(attention.heads),
        length(attention.length),
        head_size(HeadSizes(attention, call).head_size),
        kv_heads(heads / attention.group),
        dtype(call.inputs[0].dtype),
        dropout(attention.dropout.rate),
        backward(call.op.is<op::AttentionGrad>()) {}

  auto operator<=>(const Problem&) const = default;

  /// Describes heads that lie side by side, in rows of qkv or of the result.
  void lay_out(fe::graph::Tensor_attributes& tensor, Uid uid) const {
    const int64_t row = (uid == kY || uid == kDy ? heads : heads + 2 * kv_heads) * head_size;
    const int64_t count = uid == kK || uid == kV || uid == kDk || uid == kDv ? kv_heads : heads;
    tensor.set_uid(uid).set_dim({sequences, count, length, head_size}).set_stride({length * row, head_size, row, 1});
  }
  void lay_out_log_sums(fe::graph::Tensor_attributes& tensor) const {
    tensor.set_uid(kLogSums).set_data_type(fe::DataType_t::FLOAT);
    tensor.set_dim({sequences, heads, length, 1}).set_stride({heads * length, length, 1, 1});
  }

  int64_t sequences, heads, length, head_size, kv_heads;
  DType dtype;
  float dropout;
  bool backward;
};

FusedGraph describe(const Problem& problem, bool deterministic) {
  auto graph = std::make_shared<fe::graph::Graph>();
  graph->set_io_data_type(problem.dtype == DType::f16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto input = [&](Uid uid) {
    fe::graph::Tensor_attributes tensor;
    problem.lay_out(tensor, uid);
    return graph->tensor(tensor);
  };
  const auto integers = [&](Uid uid, int64_t count, fe::DataType_t type) {
    fe::graph::Tensor_attributes tensor;
    return graph->tensor(tensor.set_uid(uid).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type));
  };
  const auto configured = [&](auto attributes) {
    using enum fe::DataType_t;
    attributes.set_attn_scale(1 / std::sqrt(static_cast<float>(problem.head_size))).set_causal_mask(true);
    if (problem.dropout > 0)
      attributes.set_dropout(problem.dropout, integers(kSeed, 1, INT64), integers(kOffset, 1, INT64));
    if (CudnnAttention::needs_lengths(problem.length)) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(integers(kQueryLengths, problem.sequences, INT32))
          .set_seq_len_kv(integers(kKeyLengths, problem.sequences, INT32));
    }
    return attributes;
  };
  const Tensor q = input(kQ);
  const Tensor k = input(kK);
  const Tensor v = input(kV);

  if (!problem.backward) {
    const auto [y, log_sums] = graph->sdpa(q, k, v, configured(fe::graph::SDPA_attributes()).set_generate_stats(true));
    problem.lay_out(y->set_output(true), kY);
    problem.lay_out_log_sums(log_sums->set_output(true));
    return graph;
  }
  fe::graph::Tensor_attributes log_sums;
  problem.lay_out_log_sums(log_sums);
  const auto [dq, dk, dv] = graph->sdpa_backward(
      q, k, v, input(kY), input(kDy), graph->tensor(log_sums),
      configured(fe::graph::SDPA_backward_attributes()).set_deterministic_algorithm(deterministic));
  problem.lay_out(dq->set_output(true), kDq);
  problem.lay_out(dk->set_output(true), kDk);
  problem.lay_out(dv->set_output(true), kDv);
  return graph;
}

}  // namespace

struct CudnnAttention::State {
  /// Null if cuDNN has no kernel for it, which may show only when it compiles one.
  const FusedGraph& graph_for(const Problem& problem) {
    if (const auto known = graphs.find(problem); known != graphs.end()) return known->second;
    if (!handle) {
      cudnnHandle_t created = nullptr;
      check(cudnnCreate(&created), "starting");
      handle.reset(created);
    }
    FusedGraph graph = describe(problem, deterministic);
    const bool supported = graph->validate().is_good() && graph->build_operation_graph(handle.get()).is_good() &&
                           graph->create_execution_plans({fe::HeurMode_t::A}).is_good() &&
                           graph->check_support(handle.get()).is_good() && graph->build_plans(handle.get()).is_good();
    return graphs[problem] = supported ? graph : nullptr;
  }

  bool deterministic;
  Owner<cudnnHandle_t, cudnnDestroy> handle;
  std::map<Problem, FusedGraph> graphs;
};

CudnnAttention::CudnnAttention(bool deterministic) : state_(std::make_unique<State>(deterministic)) {}

CudnnAttention::~CudnnAttention() = default;

std::string CudnnAttention::version() {
  const size_t number = cudnnGetVersion();
  return fmt::format("cuDNN {}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

std::optional<int64_t> CudnnAttention::workspace_bytes(const op::Attention& attention, const Instruction& call) {
  const Problem problem(attention, call);
  // Below 64 tokens, compiling a kernel does not pay.
  if (size_of(problem.dtype) != 2 || call.inputs[op::Attention::kPositions] || attention.has_window() ||
      problem.head_size % 8 != 0 || problem.head_size > 256 || problem.length < 64) {
    return std::nullopt;
  }
  Problem opposite = problem;
  opposite.backward = !problem.backward;
  const FusedGraph& graph = state_->graph_for(problem);
  if (!graph || (problem.dropout > 0 && !state_->graph_for(opposite))) return std::nullopt;
  int64_t bytes = 0;
  check(graph->get_workspace_size(bytes), "sizing a workspace");
  return bytes;
}

Launch CudnnAttention::compile(const op::Attention& attention, const Instruction& call, const Extras& extras) {
  const Problem problem(attention, call);
  std::unordered_map<int64_t, void*> pointers;
  const auto add_three = [&](Uid first, const Operand& packed) {
    auto* queries = pointer<uint16_t>(packed);
    pointers[first] = queries;
    pointers[first + 1] = queries + problem.heads * problem.head_size;
    pointers[first + 2] = queries + (problem.heads + problem.kv_heads) * problem.head_size;
  };
  add_three(kQ, call.inputs[op::Attention::kQkv]);
  if (problem.backward) {
    using Op = op::AttentionGrad;
    add_three(kDq, call.outputs[0]);
    pointers[kY] = pointer(call.inputs[Op::kY]);
    pointers[kLogSums] = pointer(call.inputs[Op::kLogSums]);
    pointers[kDy] = pointer(call.inputs[Op::kDy]);
  } else {
    pointers[kY] = pointer(call.outputs[op::Attention::kY]);
    pointers[kLogSums] = pointer(call.outputs[op::Attention::kLogSums]);
  }
  if (problem.dropout > 0) {
    pointers[kSeed] = extras.seed;
    pointers[kOffset] = extras.offset;
  }
  if (needs_lengths(problem.length)) pointers[kQueryLengths] = pointers[kKeyLengths] = extras.lengths;
  const FusedGraph graph = state_->graph_for(problem);
  return [graph, handle = state_->handle.get(), pointers, workspace = extras.workspace](cudaStream_t stream) mutable {
    check(cudnnSetStream(handle, stream), "setting its stream");
    check(graph->execute(handle, pointers, workspace), "launching attention");
  };
}

}  // namespace whelp::cuda
