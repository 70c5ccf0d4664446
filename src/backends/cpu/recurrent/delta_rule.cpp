#include <cmath>

#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/recurrent.h"

// Token by token. With a strip of the state in the L1 cache that is bound by arithmetic, of which the chunked form has
// no less. The names are those of op::DeltaRuleGrad.

namespace whelp::cpu {
namespace {

using Op = op::DeltaRule;
using Grad = op::DeltaRuleGrad;

constexpr std::array<float, Op::kMaxHeadSize> kZeros{};
constexpr OuterProduct kNothing{kZeros.data(), kZeros.data(), 0};

float dot(const float* a, const float* b, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

struct alignas(64) Strip {
  [[nodiscard]] Floats rows() { return {elements.data(), kStripColumns}; }

  std::array<float, Op::kMaxHeadSize * kStripColumns> elements{};
};

struct TokenScalars {
  /// 1 / the length of q and of k as they came
  float query_scale, key_scale;
  /// q · k
  float overlap;
  float decay, beta;
};

/// A thread has these, each with a row for each token. What they hold past a head's size goes into no result.
enum Array : uint8_t {
  kQ,
  kK,
  kErrors,
  kA,
  kForwardArrays,
  kB = kForwardArrays,
  kC,
  kDy,
  kDchanges,
  kDq,
  kDk,
  kArrays
};

/// A task is the heads of one sequence that share their keys.
struct Tasks {
  Tasks(const Op& settings, const Instruction& plan, Machine chip, int array_count)
      : rule(settings),
        machine(chip),
        split(machine.threads, plan.inputs[Op::kQkv].rows() / rule.length * rule.key_heads,
              rule.length * rule.state_width() / rule.key_heads / 4),
        stride(round_up(std::max(rule.key_size, rule.value_size), kStripColumns)),
        arrays(scratch.reserve(split.parts(), array_count * rule.length * stride)),
        scalars(scratch.reserve<TokenScalars>(split.parts(), rule.length)) {}

  Op rule;
  Machine machine;
  Split split;
  int64_t stride;
  Scratch scratch;
  Scratch::Arrays arrays, scalars;
};

/// The tokens that one state runs through, for one head of keys.
class Document {
 public:
  Document(const Tasks& tasks, const Instruction& call, int part, Range tokens, int64_t key_head)
      : tasks_(tasks),
        call_(call),
        rows_(tasks.machine.simd->rows(call.inputs[Op::kQkv].dtype)),
        first_(tokens.begin),
        count_(tokens.size()),
        key_head_(key_head),
        arrays_(tasks.arrays.of(call, part)),
        scalars_(tasks.scalars.of<TokenScalars>(call, part)) {
    for (int64_t t = 0; t < count_; ++t) {
      scalars_[t].query_scale = normalize(t, key_column(), query_factor(), row(kQ, t));
      scalars_[t].key_scale = normalize(t, rule().key_width() + key_column(), 1, row(kK, t));
      scalars_[t].overlap = dot(row(kQ, t), row(kK, t), rule().key_size);
    }
  }

  /// The states of a slot to start from, and of one to end in. Either may be null.
  void forward(const float* before, float* after) {
    const Matrix y(call_.outputs[0]);
    for_each_value_head([&](int64_t head) {
      const int64_t state = head * rule().key_size * rule().value_size;
      find_errors(before == nullptr ? nullptr : before + state, after == nullptr ? nullptr : after + state);
      for (int64_t t = 0; t < count_; ++t) {
        tasks_.machine.simd->f32.blend(row(kErrors, t), scalars_[t].overlap * scalars_[t].beta, row(kA, t), 1,
                                       row(kA, t), rule().value_size);
        rows_.narrow(row(kA, t), 1, y.at(first_ + t, head * rule().value_size), rule().value_size);
      }
    });
  }

  void backward() {
    const Matrix dy(call_.inputs[Grad::kDy]);
    for (const Array sums : {kDq, kDk}) std::fill_n(row(sums, 0), count_ * tasks_.stride, 0.F);
    for_each_value_head([&](int64_t head) {
      for (int64_t t = 0; t < count_; ++t)
        rows_.widen(dy.at(first_ + t, head * rule().value_size), row(kDy, t), rule().value_size);
      find_errors(nullptr, nullptr);
      find_dchanges();
      for (int64_t column = 0; column < rule().key_size; column += kStripColumns) find_key_terms(column);
      gather_gradients(head);
    });
    for (int64_t t = 0; t < count_; ++t) {
      normalize_back(t, key_column(), query_factor(), scalars_[t].query_scale, row(kQ, t), row(kDq, t));
      normalize_back(t, rule().key_width() + key_column(), 1, scalars_[t].key_scale, row(kK, t), row(kDk, t));
    }
  }

 private:
  [[nodiscard]] const Op& rule() const { return tasks_.rule; }
  [[nodiscard]] const RecurrentRoutines& routines() const { return *tasks_.machine.recurrent; }
  [[nodiscard]] float* row(Array array, int64_t t) const { return arrays_ + (array * count_ + t) * tasks_.stride; }
  [[nodiscard]] float query_factor() const { return 1 / std::sqrt(static_cast<float>(rule().key_size)); }
  [[nodiscard]] int64_t key_column() const { return key_head_ * rule().key_size; }
  [[nodiscard]] int64_t value_column(int64_t head) const {
    return int64_t{2} * rule().key_width() + head * rule().value_size;
  }
  [[nodiscard]] float& of_head(const Operand& operand, int64_t t, int64_t head) const {
    return data<float>(operand)[(first_ + t) * rule().value_heads + head];
  }

  /// Returns 1 / the length that it found.
  float normalize(int64_t t, int64_t column, float factor, float* unit) const {
    rows_.widen(Matrix(call_.inputs[Op::kQkv]).at(first_ + t, column), unit, rule().key_size);
    const float scale = 1 / std::sqrt(dot(unit, unit, rule().key_size) + Op::kEpsilon);
    tasks_.machine.simd->f32.narrow(unit, scale * factor, unit, rule().key_size);
    return scale;
  }

  void normalize_back(int64_t t, int64_t column, float factor, float scale, const float* unit, float* gradient) const {
    const float along = dot(unit, gradient, rule().key_size) / (factor * factor);
    tasks_.machine.simd->f32.blend(gradient, 1, unit, -along, gradient, rule().key_size);
    rows_.narrow(gradient, scale * factor, Matrix(call_.outputs[Grad::kDqkv]).at(first_ + t, column), rule().key_size);
  }

  /// Calls visit(head) with that head's scalars at hand, and its values in kErrors.
  template <typename Visitor>
  void for_each_value_head(Visitor visit) {
    const Matrix qkv(call_.inputs[Op::kQkv]);
    for (int64_t head = key_head_ * rule().group(); head < (key_head_ + 1) * rule().group(); ++head) {
      for (int64_t t = 0; t < count_; ++t) {
        scalars_[t].decay = std::exp(of_head(call_.inputs[Op::kLogDecay], t, head));
        scalars_[t].beta = of_head(call_.inputs[Op::kBeta], t, head);
        rows_.widen(qkv.at(first_ + t, value_column(head)), row(kErrors, t), rule().value_size);
      }
      visit(head);
    }
  }

  /// It leaves Sᵀ q in kA. In every walk, a token's change is written in the pass of the next.
  void find_errors(const float* before, float* after) {
    const int64_t size = rule().value_size;
    Range{0, size}.for_each_piece(kStripColumns, [&](Range columns) {
      Strip strip;
      for (int64_t i = 0; before != nullptr && i < rule().key_size; ++i) {
        std::copy_n(before + i * size + columns.begin, columns.size(), strip.rows()[i]);
      }
      std::array<float, kStripColumns> recalled{};
      StripStep<1, 2> step{.strip = strip.rows().data, .rows = rule().key_size, .writes = {kNothing}};
      for (int64_t t = 0; t < count_; ++t) {
        float* error = row(kErrors, t) + columns.begin;
        step.decay = scalars_[t].decay;
        step.readings = {{{row(kK, t), recalled.data()}, {row(kQ, t), row(kA, t) + columns.begin}}};
        routines().step_forward(step);
        for (int64_t j = 0; j < kStripColumns; ++j) error[j] -= recalled[j];
        step.writes = {{{row(kK, t), error, scalars_[t].beta}}};
      }
      const auto [k, error, beta] = step.writes[0];
      for (int64_t i = 0; after != nullptr && i < rule().key_size; ++i) {
        tasks_.machine.simd->f32.blend(error, beta * k[i], strip.rows()[i], 1, after + i * size + columns.begin,
                                       columns.size());
      }
    });
  }

  void find_dchanges() {
    for (int64_t column = 0; column < rule().value_size; column += kStripColumns) {
      Strip strip;
      StripStep<2, 1> step{strip.rows().data, rule().key_size, 0, {kNothing, kNothing}, {}};
      for (int64_t t = count_ - 1; t >= 0; --t) {
        const float* dy = row(kDy, t) + column;
        float* dchange = row(kDchanges, t) + column;
        step.readings = {{{row(kK, t), dchange}}};
        routines().step_back(step);
        tasks_.machine.simd->f32.blend(dchange, 1, dy, scalars_[t].overlap, dchange, kStripColumns);
        step.decay = scalars_[t].decay;
        step.writes = {{{row(kQ, t), dy, 1}, {row(kK, t), dchange, -scalars_[t].beta}}};
      }
    }
  }

  /// A strip of a, b and c.
  void find_key_terms(int64_t column) {
    Strip state;
    StripStep<1, 2> ahead{.strip = state.rows().data, .rows = rule().value_size, .writes = {kNothing}};
    for (int64_t t = 0; t < count_; ++t) {
      ahead.decay = scalars_[t].decay;
      ahead.readings = {{{row(kDy, t), row(kA, t) + column}, {row(kDchanges, t), row(kB, t) + column}}};
      routines().step_forward(ahead);
      ahead.writes = {{{row(kErrors, t), row(kK, t) + column, scalars_[t].beta}}};
    }
    Strip gradient;
    StripStep<2, 1> back{gradient.rows().data, rule().value_size, 0, {kNothing, kNothing}, {}};
    for (int64_t t = count_ - 1; t >= 0; --t) {
      back.readings = {{{row(kErrors, t), row(kC, t) + column}}};
      routines().step_back(back);
      back.decay = scalars_[t].decay;
      back.writes = {
          {{row(kDy, t), row(kQ, t) + column, 1}, {row(kDchanges, t), row(kK, t) + column, -scalars_[t].beta}}};
    }
  }

  /// Writes a value head's gradients, and adds to those of the normalized q and k.
  void gather_gradients(int64_t head) {
    const int64_t keys = rule().key_size;
    const int64_t values = rule().value_size;
    const Matrix dqkv(call_.outputs[Grad::kDqkv]);
    double dlog_decay = 0;
    for (int64_t t = count_ - 1; t >= 0; --t) {
      const float beta = scalars_[t].beta;
      const float* q = row(kQ, t);
      const float* k = row(kK, t);
      const float* a = row(kA, t);
      const float* b = row(kB, t);
      const float* c = row(kC, t);
      float* dq = row(kDq, t);
      float* dk = row(kDk, t);
      const float own = dot(row(kErrors, t), row(kDy, t), values);
#pragma omp simd
      for (int64_t i = 0; i < keys; ++i) {
        dq[i] += a[i] + beta * own * k[i];
        dk[i] += beta * (c[i] - b[i] + own * q[i]);
      }
      dlog_decay += dot(q, a, keys) - beta * (dot(k, b, keys) + dot(k, c, keys));
      of_head(call_.outputs[Grad::kDlogDecay], t, head) = t == 0 ? 0 : static_cast<float>(dlog_decay);
      of_head(call_.outputs[Grad::kDbeta], t, head) = dot(row(kErrors, t), row(kDchanges, t), values);
      rows_.narrow(row(kDchanges, t), beta, dqkv.at(first_ + t, value_column(head)), values);
    }
  }

  const Tasks& tasks_;
  const Instruction& call_;
  const RowRoutines& rows_;
  int64_t first_, count_, key_head_;
  float* arrays_;
  TokenScalars* scalars_;
};

/// A kernel that calls visit(document) for each one and each head of keys.
template <typename Visitor>
Kernel over_documents(const Tasks& tasks, Visitor visit) {
  const auto run = [=](const Instruction& call) {
    const Op& rule = tasks.rule;
    const int32_t* positions = data<int32_t>(call.inputs[Op::kPositions]);
    tasks.split.for_each_in_turn([&](int part, int64_t task) {
      const int64_t start = task / rule.key_heads * rule.length;
      const auto goes_on = [&](int64_t t) {
        return t < rule.length && (positions == nullptr || !Op::starts_document(t, positions[start + t]));
      };
      for (int64_t first = 0, end = 1; first < rule.length; first = end++) {
        while (goes_on(end)) ++end;
        visit(Document(tasks, call, part, {start + first, start + end}, task % rule.key_heads));
      }
    });
  };
  return {run, tasks.scratch.bytes()};
}

}  // namespace

Kernel prepare(const op::DeltaRule& rule, const Instruction& plan, Machine machine) {
  return over_documents({rule, plan, machine, kForwardArrays},
                        [](Document document) { document.forward(nullptr, nullptr); });
}

Kernel prepare(const op::DeltaRuleGrad& grad, const Instruction& plan, Machine machine) {
  return over_documents({grad.rule, plan, machine, kArrays}, [](Document document) { document.backward(); });
}

Kernel prepare(const op::CachedDeltaRule& cached, const Instruction& plan, Machine machine) {
  using Cached = op::CachedDeltaRule;
  const Tasks tasks(cached.rule, plan, machine, kForwardArrays);
  const auto run = [=](const Instruction& call) {
    const Op& rule = tasks.rule;
    const Floats pool{data<float>(call.inputs[Cached::kPool]), rule.state_width()};
    const int64_t width = rule.value_width() / rule.key_heads;
    tasks.split.for_each_in_turn([&](int part, int64_t task) {
      const int64_t key_head = task % rule.key_heads;
      const int64_t start = task / rule.key_heads * rule.length;
      const op::SlotUse use = slot_use<Cached>(call, task / rule.key_heads, rule.length);
      for (int64_t t = use.tokens; t < rule.length; ++t)
        Matrix(call.outputs[0]).zero(start + t, key_head * width, width);
      if (use.tokens == 0) return;
      Document(tasks, call, part, {start, start + use.tokens}, key_head)
          .forward(use.continues ? pool[use.read] : nullptr, pool[use.written]);
    });
  };
  return {run, tasks.scratch.bytes()};
}

}  // namespace whelp::cpu
