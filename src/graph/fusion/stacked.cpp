#include "graph/fusion/rules.h"

// The widest tensors of a block are those around its SwiGLU. These rules leave one pass over them in each direction, or
// none.

namespace whelp::fusion {
namespace {

/// Whether a node is a Matmul of this layout, with no bias and no addend.
bool is_bare_matmul(const Matcher& graph, int index, op::Matmul layout) {
  const auto* matmul = graph.as<op::Matmul>(index);
  return matmul != nullptr && matmul->transpose_a == layout.transpose_a && matmul->transpose_b == layout.transpose_b &&
         graph[index].inputs[op::Matmul::kBias] == kAbsent && graph[index].addends[0] == kAbsent;
}

/// A SwiGLU with LoRA on both sides, at sizes that LoraSwiGlu takes.
struct Adapted {
  std::vector<ValueId> inputs;
  op::LoraSwiGlu fused;
  /// The node that gives next_low_rank.
  int next;
};

std::optional<Adapted> adapted_swiglu(const Matcher& graph, int swiglu) {
  using Op = op::LoraSwiGlu;
  const auto* glu = graph.as<op::SwiGlu>(swiglu);
  if (glu == nullptr) return std::nullopt;
  const int sum = graph.uses.definition[graph[swiglu].inputs[0]];
  if (graph.as<op::Add>(sum) == nullptr) return std::nullopt;
  const int term = graph.uses.definition[graph[sum].inputs[1]];
  const auto* up = graph.as<op::LoraUp>(term);
  const ValueId y = graph[swiglu].outputs[0];
  const int64_t columns = graph.type(y).columns();
  if (up == nullptr || std::ranges::count(up->bands, columns, &op::LoraUp::Band::columns) != 2) return std::nullopt;

  const ValueId b = graph[term].inputs[op::LoraUp::kB];
  const TensorType a{graph.type(y).dtype, {graph.type(b).columns(), columns}};
  if (!Op::takes(a)) return std::nullopt;
  for (const int next : graph.uses.readers[y]) {
    if (is_bare_matmul(graph, next, {.transpose_b = true}) && graph.is_plain_matmul(next) &&
        graph[next].inputs[op::Matmul::kA] == y && graph.type(graph[next].inputs[op::Matmul::kB]) == a) {
      return Adapted{
          {graph[sum].inputs[0], graph[term].inputs[op::LoraUp::kLowRank], b, graph[next].inputs[op::Matmul::kB]},
          {up->scale, *glu},
          next};
    }
  }
  return std::nullopt;
}

/// Lets an output of the fused node be `term`. If that only joins a sum, the fused node adds it there.
void take_over(Rewrite& rewrite, const Matcher& graph, int output, ValueId term) {
  rewrite.node.outputs[output] = term;
  if (!graph.is_private(term)) return;
  const int add = graph.uses.readers[term].front();
  if (graph.as<op::Add>(add) == nullptr || !graph.may_be_added_to(graph[add].inputs[0], rewrite.at, add)) return;
  rewrite.node.outputs[output] = graph[add].outputs[0];
  rewrite.node.addends[output] = graph[add].inputs[0];
  rewrite.absorbed.push_back(add);
}

/// Hopper's tiles hold 64 columns of each half.
bool suits_epilogue(const Matcher& graph, int matmul, ValueId gate_up) {
  const TensorType& a = graph.type(graph[matmul].inputs[op::Matmul::kA]);
  return graph.is_plain_matmul(matmul) && a.dtype == DType::bf16 && a.columns() % 8 == 0 &&
         graph.type(gate_up).columns() % 128 == 0;
}

}  // namespace

/// The sum and the LoraUp stay for any other reader, and are pruned if none is left.
std::optional<Rewrite> lora_swiglu(const Matcher& graph, int swiglu) {
  const std::optional<Adapted> adapted = adapted_swiglu(graph, swiglu);
  if (!adapted) return std::nullopt;
  return Rewrite{swiglu,
                 fused(adapted->fused, adapted->inputs, {graph[swiglu].outputs[0], graph[adapted->next].outputs[0]}),
                 {adapted->next}};
}

std::optional<Rewrite> lora_swiglu_grad(const Matcher& graph, int grad) {
  using Op = op::LoraSwiGluGrad;
  if (graph.as<op::SwiGluGrad>(grad) == nullptr) return std::nullopt;
  const auto swiglu = graph.reader<op::SwiGlu>(graph[grad].inputs[op::SwiGluGrad::kGateUp]);
  const std::optional<Adapted> adapted = swiglu ? adapted_swiglu(graph, *swiglu) : std::nullopt;
  const int sum = graph.uses.definition[graph[grad].inputs[op::SwiGluGrad::kDy]];
  if (!adapted || graph.as<op::Add>(sum) == nullptr) return std::nullopt;

  const int through_a = graph.uses.definition[graph[sum].inputs[0]];
  if (!is_bare_matmul(graph, through_a, {}) || graph[through_a].inputs[op::Matmul::kB] != adapted->inputs[Op::kA]) {
    return std::nullopt;
  }
  const ValueId dnext_low_rank = graph[through_a].inputs[op::Matmul::kA];
  const auto da = graph.reader<op::Matmul>(dnext_low_rank);
  if (!is_bare_matmul(graph, *da, {.transpose_a = true}) || graph.is_plain_matmul(*da) ||
      graph[*da].inputs[op::Matmul::kB] != graph[*swiglu].outputs[0]) {
    return std::nullopt;
  }
  const ValueId dgate_up = graph[grad].outputs[0];
  const auto up_grad = graph.reader<op::LoraUpGrad>(adapted->inputs[Op::kLowRank]);
  if (!up_grad ||
      graph[*up_grad].inputs != std::vector{adapted->inputs[Op::kLowRank], adapted->inputs[Op::kB], dgate_up}) {
    return std::nullopt;
  }

  Rewrite rewrite{grad,
                  fused(Op{adapted->fused}, adapted->inputs,
                        {dgate_up, graph[*up_grad].outputs[op::LoraUpGrad::kDlowRank],
                         graph[*up_grad].outputs[op::LoraUpGrad::kDb], kAbsent}),
                  {*da, *up_grad}};
  rewrite.node.inputs.insert(rewrite.node.inputs.end(), {graph[sum].inputs[1], dnext_low_rank});
  take_over(rewrite, graph, Op::kDa, graph[*da].outputs[0]);
  const ValueId result = rewrite.node.outputs[Op::kDa];
  if (std::ranges::any_of(graph.uses.readers[result], [&](int reader) { return reader < grad; })) return std::nullopt;
  return rewrite;
}

/// The large matmul goes last, since it reads its addend while its tensor cores are busy.
std::optional<Rewrite> matmul_onto_lora(const Matcher& graph, int add) {
  if (graph.as<op::Add>(add) == nullptr) return std::nullopt;
  const ValueId frozen = graph[add].inputs[0];
  const ValueId term = graph[add].inputs[1];
  const int matmul = graph.uses.definition[frozen];
  if (graph.as<op::LoraUp>(graph.uses.definition[term]) == nullptr || !graph.is_private(term) ||
      !(graph.as<op::Matmul>(matmul) || graph.as<op::Fp8Matmul>(matmul)) || !graph.is_private(frozen) ||
      !graph[matmul].can_add_to(0)) {
    return std::nullopt;
  }
  return Rewrite{add, {graph[matmul].op, graph[matmul].inputs, graph[add].outputs, {term}}, {matmul}};
}

std::optional<Rewrite> matmul_swiglu(const Matcher& graph, int matmul) {
  if (!is_bare_matmul(graph, matmul, {.transpose_b = true})) return std::nullopt;
  const Node& node = graph[matmul];
  const auto swiglu = graph.reader<op::SwiGlu>(node.outputs[0]);
  if (!swiglu || graph.as<op::SwiGlu>(*swiglu)->gelu || !suits_epilogue(graph, matmul, node.outputs[0]))
    return std::nullopt;
  return Rewrite{
      matmul,
      fused(op::MatmulSwiGlu{}, {node.inputs[0], node.inputs[1]}, {graph[*swiglu].outputs[0], node.outputs[0]}),
      {*swiglu}};
}

std::optional<Rewrite> matmul_swiglu_grad(const Matcher& graph, int matmul) {
  if (!is_bare_matmul(graph, matmul, {})) return std::nullopt;
  const Node& node = graph[matmul];
  const auto grad = graph.reader<op::SwiGluGrad>(node.outputs[0]);
  if (!grad || graph.as<op::SwiGluGrad>(*grad)->glu.gelu || !graph.is_private(node.outputs[0])) return std::nullopt;
  const ValueId gate_up = graph[*grad].inputs[op::SwiGluGrad::kGateUp];
  if (!suits_epilogue(graph, matmul, gate_up)) return std::nullopt;
  return Rewrite{
      matmul, fused(op::MatmulSwiGluGrad{}, {node.inputs[0], node.inputs[1], gate_up}, graph[*grad].outputs), {*grad}};
}

}  // namespace whelp::fusion
