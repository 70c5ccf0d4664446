#include "backends/cuda/optim/update_pass.cuh"

// Each optimizer, as what its passes do to one element.

namespace whelp::cuda {
namespace {

template <unsigned kRead, unsigned kWritten, bool kScaled = false>
struct Pass {
  static constexpr unsigned kReads = kRead;
  static constexpr unsigned kWrites = kWritten;
  static constexpr bool kUsesGroupScale = kScaled;
};

/// A running mean. 1 − β is found in f64, where it keeps its digits.
struct Mean {
  explicit Mean(double beta) : kept(static_cast<float>(beta)), taken(static_cast<float>(1 - beta)) {}
  __device__ float operator()(float old, float fresh) const { return kept * old + taken * fresh; }

  float kept, taken;
};

struct Moments {
  explicit Moments(const AdamWRule& rule)
      : first(rule.beta1), second(rule.beta2), epsilon(static_cast<float>(rule.epsilon)), raw(rule.raw_epsilon) {}

  __device__ void advance(Element& e) const {
    e.m = first(e.m, e.gradient);
    e.v = second(e.v, e.gradient * e.gradient);
  }
  __device__ float direction(const Element& e, const Step& step) const {
    const float floor = raw ? epsilon * step.root_correction2 : epsilon;
    return step.correction1 * e.m / (sqrtf(e.v) * step.root_correction2 + floor);
  }

  Mean first, second;
  float epsilon;
  bool raw;
};

struct AdamW : Pass<kWeight | kGradient | kM | kV, kWeight | kM | kV> {
  __device__ void apply(Element& e, const Step& step) const {
    moments.advance(e);
    e.weight -= step.lr * (moments.direction(e, step) + e.decay * e.weight);
  }
  Moments moments;
};

struct PlainSgd : Pass<kWeight | kGradient, kWeight> {
  __device__ void apply(Element& e, const Step& step) const { e.weight -= step.lr * (e.gradient + e.decay * e.weight); }
};

struct MomentumSgd : Pass<kWeight | kGradient | kM, kWeight | kM> {
  __device__ void apply(Element& e, const Step& step) const {
    const float g = e.gradient + e.decay * e.weight;
    e.m = step.is_first ? g : momentum * e.m + undampened * g;
    e.weight -= step.lr * (nesterov ? g + momentum * e.m : e.m);
  }
  float momentum, undampened;
  bool nesterov;
};

struct Adagrad : Pass<kWeight | kGradient | kV, kWeight | kV> {
  __device__ void apply(Element& e, const Step& step) const {
    const float g = e.gradient + e.decay * e.weight;
    e.v += g * g;
    e.weight -= step.lr * g / (sqrtf(e.v) + epsilon);
  }
  float epsilon;
};

struct LambNorms : Pass<kWeight | kGradient | kM | kV, kM | kV> {
  __device__ void apply(Element& e, const Step& step) const {
    moments.advance(e);
    const float u = moments.direction(e, step) + e.decay * e.weight;
    e.squares = {e.squares.x + e.weight * e.weight, e.squares.y + u * u};
  }
  __device__ float scale_from(double2 squares) const {
    return squares.x > 0 && squares.y > 0 ? fminf(sqrt(squares.x / squares.y), op::Lamb::kMaxTrust) : 1;
  }
  Moments moments;
};

struct LambWeights : Pass<kWeight | kM | kV, kWeight, true> {
  __device__ void apply(Element& e, const Step& step) const {
    e.weight -= step.lr * e.group_scale * (moments.direction(e, step) + e.decay * e.weight);
  }
  Moments moments;
};

struct MuonMomentum {
  __device__ float direction(const Element& e) const { return nesterov ? mean(e.m, e.gradient) : e.m; }
  Mean mean;
  bool nesterov;
};

struct MuonNorms : Pass<kGradient | kM, kM> {
  __device__ void apply(Element& e, const Step&) const {
    e.m = momentum.mean(e.m, e.gradient);
    e.squares.x += momentum.direction(e) * momentum.direction(e);
  }
  __device__ float scale_from(double2 squares) const {
    return 1 / fmaxf(sqrt(squares.x), op::MuonDirections::kEpsilon);
  }
  MuonMomentum momentum;
};

struct MuonDirections : Pass<kGradient | kM, kDirection, true> {
  __device__ void apply(Element& e, const Step&) const { e.direction = e.group_scale * momentum.direction(e); }
  MuonMomentum momentum;
};

struct MuonWeights : Pass<kWeight | kDirection, kWeight> {
  __device__ void apply(Element& e, const Step& step) const {
    e.weight -= step.lr * (gain * e.direction + e.decay * e.weight);
  }
  float gain;
};

template <typename... Rules>
Launch with_directions(const Context& context, const UpdatePasses& passes, DType dtype, Rules... rules) {
  if (dtype == DType::bf16) return passes.run<bf16>(context, 0, 0, rules...);
  if (dtype == DType::f32) return passes.run<float>(context, 0, 0, rules...);
  throw Error("device cuda has no directions for Muon in " + std::string(format_as(dtype)));
}

}  // namespace

Launch compile(Context& context, const op::AdamW& adamw, const Instruction& call) {
  return UpdatePasses(adamw, call).run(context, adamw.rule.beta1, adamw.rule.beta2, AdamW{{}, Moments(adamw.rule)});
}

Launch compile(Context& context, const op::Sgd& sgd, const Instruction& call) {
  const auto [momentum, dampening, nesterov] = sgd.rule;
  const UpdatePasses passes(sgd, call);
  if (momentum == 0) return passes.run(context, 0, 0, PlainSgd{});
  return passes.run(context, 0, 0,
                    MomentumSgd{{}, static_cast<float>(momentum), static_cast<float>(1 - dampening), nesterov});
}

Launch compile(Context& context, const op::Adagrad& adagrad, const Instruction& call) {
  return UpdatePasses(adagrad, call).run(context, 0, 0, Adagrad{{}, static_cast<float>(adagrad.rule.epsilon)});
}

Launch compile(Context& context, const op::Lamb& lamb, const Instruction& call) {
  const auto [beta1, beta2, epsilon] = lamb.rule;
  const Moments moments({beta1, beta2, epsilon});
  return UpdatePasses(lamb, call).run(context, beta1, beta2, LambNorms{{}, moments}, LambWeights{{}, moments});
}

Launch compile(Context& context, const op::MuonDirections& muon, const Instruction& call) {
  const MuonMomentum momentum{Mean(muon.momentum), muon.nesterov};
  return with_directions(context, {muon, call}, call.outputs[0].dtype, MuonNorms{{}, momentum},
                         MuonDirections{{}, momentum});
}

Launch compile(Context& context, const op::MuonStep& muon, const Instruction& call) {
  return with_directions(context, {muon, call}, call.inputs[op::Update::kDirections].dtype, MuonWeights{{}, muon.gain});
}

}  // namespace whelp::cuda
