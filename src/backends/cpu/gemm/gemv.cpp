#include "backends/cpu/gemm/block_gemm.h"
#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/simd/decoding.h"

// GEMVs, which are bound by reading the matrix. Each thread takes consecutive rows of it and does all that their
// columns of the result need, from the norm to the activation, so that the threads meet only once.

namespace whelp::cpu {
namespace {

using Op = op::FusedGemv;

/// The sums of this many columns are finished while they are in the cache.
constexpr int64_t kPieceColumns = 2048;

class GemvKernel {
 public:
  /// Where the operands are that Matmul and its fusions keep elsewhere.
  struct Places {
    std::optional<int> bias;
    int result;
  };

  GemvKernel(const Op& fused, Places places, const Instruction& plan, Machine machine)
      : fused_(fused),
        places_(places),
        m_(plan.inputs[op::Gemv::kX].rows()),
        k_(plan.inputs[op::Gemv::kX].columns()),
        multiply_(machine.decoding->of(plan.inputs[op::Gemv::kMatrix].dtype).gemv),
        blocks_(is_blocks(plan.inputs[op::Gemv::kMatrix].dtype) ? machine.blocks : nullptr),
        in_(&machine.simd->rows(plan.inputs[op::Gemv::kX].dtype)),
        f32_(&machine.simd->f32),
        out_(&machine.simd->rows(plan.outputs[places.result].dtype)),
        split_(machine.threads, plan.inputs[op::Gemv::kMatrix].rows(), k_, 2 * kLineFloats),
        x_(scratch_.reserve(split_.parts(), m_ * x_stride())),
        rounded_(scratch_.reserve<std::byte>(split_.parts(), blocks_ == nullptr ? 0 : m_ * RoundedRows::row_bytes(k_))),
        sums_(scratch_.reserve(split_.parts(), m_ * kSumsStride)),
        gate_(scratch_.reserve(split_.parts(), kPieceColumns)) {}

  [[nodiscard]] Kernel kernel() const { return {*this, scratch_.bytes()}; }

  void operator()(const Instruction& call) const {
    const Operand& matrix = call.inputs[op::Gemv::kMatrix];
    split_.run([&](int part, Range own) {
      const Floats x{x_.of(call, part), x_stride()};
      const Floats sums{sums_.of(call, part), kSumsStride};
      const RoundedRows rounded(rounded_.of<std::byte>(call, part), k_);
      for (int64_t r = 0; r < m_; ++r) {
        read(call, r, x[r]);
        if (blocks_ != nullptr) blocks_->round(x[r], k_, matrix.dtype, rounded.from(r));
      }
      own.for_each_piece(kPieceColumns, [&](Range columns) {
        if (blocks_ != nullptr) {
          blocks_->multiply({rounded, blocks_of(matrix).from(columns.begin), sums, m_, columns.size(), k_});
        } else {
          multiply_({x, Matrix(matrix).at(columns.begin), matrix.columns(), sums, m_, columns.size(), k_});
        }
        for (int64_t r = 0; r < m_; ++r) finish(call, part, r, columns, sums[r]);
      });
    });
  }

 private:
  // The extra line keeps rows out of each other's sets in the cache.
  static constexpr int64_t kSumsStride = kPieceColumns + kLineFloats;
  [[nodiscard]] int64_t x_stride() const { return round_up(k_, kLineFloats) + kLineFloats; }

  void read(const Instruction& call, int64_t row, float* x) const {
    in_->widen(Matrix(call.inputs[op::Gemv::kX]).at(row), x, k_);
    if (!fused_.norm) return;
    f32_->normalize(x, data<float>(call.inputs[Op::kNormWeight]), data<float>(call.inputs[Op::kNormBias]),
                    fused_.norm->epsilon, fused_.norm->centered, x, k_);
  }

  void finish(const Instruction& call, int part, int64_t row, Range columns, float* sums) const {
    const int64_t count = columns.size();
    if (call.inputs[op::Gemv::kMatrix].dtype == DType::i8) {
      f32_->multiply_elements(sums, data<float>(call.inputs[op::Gemv::kScales]) + columns.begin, sums, count);
    }
    if (places_.bias && call.inputs[*places_.bias]) {
      in_->add_to(Matrix(call.inputs[*places_.bias]).element(columns.begin), sums, count);
    }
    const auto other = [&] { return Matrix(call.inputs[Op::kOther]).at(row, columns.begin); };
    switch (fused_.finish) {
      case Op::Finish::none: break;
      case Op::Finish::gelu: f32_->gelu(sums, sums, count); break;
      case Op::Finish::add: out_->add_to(other(), sums, count); break;
      case Op::Finish::silu_gate:
        out_->widen(other(), gate_.of(call, part), count);
        f32_->silu_gate(gate_.of(call, part), sums, sums, count);
        break;
    }
    const Operand& result = call.outputs[places_.result];
    void* y = Matrix(result).at(row, columns.begin);
    if (result.accumulate) out_->add_to(y, sums, count);
    out_->narrow(sums, 1, y, count);
  }

  Op fused_;
  Places places_;
  int64_t m_, k_;
  void (*multiply_)(SkinnyGemm);
  /// Null unless the matrix is blocks.
  const BlockRoutines* blocks_;
  const RowRoutines *in_, *f32_, *out_;
  Split split_;
  Scratch scratch_;
  Scratch::Arrays x_, rounded_, sums_, gate_;
};

}  // namespace

Kernel gemv_kernel(const Gemm& gemm, const Instruction& plan, Machine machine) {
  const auto bias = gemm.biased ? std::optional<int>(op::Matmul::kBias) : std::nullopt;
  return GemvKernel({}, {bias, gemm.result}, plan, machine).kernel();
}

Kernel prepare(const op::Gemv&, const Instruction& plan, Machine machine) { return prepare(Op{}, plan, machine); }

Kernel prepare(const op::FusedGemv& fused, const Instruction& plan, Machine machine) {
  return GemvKernel(fused, {op::Gemv::kBias, 0}, plan, machine).kernel();
}

}  // namespace whelp::cpu
