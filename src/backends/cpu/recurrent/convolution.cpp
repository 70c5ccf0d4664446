#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/recurrent.h"

// Bound by memory. A thread takes its own channels through all tokens, so no sums pass between threads.

namespace whelp::cpu {
namespace {

constexpr int kTaps = op::Convolution::kMaxTaps;
/// The channels that are taken at a time.
constexpr int64_t kBand = 512;

/// A row of a band for each tap.
struct alignas(64) TapRows {
  [[nodiscard]] Floats rows() { return {elements.data(), kBand}; }

  std::array<float, kTaps * kBand> elements{};
};

/// Some channels of a convolution.
class Band {
 public:
  Band(const op::Convolution& convolution, const Instruction& call, Range channels)
      : convolution_(convolution),
        channels_(channels),
        x_(call.inputs[op::Convolution::kX]),
        bias_(data<float>(call.inputs[op::Convolution::kBias])),
        positions_(data<int32_t>(call.inputs[op::Convolution::kPositions])) {
    const float* weight = data<float>(call.inputs[op::Convolution::kWeight]);
    for_each_weight([&](int back, int64_t i, int64_t index) { weights_.rows()[back][i] = weight[index]; });
  }

  /// Calls visit(how far back, the channel in the band, the index in the weight).
  template <typename Visitor>
  void for_each_weight(Visitor visit) const {
    for (int back = 0; back < convolution_.taps; ++back) {
      for (int64_t i = 0; i < channels_.size(); ++i)
        visit(back, i, (channels_.begin + i + 1) * convolution_.taps - 1 - back);
    }
  }

  /// row(back) finds the band in each row that the token sees.
  template <typename Row>
  Taps taps(int reach, Row row) {
    Taps result{.reach = reach,
                .weights = weights_.rows(),
                .bias = bias_ == nullptr ? nullptr : bias_ + channels_.begin,
                .silu = convolution_.silu,
                .count = channels_.size()};
    for (int back = 0; back <= reach; ++back) result.x[back] = row(back);
    return result;
  }

  Taps taps_of(int64_t token) {
    const auto t = static_cast<int32_t>(token % convolution_.length);
    return taps(convolution_.reach(t, positions_ == nullptr ? t : positions_[token]),
                [&](int back) { return x_.at(token - back, channels_.begin); });
  }

 private:
  TapRows weights_;
  op::Convolution convolution_;
  Range channels_;
  Matrix x_;
  const float* bias_;
  const int32_t* positions_;
};

/// A kernel that calls body(call, band, its channels).
template <typename Body>
Kernel over_bands(const op::Convolution& convolution, const Instruction& plan, Machine machine, Body body) {
  const Operand& x = plan.inputs[op::Convolution::kX];
  const Split split(machine.threads, x.columns(), (x.rows() + 1) * kTaps, 2 * kLineFloats);
  return {[=](const Instruction& call) {
    split.run([&](int, Range own) {
      own.for_each_piece(kBand, [&](Range channels) {
        Band band(convolution, call, channels);
        body(call, band, channels);
      });
    });
  }};
}

void put(const Operand& sums, int64_t index, float sum) {
  if (sums) data<float>(sums)[index] = sums.accumulate ? data<float>(sums)[index] + sum : sum;
}

}  // namespace

Kernel prepare(const op::Convolution& convolution, const Instruction& plan, Machine machine) {
  const auto convolve = machine.recurrent->convolution(plan.outputs[0].dtype).forward;
  const int64_t tokens = plan.outputs[0].rows();
  return over_bands(convolution, plan, machine, [=](const Instruction& call, Band& band, Range channels) {
    const Matrix y(call.outputs[0]);
    for (int64_t token = 0; token < tokens; ++token) convolve(band.taps_of(token), y.at(token, channels.begin));
  });
}

Kernel prepare(const op::ConvolutionGrad& grad, const Instruction& plan, Machine machine) {
  using Op = op::ConvolutionGrad;
  const DType dtype = plan.outputs[Op::kDx].dtype;
  const auto convolve_back = machine.recurrent->convolution(dtype).backward;
  const auto narrow = machine.simd->narrow(dtype);
  const int64_t tokens = plan.outputs[Op::kDx].rows();
  return over_bands(grad.convolution, plan, machine, [=](const Instruction& call, Band& band, Range channels) {
    const Matrix dy(call.inputs[Op::kDy]);
    const Matrix dx(call.outputs[Op::kDx]);
    TapRows pending;
    TapRows dweights;
    std::array<float, kBand> dbias{};
    TapSums sums{.dweights = dweights.rows(), .dbias = dbias.data()};
    for (int back = 0; back < kTaps; ++back) sums.dx[back] = pending.rows()[back];
    // Going backward, a row's gradient is complete once its own token has added to it.
    for (int64_t token = tokens - 1; token >= 0; --token) {
      convolve_back(band.taps_of(token), dy.at(token, channels.begin), sums);
      narrow(sums.dx[0], 1, dx.at(token, channels.begin), channels.size());
      std::fill_n(sums.dx[0], channels.size(), 0.F);
      std::ranges::rotate(sums.dx, sums.dx.begin() + 1);
    }
    band.for_each_weight(
        [&](int back, int64_t i, int64_t index) { put(call.outputs[Op::kDweight], index, sums.dweights[back][i]); });
    for (int64_t i = 0; i < channels.size(); ++i) put(call.outputs[Op::kDbias], channels.begin + i, dbias[i]);
  });
}

Kernel prepare(const op::CachedConvolution& cached, const Instruction& plan, Machine machine) {
  using Op = op::CachedConvolution;
  const auto convolve = machine.recurrent->convolution(plan.outputs[0].dtype).forward;
  const int64_t length = cached.convolution.length;
  const int kept = cached.convolution.taps - 1;
  return over_bands(cached.convolution, plan, machine, [=](const Instruction& call, Band& band, Range channels) {
    static constexpr std::array<std::byte, kBand * sizeof(float)> kZeros{};
    const Matrix x(call.inputs[Op::kX]);
    const Matrix pool(call.inputs[Op::kPool]);
    const Matrix y(call.outputs[0]);
    const auto column_in_slot = [&](int64_t t) { return (kept + t) * x.columns() + channels.begin; };
    for (int64_t sequence = 0; sequence < call.inputs[Op::kSlots].rows(); ++sequence) {
      const op::SlotUse use = slot_use<Op>(call, sequence, length);
      const int64_t first = sequence * length;
      const auto row = [&](int64_t t) -> const std::byte* {
        if (t >= 0) return x.at(first + t, channels.begin);
        return use.continues ? pool.at(use.read, column_in_slot(t)) : kZeros.data();
      };
      for (int64_t t = 0; t < use.tokens; ++t) {
        convolve(band.taps(kept, [&](int back) { return row(t - back); }), y.at(first + t, channels.begin));
      }
      for (int64_t t = use.tokens; t < length; ++t) y.zero(first + t, channels.begin, channels.size());
      for (int t = -kept; t < 0 && use.tokens > 0; ++t) {
        pool.copy(row(use.tokens + t), use.written, column_in_slot(t), channels.size());
      }
    }
  });
}

}  // namespace whelp::cpu
