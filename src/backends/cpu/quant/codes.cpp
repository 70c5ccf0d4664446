#include <bit>
#include <cstring>
#include <span>

#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/neurons.h"

// Bound by memory, or by division where they round.

namespace whelp::cpu {
namespace {

/// Orders magnitudes with NaN above all, so that it reaches the scale and is not rounded away.
uint32_t by_magnitude(float magnitude) { return std::bit_cast<uint32_t>(magnitude); }

constexpr int64_t kPieceColumns = 4096;

/// Where a piece's codes go. The last piece of a row also gives the row its zeros.
int8_t* padded_codes(const Operand& codes, const RowPieces& pieces, const Piece& piece) {
  int8_t* row = data<int8_t>(codes) + piece.row * codes.columns();
  if (piece.columns.end == pieces.columns) std::fill(row + pieces.columns, row + codes.columns(), 0);
  return row + piece.columns.begin;
}

/// The codes in each value of a byte.
template <int kBits>
constexpr auto kCodesOfByte = [] {
  std::array<std::array<int8_t, 8 / kBits>, 256> table{};
  for (int value = 0; value < 256; ++value) {
    const auto byte = static_cast<uint8_t>(value);
    for (int field = 0; field < 8 / kBits; ++field) {
      table[value][field] = static_cast<int8_t>(packed_code(&byte, field, kBits));
    }
  }
  return table;
}();

template <int kBits>
void unpack_codes(const uint8_t* packed, int8_t* codes, int64_t count) {
  constexpr int64_t kFields = 8 / kBits;
  for (; count >= kFields; count -= kFields, codes += kFields) {
    std::memcpy(codes, kCodesOfByte<kBits>[*packed++].data(), kFields);
  }
  if (count > 0) std::copy_n(kCodesOfByte<kBits>[*packed].begin(), count, codes);
}

}  // namespace

Kernel prepare(const op::Quantize& quantize, const Instruction& plan, Machine machine) {
  using Op = op::Quantize;
  const Operand& input = plan.inputs[Op::kX];
  const NeuronRowRoutines& routines = machine.neurons->rows(input.dtype);
  // A whole row is measured and rounded while it is in the cache. Only too few rows are cut.
  const bool cuts = input.rows() < machine.threads;
  const RowPieces pieces(machine.threads, input.rows(), input.columns(), cuts ? kPieceColumns : input.columns());
  Scratch scratch;
  const Scratch::Arrays piece_tops = scratch.reserve(1, cuts ? pieces.count : 0);

  const auto run = [=, &routines](const Instruction& call) {
    const Matrix x(call.inputs[Op::kX]);
    const RowScales given(call.inputs[Op::kGivenScales], call.inputs[Op::kX].rows());
    float* scales = data<float>(call.outputs[Op::kScales]);
    float* tops = piece_tops.of(call);
    const auto measure = [&](const Piece& piece) {
      return routines.largest_magnitude(x.at(piece.row, piece.columns.begin), piece.columns.size());
    };
    const auto own_scale = [&](const Piece& piece) {
      const float scale = quantize.range.scale_for(
          cuts ? std::ranges::max(std::span(tops + piece.row * pieces.per_row, pieces.per_row), {}, by_magnitude)
               : measure(piece));
      if (piece.columns.begin == 0) scales[piece.row] = scale;
      return scale;
    };
    if (scales != nullptr && cuts)
      pieces.for_each([&](int, const Piece& piece) { tops[piece.index] = measure(piece); });
    pieces.for_each([&](int, const Piece& piece) {
      routines.quantize(x.at(piece.row, piece.columns.begin), scales != nullptr ? own_scale(piece) : given[piece.row],
                        quantize.range, padded_codes(call.outputs[Op::kCodes], pieces, piece), piece.columns.size());
    });
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::QuantizeWeights& quantize, const Instruction& plan, Machine machine) {
  using Op = op::QuantizeWeights;
  const WeightFormat format = quantize.format;
  const int64_t matrices = plan.outputs[Op::kScales].elements();
  const RowPieces measuring(machine.threads, matrices, plan.inputs[0].elements() / matrices, kPieceColumns);
  const RowPieces rounding(machine.threads, plan.inputs[0].rows(), plan.inputs[0].columns(), kPieceColumns);
  Scratch scratch;
  const Scratch::Arrays piece_values = scratch.reserve<AbsoluteValues>(1, measuring.count);

  const auto run = [=](const Instruction& call) {
    const float* weights = data<float>(call.inputs[0]);
    auto* measured = piece_values.of<AbsoluteValues>(call);
    measuring.for_each([&](int, const Piece& piece) {
      measured[piece.index] = machine.neurons->absolute_values(
          weights + piece.row * measuring.columns + piece.columns.begin, piece.columns.size());
    });
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      AbsoluteValues all{};
      for (const auto& [sum, largest] : std::span(measured + matrix * measuring.per_row, measuring.per_row)) {
        all = {all.sum + sum, std::ranges::max(all.largest, largest, {}, by_magnitude)};
      }
      const auto mean = static_cast<float>(all.sum / static_cast<double>(measuring.columns));
      data<float>(call.outputs[Op::kScales])[matrix] = weight_scale(format, all.largest, mean);
    }

    const RowScales scales(call.outputs[Op::kScales], call.inputs[0].rows());
    rounding.for_each([&](int, const Piece& piece) {
      const float* row = weights + piece.row * rounding.columns + piece.columns.begin;
      int8_t* codes = padded_codes(call.outputs[Op::kCodes], rounding, piece);
      if (format == WeightFormat::binary) {
        std::transform(row, row + piece.columns.size(), codes,
                       [](float weight) { return static_cast<int8_t>(weight_code(WeightFormat::binary, weight, 1)); });
      } else {
        machine.neurons->f32.quantize(row, scales[piece.row], range_of(format), codes, piece.columns.size());
      }
    });
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::Dequantize& dequantize, const Instruction& plan, Machine machine) {
  const auto apply = machine.neurons->rows(plan.outputs[0].dtype).dequantize;
  const RowPieces pieces(machine.threads, plan.outputs[0].rows(), plan.outputs[0].columns(), kPieceColumns);
  return {[=](const Instruction& call) {
    const int8_t* codes = data<int8_t>(call.inputs[0]);
    const int64_t stride = call.inputs[0].columns();
    const RowScales scales(call.inputs[1], call.inputs[0].rows());
    const Matrix x(call.outputs[0]);
    pieces.for_each([&](int, const Piece& piece) {
      const auto& [index, row, columns] = piece;
      apply(codes + row * stride + columns.begin, dequantize.offset, scales[row], x.at(row, columns.begin),
            columns.size());
    });
  }};
}

Kernel prepare(const op::UnpackCodes& unpack, const Instruction& plan, Machine machine) {
  const auto apply = unpack.bits == 8 ? unpack_codes<8> : unpack.bits == 2 ? unpack_codes<2> : unpack_codes<1>;
  const RowPieces pieces(machine.threads, plan.inputs[0].rows(), unpack.columns, kPieceColumns);
  return {[=](const Instruction& call) {
    const uint8_t* packed = data<uint8_t>(call.inputs[0]);
    const int64_t stride = call.inputs[0].columns();
    pieces.for_each([&](int, const Piece& piece) {
      apply(packed + piece.row * stride + piece.columns.begin * unpack.bits / 8,
            padded_codes(call.outputs[0], pieces, piece), piece.columns.size());
    });
  }};
}

}  // namespace whelp::cpu
