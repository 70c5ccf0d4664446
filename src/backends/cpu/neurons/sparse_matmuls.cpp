#include <numeric>

#include "backends/cpu/neurons/chosen_rows.h"
#include "backends/cpu/simd/integers.h"

// Reading the rows bounds these for floats, and the dot instructions for codes, which are never unpacked in memory.

namespace whelp::cpu {
namespace {

/// How a row of codes lies in planes; see plane_length().
struct Planes {
  Planes(int field_bits, int64_t columns)
      : bits(field_bits), fields(8 / bits), words(packed_row_bytes(columns, bits) / 4), length(plane_length(words)) {}

  [[nodiscard]] int64_t size() const { return fields * length; }

  /// Calls visit(column, its place).
  template <typename Visitor>
  void for_each(int64_t columns, Visitor visit) const {
    for (int64_t field = 0; field < fields; ++field) {
      for (int64_t c = field, place = field * length; c < columns; c += fields, ++place) visit(c, place);
    }
  }

  int bits;
  int64_t fields, words, length;
};

class NeuronDots {
 public:
  using Op = op::NeuronDots;

  NeuronDots(const Op& dots, const Instruction& plan, Machine machine)
      : dots_(dots),
        machine_(machine),
        width_(plan.inputs[Op::kX].columns()),
        tasks_(machine.threads, plan.outputs[0].rows() * dots.heads, plan.outputs[0].columns() / dots.heads,
               kTaskNeurons, ceil_div(width_, 8)),
        lists_(scratch_, tasks_.split.parts()),
        results_(scratch_.reserve(tasks_.split.parts(), kTaskNeurons)),
        x_(dots.bits == 0 ? scratch_.reserve(tasks_.split.parts(), width_)
                          : scratch_.reserve<int8_t>(tasks_.split.parts(), Planes(dots.bits, width_).size())) {}

  [[nodiscard]] Kernel kernel() const { return {*this, scratch_.bytes()}; }

  void operator()(const Instruction& call) const {
    const Operand& x = call.inputs[Op::kX];
    const Matrix y(call.outputs[0]);
    const auto narrow = machine_.simd->narrow(call.outputs[0].dtype);
    const RowScales x_scales(call.inputs[Op::kXScales], x.rows());
    const RowScales matrix_scales(call.inputs[Op::kMatrixScales], y.columns());

    tasks_.for_each_in_turn([&](int part, const Piece& task) {
      const int64_t first = task.row * tasks_.columns + task.columns.begin;  // in the result
      const int64_t neuron = first % y.columns();
      const int64_t x_row = x.rows() == call.outputs[0].rows() ? task.row / dots_.heads : task.row;
      const ChosenRows rows = choose(call, part, first, task.columns.size());
      const std::byte* matrix = Matrix(call.inputs[Op::kMatrix]).at(neuron);
      float* results = results_.of(call, part);
      std::fill_n(results, task.columns.size(), 0.F);
      if (dots_.bits == 0) {
        machine_.simd->widen(x.dtype)(Matrix(x).at(x_row), x_.of(call, part), width_);
        machine_.neurons->rows(x.dtype).dot_chosen(rows, matrix, x_.of(call, part), results, width_);
      } else {
        dot_codes(call, part, rows, reinterpret_cast<const uint8_t*>(matrix), data<int8_t>(x) + x_row * width_);
      }
      narrow(results, x_scales[x_row] * matrix_scales[neuron], y.element(first), task.columns.size());
    });
  }

 private:
  [[nodiscard]] ChosenRows choose(const Instruction& call, int part, int64_t first, int64_t count) const {
    const ChosenRows lists = lists_.of(call, part);
    if (const Operand& where = call.inputs[Op::kWhere]) {
      return machine_.neurons->rows(where.dtype).choose_positive(Matrix(where).element(first), count, lists);
    }
    std::iota(lists.indices, lists.indices + count, 0);
    return {lists.indices, lists.factors, count};
  }

  void dot_codes(const Instruction& call, int part, ChosenRows rows, const uint8_t* matrix, const int8_t* x) const {
    auto* spread = x_.of<int8_t>(call, part);
    Range{0, width_}.for_each_piece(op::IntegerMatmul::kExactTerms, [&](Range terms) {
      const Planes planes(dots_.bits, terms.size());
      std::fill_n(spread, planes.size(), 0);
      planes.for_each(terms.size(), [&](int64_t column, int64_t place) { spread[place] = x[terms.begin + column]; });
      const PackedMatrix packed{matrix + terms.begin / planes.fields, call.inputs[Op::kMatrix].columns(), planes.words};
      machine_.integers->packed(dots_.bits)
          .dot(rows, packed, spread, std::accumulate(x + terms.begin, x + terms.end, 0), results_.of(call, part));
    });
  }

  Op dots_;
  Machine machine_;
  int64_t width_;
  RowPieces tasks_;
  Scratch scratch_;
  RowLists lists_;
  Scratch::Arrays results_, x_;
};

class NeuronSum {
 public:
  using Op = op::NeuronSum;

  NeuronSum(const Op& sum, const Instruction& plan, Machine machine)
      : sum_(sum),
        machine_(machine),
        width_(plan.outputs[0].columns()),
        tasks_(machine.threads, plan.outputs[0].rows(), plan.inputs[Op::kMatrix].rows(), kTaskNeurons,
               ceil_div(width_, 8)),
        lists_(scratch_, tasks_.split.parts()),
        sums_(scratch_, tasks_, width_) {
    if (sum.bits == 0) return;
    const Planes planes(sum.bits, width_);
    factors_ = scratch_.reserve(tasks_.split.parts(), kTaskNeurons);
    work_ = scratch_.reserve<uint8_t>(tasks_.split.parts(), kMixedRows * planes.length);
    planes_ = scratch_.reserve<int32_t>(tasks_.split.parts(), planes.size());
  }

  [[nodiscard]] Kernel kernel() const { return {*this, scratch_.bytes()}; }

  void operator()(const Instruction& call) const {
    const Operand& y = call.inputs[Op::kY];
    tasks_.for_each_in_turn([&](int part, const Piece& task) {
      float* sums = sums_.start(call, task);
      if (sum_.bits != 0) return add_codes(call, part, task, sums);
      const NeuronRowRoutines& routines = machine_.neurons->rows(y.dtype);
      const ChosenRows rows = routines.choose_nonzero(Matrix(y).at(task.row, task.columns.begin), task.columns.size(),
                                                      lists_.of(call, part));
      routines.mix_chosen(rows, Matrix(call.inputs[Op::kMatrix]).at(task.columns.begin), sums, width_);
    });
    const RowScales y_scales(call.inputs[Op::kYScales], y.rows());
    const RowScales matrix_scale(call.inputs[Op::kMatrixScale], 1);
    sums_.finish(call, *machine_.simd, [&](int64_t row) { return y_scales[row] * matrix_scale[0]; });
  }

 private:
  /// The instructions take unsigned factors, so the rows with negative ones are summed apart.
  void add_codes(const Instruction& call, int part, const Piece& task, float* sums) const {
    const Operand& y = call.inputs[Op::kY];
    const Operand& matrix = call.inputs[Op::kMatrix];
    const NeuronRowRoutines& routines = machine_.neurons->f32;
    const Planes planes(sum_.bits, width_);
    const PackedMatrix packed{data<uint8_t>(matrix) + task.columns.begin * matrix.columns(), matrix.columns(),
                              planes.words};
    float* factors = factors_.of(call, part);
    auto* spread = planes_.of<int32_t>(call, part);
    for (const float sign : {1.F, -1.F}) {
      if (sign < 0 && sum_.offset > 0) break;
      routines.dequantize(data<int8_t>(y) + task.row * y.columns() + task.columns.begin, sum_.offset, sign, factors,
                          task.columns.size());
      const ChosenRows rows = routines.choose_positive(factors, task.columns.size(), lists_.of(call, part));
      machine_.integers->packed(sum_.bits).mix(rows, packed, work_.of<uint8_t>(call, part), spread);
      planes.for_each(width_,
                      [&](int64_t column, int64_t place) { sums[column] += sign * static_cast<float>(spread[place]); });
    }
  }

  Op sum_;
  Machine machine_;
  int64_t width_;
  RowPieces tasks_;
  Scratch scratch_;
  RowLists lists_;
  TaskSums sums_;
  Scratch::Arrays factors_, work_, planes_;
};

}  // namespace

Kernel prepare(const op::NeuronDots& dots, const Instruction& plan, Machine machine) {
  return NeuronDots(dots, plan, machine).kernel();
}

Kernel prepare(const op::NeuronSum& sum, const Instruction& plan, Machine machine) {
  return NeuronSum(sum, plan, machine).kernel();
}

}  // namespace whelp::cpu
