#include "backends/cpu/neurons/chosen_rows.h"

// Reading and writing the state bounds all of these.

namespace whelp::cpu {
namespace {

/// Shares out whole blocks of a state, a few at a time, so that they stay in the L1 cache between two passes.
RowPieces block_runs(int64_t elements, int64_t block, Machine machine) {
  return {machine.threads, 1, elements, round_up(4096, block)};
}

/// The tokens since a packed state was last brought up to date.
class RecentTokens {
 public:
  using Op = op::RecurrentStep;

  RecentTokens(const Instruction& call, int64_t sequence)
      : keys_(call.inputs[Op::kRecentKeys]), values_(call.inputs[Op::kRecentValues]) {
    const int64_t window = window_of(call);
    first_ = sequence * window;
    count_ = std::clamp<int64_t>(data<int32_t>(call.inputs[Op::kRecentCount])[sequence], 0, window - 1);
  }

  static int64_t window_of(const Instruction& call) {
    return call.inputs[Op::kScales] ? call.inputs[Op::kRecentKeys].rows() / call.inputs[Op::kKeys].rows() : 0;
  }

  /// sums += Σ (q · q_s) x_s, where q is some columns of the keys
  void recall(const RowRoutines& rows, float* q, Range columns, float* scores, float* sums) const {
    std::fill_n(scores, count_, 0.F);
    rows.dot_rows({{q, 0}, keys_.at(first_, columns.begin), keys_.columns(), {scores, 0}, 1, count_, columns.size()});
    rows.mix_rows({{scores, 0}, values_.at(first_), values_.columns(), {sums, 0}, 1, values_.columns(), count_});
  }

  void append_keys(const std::byte* keys, Range columns) const {
    keys_.copy(keys, first_ + count_, columns.begin, columns.size());
  }
  void append_values(const std::byte* values) const { values_.copy(values, first_ + count_, 0, values_.columns()); }

 private:
  Matrix keys_, values_;
  int64_t first_, count_;
};

}  // namespace

Kernel prepare(const op::ForgetState& forget, const Instruction& plan, Machine machine) {
  const int64_t sequences = plan.inputs[1].elements() / forget.length;
  const RowPieces pieces(machine.threads, sequences, plan.inputs[0].elements() / sequences, 65536);
  return {[=](const Instruction& call) {
    const float* before = data<float>(call.inputs[0]);
    float* after = data<float>(call.outputs[0]);
    pieces.for_each([&](int, const Piece& piece) {
      const int64_t first = piece.row * pieces.columns + piece.columns.begin;
      if (data<int32_t>(call.inputs[1])[piece.row * forget.length] == 0) {
        std::fill_n(after + first, piece.columns.size(), 0.F);
      } else if (after != before) {
        std::copy_n(before + first, piece.columns.size(), after + first);
      }
    });
  }};
}

Kernel prepare(const op::PackState& pack, const Instruction& plan, Machine machine) {
  using Op = op::PackState;
  const RowPieces runs = block_runs(plan.inputs[0].elements(), pack.block, machine);
  return {[=](const Instruction& call) {
    runs.for_each([&](int, const Piece& run) {
      const int64_t first = run.columns.begin;
      machine.neurons->pack_blocks(data<float>(call.inputs[0]) + first, pack.block,
                                   data<int8_t>(call.outputs[Op::kCodes]) + first,
                                   data<float>(call.outputs[Op::kScales]) + first / pack.block, run.columns.size());
    });
  }};
}

Kernel prepare(const op::UnpackState& unpack, const Instruction& plan, Machine machine) {
  const RowPieces runs = block_runs(plan.inputs[0].elements(), unpack.block, machine);
  return {[=](const Instruction& call) {
    runs.for_each([&](int, const Piece& run) {
      const int64_t first = run.columns.begin;
      machine.neurons->unpack_blocks(data<int8_t>(call.inputs[0]) + first,
                                     data<float>(call.inputs[1]) + first / unpack.block, unpack.block,
                                     data<float>(call.outputs[0]) + first, run.columns.size());
    });
  }};
}

Kernel prepare(const op::RecurrentStep& step, const Instruction& plan, Machine machine) {
  using Op = op::RecurrentStep;
  const Operand& all_keys = plan.inputs[Op::kKeys];
  const int64_t neurons = all_keys.columns() / step.heads;
  const int64_t width = plan.inputs[Op::kValues].columns();
  const RowRoutines& rows = machine.simd->rows(all_keys.dtype);
  const auto choose = machine.neurons->rows(all_keys.dtype).choose_nonzero;
  const RowPieces tasks(machine.threads, all_keys.rows() * step.heads, neurons, kTaskNeurons, ceil_div(width, 4));
  Scratch scratch;
  const RowLists lists(scratch, tasks.split.parts());
  const TaskSums task_sums(scratch, tasks, width);
  const Scratch::Arrays widened = scratch.reserve(tasks.split.parts(), std::max(width, kTaskNeurons));
  const Scratch::Arrays scores = scratch.reserve(tasks.split.parts(), RecentTokens::window_of(plan));

  const auto run = [=, &rows](const Instruction& call) {
    const Matrix keys(call.inputs[Op::kKeys]);
    const Matrix values(call.inputs[Op::kValues]);
    const Operand& state = call.inputs[Op::kState];
    const float* scales = data<float>(call.inputs[Op::kScales]);
    tasks.for_each_in_turn([&](int part, const Piece& task) {
      const int64_t sequence = task.row / step.heads;
      const int64_t first = task.row * neurons + task.columns.begin;  // among all keys, and the rows of the state
      const int64_t count = task.columns.size();
      const ChosenRows fired = choose(keys.element(first), count, lists.of(call, part));
      float* sums = task_sums.start(call, task);
      float* in_f32 = widened.of(call, part);
      if (scales == nullptr) {
        rows.widen(values.at(sequence), in_f32, width);
        return machine.neurons->recall_and_learn(fired, data<float>(state) + first * width, in_f32, sums, width);
      }
      machine.neurons->recall_packed(fired, {data<int8_t>(state), scales, step.block, first * width}, sums, width);
      const RecentTokens recent(call, sequence);
      const Range columns{first % keys.columns(), first % keys.columns() + count};
      rows.widen(keys.element(first), in_f32, count);
      recent.recall(rows, in_f32, columns, scores.of(call, part), sums);
      recent.append_keys(keys.element(first), columns);
      if (columns.begin == 0) recent.append_values(values.at(sequence));
    });
    task_sums.finish(call, *machine.simd, [](int64_t) { return 1.F; });
  };
  return {run, scratch.bytes()};
}

}  // namespace whelp::cpu
