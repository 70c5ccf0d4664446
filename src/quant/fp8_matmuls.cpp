#include "quant/fp8_matmuls.h"

#include <map>
#include <set>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/small_floats.h"

namespace whelp {
namespace {

constexpr int64_t kScalingFloats = sizeof(op::Fp8Scaling) / sizeof(float);

class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : graph_(graph) { find_casts(); }

  void run(bool begins_step) && {
    if (begins_step) {
      advance(DType::e4m3, E4m3::largest());
      advance(DType::e5m2, E5m2::largest());
    }
    for (Node& node : graph_.nodes) {
      const auto* plain = node.op.as<op::Matmul>();
      if (plain != nullptr && casts_.contains(node.inputs[0]) && casts_.contains(node.inputs[1])) {
        // Both sides need the summed dimension last.
        const auto [a, a_scaling] = codes_of(node.inputs[0], plain->transpose_a, node.backward);
        const auto [b, b_scaling] = codes_of(node.inputs[1], !plain->transpose_b, node.backward);
        node.inputs = {a, b, node.inputs[op::Matmul::kBias], a_scaling, b_scaling};
        node.op = op::Fp8Matmul{};
      }
      nodes_.push_back(std::move(node));
    }
    graph_.nodes = std::move(nodes_);
  }

 private:
  struct Cast {
    ValueId scaling;
    DType format;
    /// Its index in nodes_, once it is there.
    int node = -1;
    /// Of a frozen matrix, which is kept as codes and has a fixed scale.
    ValueId kept_codes = kAbsent;
  };

  /// Scalings are named after the first matrix that their tensor meets.
  void note(ValueId id, const std::string& matrix, const char* part, DType format) {
    if (casts_.contains(id)) return;
    const StateTensor scaling{{Role::scaling, fmt::format("fp8.{}.{}", part, matrix)}, {kScalingFloats}, {1}};
    casts_[id] = {graph_.state(scaling, {DType::f32, scaling.shape}).id(), format};
  }

  void advance(DType format, float largest_code) {
    std::set<ValueId> scalings;
    for (const auto& [id, cast] : casts_) {
      if (cast.format == format && cast.kept_codes == kAbsent) scalings.insert(cast.scaling);
    }
    if (!scalings.empty()) nodes_.push_back({op::AdvanceFp8Scalings{largest_code}, {scalings.begin(), scalings.end()}});
  }

  void find_casts() {
    std::map<ValueId, std::string> matrices;
    for (const Parameter& parameter : graph_.parameters) {
      if (parameter.hidden == HiddenLayout::none || parameter.shape.size() != 2) continue;
      if (parameter.is_kept_as_blocks()) {
        refuse("fp8 would round {} again, which is kept as {}: train in bf16", parameter.name, *parameter.kept_as);
      }
      // Experts' matmuls stay in 16 bits, even where their matrices are kept in fp8.
      const bool is_aligned =
          parameter.shape[0] % op::kFp8Alignment == 0 && parameter.shape[1] % op::kFp8Alignment == 0;
      if (!is_aligned && !parameter.is_of_experts()) {
        refuse("fp8 needs matrices whose sides are multiples of {}, and {} is {} x {}", op::kFp8Alignment,
               parameter.name, parameter.shape[0], parameter.shape[1]);
      }
      matrices[parameter.value] = parameter.name;
    }
    for (const auto& [stack, parts] : graph_.stacks) {
      if (matrices.contains(parts.front())) matrices[stack] = graph_.name_of(stack).name;
    }
    for (const Node& node : graph_.nodes) {
      if (node.op.is<op::FromFp8>()) {
        const ValueId codes = node.inputs[op::FromFp8::kCodes];
        matrices[node.outputs[0]] = matrices.at(codes);
        casts_[node.outputs[0]] = {node.inputs[op::FromFp8::kScale], DType::e4m3, -1, codes};
      }
      if (!node.op.is<op::Matmul>() || !matrices.contains(node.inputs[op::Matmul::kB])) continue;
      const std::string& name = matrices[node.inputs[op::Matmul::kB]];
      note(node.inputs[op::Matmul::kB], name, "weight", DType::e4m3);
      note(node.inputs[op::Matmul::kA], name, node.backward ? "gradient" : "input",
           node.backward ? DType::e5m2 : DType::e4m3);
    }
  }

  /// One layout of a value's codes, and their scaling. The first call adds the cast, and a later one may add to it.
  std::pair<ValueId, ValueId> codes_of(ValueId id, bool transposed, bool backward) {
    Cast& cast = casts_.at(id);
    if (cast.kept_codes != kAbsent) {
      return {transposed ? transposed_copy(cast.kept_codes, backward) : cast.kept_codes, cast.scaling};
    }
    if (cast.node < 0) {
      cast.node = static_cast<int>(nodes_.size());
      nodes_.push_back({op::ToFp8{}, {id, cast.scaling}, {kAbsent, kAbsent}, {kAbsent, kAbsent}, backward});
    }
    ValueId& codes = nodes_[cast.node].outputs[transposed ? op::ToFp8::kTransposed : op::ToFp8::kCodes];
    if (codes == kAbsent) {
      const Shape shape = graph_.values[id].type.shape;
      const Shape flipped{shape[1], round_up(shape[0], op::kFp8Alignment)};
      codes = graph_.declare({cast.format, transposed ? flipped : shape}).id();
    }
    return {codes, cast.scaling};
  }

  ValueId transposed_copy(ValueId codes, bool backward) {
    const TensorType type = graph_.values[codes].type;
    const ValueId copy = graph_.declare({type.dtype, {type.columns(), type.rows()}}).id();
    nodes_.push_back({op::TransposeFp8{}, {codes}, {copy}, {kAbsent}, backward});
    return copy;
  }

  Graph& graph_;
  std::map<ValueId, Cast> casts_;
  std::vector<Node> nodes_;
};

}  // namespace

void use_fp8_matmuls(Graph& graph, bool begins_step) { Rewriter(graph).run(begins_step); }

}  // namespace whelp
