#include "graph/fusion/rules.h"

// A cast to fp8 joins the kernel that produces its input, so that the wider tensor never reaches memory.

namespace whelp::fusion {
namespace {

/// The node at `at` as `operation`, which takes a cast's scaling and gives its outputs besides its own.
std::optional<Rewrite> with_cast(const Matcher& graph, int at, Operation operation, ValueId cast_value) {
  const auto cast = graph.reader<op::ToFp8>(cast_value);
  if (!cast || graph[*cast].outputs[op::ToFp8::kCodes] == kAbsent) return std::nullopt;
  Rewrite rewrite{at, graph[at], {*cast}};
  Node& node = rewrite.node;
  node.op = std::move(operation);
  node.inputs.push_back(graph[*cast].inputs[op::ToFp8::kScaling]);
  node.outputs.insert(node.outputs.end(), graph[*cast].outputs.begin(), graph[*cast].outputs.end());
  node.addends.resize(node.outputs.size(), kAbsent);
  return rewrite;
}

}  // namespace

std::optional<Rewrite> residual_norm_to_fp8(const Matcher& graph, int norm) {
  const auto* fused_norm = graph.as<op::ResidualNorm>(norm);
  if (fused_norm == nullptr) return std::nullopt;
  const ValueId y = graph[norm].outputs[op::ResidualNorm::kY];
  auto rewrite = graph.is_private(y) ? with_cast(graph, norm, op::ResidualNormToFp8{*fused_norm}, y) : std::nullopt;
  if (rewrite) rewrite->node.outputs[op::ResidualNorm::kY] = kAbsent;
  return rewrite;
}

std::optional<Rewrite> residual_norm_grad_to_fp8(const Matcher& graph, int norm) {
  using Op = op::ResidualNormGrad;
  const auto* grad = graph.as<Op>(norm);
  if (grad == nullptr) return std::nullopt;
  const ValueId dbranch = graph[norm].outputs[Op::kDbranch];
  if (dbranch != kAbsent && !graph.is_private(dbranch)) return std::nullopt;
  auto rewrite = with_cast(graph, norm, op::ResidualNormGradToFp8{*grad},
                           dbranch != kAbsent ? dbranch : graph[norm].outputs[Op::kDx]);
  if (rewrite) rewrite->node.outputs[Op::kDbranch] = kAbsent;
  return rewrite;
}

std::optional<Rewrite> map_to_fp8(const Matcher& graph, int cast) {
  using Op = op::MapToFp8;
  if (graph.as<op::ToFp8>(cast) == nullptr) return std::nullopt;
  const Node& plain = graph[cast];
  const ValueId x = plain.inputs[op::ToFp8::kX];
  Rewrite rewrite{cast, fused(Op{}, {x, plain.inputs[op::ToFp8::kScaling], kAbsent},
                              {plain.outputs[0], plain.outputs[1], kAbsent})};
  if (const auto sum = graph.reader<op::SumRows>(x)) absorb_sum(rewrite, graph, *sum);

  const int producer = graph.uses.definition[x];
  const bool is_grad = graph.as<op::GeluGrad>(producer) != nullptr;
  const bool has_no_other_use = graph.uses.readers[x].size() == 1 + rewrite.absorbed.size() &&
                                !graph.uses.is_result[x] && !graph.graph.values[x].is_checkpoint;
  if (has_no_other_use && (is_grad || graph.as<op::Gelu>(producer) != nullptr)) {
    rewrite.node.op = Op{is_grad ? Op::Function::gelu_grad : Op::Function::gelu};
    rewrite.node.inputs[Op::kX] = graph[producer].inputs[0];
    if (is_grad) rewrite.node.inputs[Op::kGeluInput] = graph[producer].inputs[1];
    rewrite.absorbed.push_back(producer);
  }
  if (rewrite.absorbed.empty()) return std::nullopt;

  // It runs where the first of them ran, so that the sums are there for whatever reads them.
  int& first = *std::ranges::min_element(rewrite.absorbed);
  if (first < rewrite.at) std::swap(first, rewrite.at);
  return rewrite;
}

std::optional<Rewrite> fp8_matmul_to_fp8(const Matcher& graph, int map) {
  using Map = op::MapToFp8;
  const auto* cast = graph.as<Map>(map);
  if (cast == nullptr || cast->function == Map::Function::identity) return std::nullopt;
  const Node& tail = graph[map];
  const ValueId preactivation = tail.inputs[Map::kX];
  const int at = graph.uses.definition[preactivation];
  if (graph.as<op::Fp8Matmul>(at) == nullptr || tail.outputs[Map::kCodes] == kAbsent) return std::nullopt;

  const Node& head = graph[at];
  const TensorType& a = graph.type(head.inputs[op::Fp8Matmul::kA]);
  const bool is_grad = cast->function == Map::Function::gelu_grad;
  const DType format = is_grad ? DType::e5m2 : DType::e4m3;
  const bool has_extras = is_grad ? !graph.is_private(preactivation) || head.inputs[op::Fp8Matmul::kBias] != kAbsent
                                  : tail.outputs[Map::kSums] != kAbsent;
  if (has_extras || head.addends[0] != kAbsent || a.columns() > op::Fp8MatmulToFp8::kMaxTerms || a.dtype != format ||
      graph.type(tail.outputs[Map::kCodes]).dtype != format || graph.type(preactivation).dtype != DType::bf16) {
    return std::nullopt;
  }
  Rewrite rewrite{at, {op::Fp8MatmulToFp8{}, head.inputs, tail.outputs, tail.addends}, {map}};
  Node& node = rewrite.node;
  node.inputs.insert(node.inputs.end(), {tail.inputs[Map::kScaling], tail.inputs[Map::kGeluInput]});
  node.outputs.push_back(graph.is_private(preactivation) ? kAbsent : preactivation);
  node.addends.push_back(kAbsent);
  return rewrite;
}

}  // namespace whelp::fusion
