#include <algorithm>

#include "backends/webgpu/recurrent/slots.h"
#include "core/arithmetic.h"
#include "core/mentions.h"

namespace whelp::webgpu {
namespace {

using Op = op::DeltaRule;

// As in shaders/delta_records.wgsl.
constexpr int64_t kThreads = 32;
constexpr int64_t kScalars = 4;
/// The fields that are known after each dispatch.
constexpr int64_t kForwardFields = 2;
constexpr int64_t kPreparedFields = 3;
constexpr int64_t kValueFields = 5;
constexpr int64_t kAllFields = 8;

constexpr int64_t kAlignedFloats = kTensorAlignment / kFloatBytes;
/// Enough records for a GPU to be busy, unless sequences are long.
constexpr int64_t kMostScratchBytes = int64_t{256} << 20;

/// Some value heads of a run of sequences, whose records are in the scratch at once.
class Heads {
 public:
  static int64_t size_of_field(const Op& rule) { return round_up(std::max(rule.key_size, rule.value_size), 4); }

  Heads(Lowering& out, const Op& rule, const Run& tokens, int64_t first, int64_t count, int64_t fields)
      : rule_(rule),
        tokens_(tokens),
        first_(first),
        count_(count),
        first_field_(round_up(records() * kScalars, kAlignedFloats)),
        field_stride_(round_up(records() * size_of_field(rule), kAlignedFloats)),
        scratch_(out.scratch(first_field_ + fields * field_stride_)) {}

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t records() const { return count_ * rule_.length; }
  [[nodiscard]] Slice of(const Operand& operand) const { return tokens_.of(operand); }

  /// One that sees all of the records.
  [[nodiscard]] Kernel kernel(const char* shader, int64_t workgroups, std::map<std::string, Slice> buffers) const {
    buffers["records"] = scratch_;
    return {.shader = shader,
            .constants = {{"SIZE", size_of_field(rule_)}},
            .buffers = std::move(buffers),
            .parameters = {{"first_head", first_},
                           {"heads", count_},
                           {"length", rule_.length},
                           {"value_heads", rule_.value_heads},
                           {"group", rule_.group()},
                           {"key_size", rule_.key_size},
                           {"value_size", rule_.value_size},
                           {"field_stride", field_stride_},
                           {"first_field", first_field_},
                           {"epsilon", Op::kEpsilon}},
            .workgroups = workgroups};
  }

  [[nodiscard]] Kernel prepare(const Instruction& call, const Operand& dy = {}) const {
    Kernel result = kernel("delta_prepare", records(),
                           {{"qkv", of(call.inputs[Op::kQkv])},
                            {"log_decay", of(call.inputs[Op::kLogDecay])},
                            {"beta", of(call.inputs[Op::kBeta])},
                            {"positions", of(call.inputs[Op::kPositions])},
                            {"dy", of(dy)}});
    result.parameters["is_cached"] = call.op.is<op::CachedDeltaRule>();
    return result;
  }

  /// It reads the first `known` fields, and writes those from there to `end`. If there are any, it walks both ways.
  [[nodiscard]] Kernel walk(int64_t known, int64_t end, std::map<std::string, Slice> buffers) const {
    const int64_t size = size_of_field(rule_);
    const int64_t directions = end > known ? 2 : 1;
    const int64_t cut = (first_field_ + known * field_stride_) * kFloatBytes;
    const auto [buffer, offset] = scratch_.address;
    buffers.insert({{"known", {scratch_.address, cut}},
                    {"found", {{buffer, offset + cut}, (end - known) * field_stride_ * kFloatBytes}}});
    Kernel result = kernel("delta_walk", directions * count_ * ceil_div(size, kThreads), std::move(buffers));
    result.constants.insert({{"QUADS", size / 4}, {"TRANSPOSED", end == kAllFields}});
    result.flops = static_cast<double>(8 * directions * records() * size * size);
    return result;
  }

 private:
  Op rule_;
  Run tokens_;
  int64_t first_, count_, first_field_, field_stride_;
  Slice scratch_;
};

/// As many at a time as the scratch has room for. Those that share their keys stay together.
std::vector<Heads> share_out(Lowering& out, const Op& rule, const std::vector<Run>& runs, int64_t fields) {
  const int64_t group_bytes =
      rule.group() * rule.length * (kScalars + fields * Heads::size_of_field(rule)) * kFloatBytes;
  const int64_t padding = (fields + 1) * kTensorAlignment;
  if (group_bytes + padding > out.limits.binding_bytes) {
    refuse("a sequence of {} tokens is too long for this GPU's bindings: lower {}", rule.length, option("context"));
  }
  const int64_t room = std::min(out.limits.binding_bytes, kMostScratchBytes) - padding;
  const int64_t most = std::max<int64_t>(room / group_bytes, 1) * rule.group();
  std::vector<Heads> shares;
  for (const Run& tokens : runs) {
    const int64_t all = tokens.count / rule.length * rule.value_heads;
    for (int64_t first = 0; first < all; first += most)
      shares.emplace_back(out, rule, tokens, first, std::min(most, all - first), fields);
  }
  return shares;
}

/// Returns the walk.
Kernel& add_forward(Lowering& out, const Heads& heads, const Instruction& call) {
  out.kernels.push_back(heads.prepare(call));
  return out.kernels.emplace_back(heads.walk(
      kForwardFields, kForwardFields, {{"qkv", heads.of(call.inputs[Op::kQkv])}, {"y", heads.of(call.outputs[0])}}));
}

}  // namespace

void lower(Lowering& out, const op::DeltaRule& rule, const Instruction& call) {
  const std::vector<Run> runs =
      sequence_runs(rule.length, {&call.inputs[Op::kQkv], &call.inputs[Op::kBeta], &call.outputs[0]});
  for (const Heads& heads : share_out(out, rule, runs, kForwardFields)) add_forward(out, heads, call);
}

void lower(Lowering& out, const op::CachedDeltaRule& cached, const Instruction& call) {
  const int64_t tokens = call.outputs[0].rows();
  for (const Heads& heads : share_out(out, cached.rule, {{0, tokens, tokens}}, kForwardFields)) {
    add_slots<op::CachedDeltaRule>(add_forward(out, heads, call), call);
  }
}

void lower(Lowering& out, const op::DeltaRuleGrad& grad, const Instruction& call) {
  using Grad = op::DeltaRuleGrad;
  const Operand& qkv = call.inputs[Grad::kQkv];
  const Operand& dy = call.inputs[Grad::kDy];
  const std::vector<Run> runs =
      sequence_runs(grad.rule.length, {&qkv, &call.inputs[Grad::kBeta], &dy, &call.outputs[Grad::kDqkv]});
  for (const Heads& heads : share_out(out, grad.rule, runs, kAllFields)) {
    const Slice dlog_decay = heads.of(call.outputs[Grad::kDlogDecay]);
    out.kernels.push_back(heads.prepare(call, dy));
    out.kernels.push_back(heads.walk(kPreparedFields, kValueFields, {{"qkv", heads.of(qkv)}}));
    out.kernels.push_back(heads.walk(kValueFields, kAllFields, {}));
    out.kernels.push_back(heads.kernel("delta_gather", heads.records() / grad.rule.group(),
                                       {{"qkv", heads.of(qkv)},
                                        {"dqkv", heads.of(call.outputs[Grad::kDqkv])},
                                        {"dlog_decay", dlog_decay},
                                        {"dbeta", heads.of(call.outputs[Grad::kDbeta])}}));
    out.kernels.push_back(
        heads.kernel("delta_decay_sums", ceil_div(heads.count(), kThreads), {{"dlog_decay", dlog_decay}}));
  }
}

}  // namespace whelp::webgpu
