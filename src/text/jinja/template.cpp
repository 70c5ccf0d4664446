#include "text/jinja/template.h"

#include <forward_list>

#include "io/messages.h"
#include "text/jinja/builtins.h"
#include "text/jinja/conversion.h"
#include "text/jinja/operators.h"

namespace whelp::jinja {
namespace {

/// One rendering.
class Evaluator {
 public:
  Evaluator(std::vector<Variable> variables, std::string_view date, Budget& budget, int& line)
      : scopes_(std::move(variables)), date_(date), budget_(budget), line_(line) {}

  Output render(const Block& block) && {
    run(block);
    return std::move(output_);
  }

 private:
  /// How a block ended.
  enum class Flow { on, leave_loop, next_item };

  // NOLINTBEGIN(misc-no-recursion): `depth_` bounds it
  Flow run(const Block& block) {
    const Level level(depth_, kMaxDepth);
    for (const Statement& statement : block) {
      budget_.spend();
      if (const Flow flow = run(statement); flow != Flow::on) return flow;
    }
    return Flow::on;
  }

  Flow run(const Statement& statement) {
    using enum Statement::Kind;
    const std::vector<Expression>& parts = statement.expressions;
    if ((statement.kind == set || statement.kind == filter) && !statement.blocks.empty()) {
      const Scopes::Entered scope(scopes_);
      captured_ = capture(statement.blocks[0]);
    }
    switch (statement.kind) {
      case print:
      case filter: write(evaluate(parts[0])); break;
      case branch: return run_branch(statement);
      case loop: return run_loop(statement);
      case set: bind(parts[0], evaluate(parts[1])); break;
      case macro: bind(parts[0], Macro{&statement, scopes_.serial()}); break;
      case generation: run_generation(statement.blocks[0]); break;
      case leave_loop: return Flow::leave_loop;
      case next_item: return Flow::next_item;
    }
    return Flow::on;
  }

  Flow run_branch(const Statement& branch) {
    size_t chosen = 0;
    while (chosen < branch.expressions.size() && !evaluate(branch.expressions[chosen]).is_true()) ++chosen;
    return chosen < branch.blocks.size() ? run(branch.blocks[chosen]) : Flow::on;
  }

  Flow run_loop(const Statement& loop) {
    const Expression& target = loop.expressions[0];
    auto list = evaluate(loop.expressions[1]).sequence(budget_);
    if (loop.expressions.size() > 2) {
      Items kept;
      for (const Value& each : list->items) {
        const Scopes::Entered scope(scopes_);
        bind(target, each);
        if (evaluate(loop.expressions[2]).is_true()) kept.push_back(each);
      }
      list = Value(std::move(kept)).sequence(budget_);
    }
    bool has_run_through = false;
    for (size_t i = 0; i < list->items.size(); ++i) {
      const Scopes::Entered scope(scopes_);
      scopes_.set("loop", Loop{list, i}, budget_);
      bind(target, list->items[i]);
      const Flow flow = run(loop.blocks[0]);
      if (flow == Flow::leave_loop) break;
      has_run_through = has_run_through || flow == Flow::on;
    }
    if (has_run_through || loop.blocks.size() == 1) return Flow::on;
    const Scopes::Entered scope(scopes_);
    return run(loop.blocks[1]);
  }

  void run_generation(const Block& block) {
    const Scopes::Entered scope(scopes_);
    const size_t begin = output_.text.size();
    run(block);
    output_.generated.emplace_back(begin, output_.text.size());
  }

  Value capture(const Block& block) {
    Output outer = std::exchange(output_, {});
    run(block);
    return std::exchange(output_, std::move(outer)).text;
  }

  void bind(const Expression& target, Value value) {
    budget_.spend();
    if (target.kind == Expression::Kind::variable) return scopes_.set(target.name, std::move(value), budget_);
    if (target.kind == Expression::Kind::attribute) {
      const Value object = evaluate(target.operands[0]);
      if (!object.is<Namespace*>()) object.refuse_as("a namespace");
      return assign((*object.as<Namespace*>())->entries, Value::of(target.name), std::move(value), budget_);
    }
    const auto list = value.sequence(budget_);
    if (list->items.size() != target.operands.size()) {
      refuse("it unpacks {} into {} names", counted(std::ssize(list->items), "value"), target.operands.size());
    }
    for (size_t i = 0; i < list->items.size(); ++i) bind(target.operands[i], list->items[i]);
  }

  Value evaluate(const Expression& expression) {
    using enum Expression::Kind;
    line_ = expression.line;
    budget_.spend_bytes(expression.name.size() + expression.keyword.size());
    const Level level(depth_, kMaxDepth);
    switch (expression.kind) {
      case constant: return expression.constant.borrowed();
      case variable: return look_up(expression.name);
      case captured: return std::exchange(captured_, {});
      case list: return evaluate_all(expression);
      case tuple: return {evaluate_all(expression), List::Kind::tuple};
      case dict: return make_dict(evaluate_all(expression));
      case call: return evaluate_call(expression);
      case comparison: return evaluate_comparison(expression).first;
      default: return evaluate_on(evaluate(expression.operands[0]), expression);
    }
  }

  /// The kinds that begin with the value of their first operand.
  Value evaluate_on(Value first, const Expression& expression) {
    using Kind = Expression::Kind;
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case Kind::attribute: return attribute(first, expression.name, budget_);
      case Kind::item: return named(item(first, evaluate(operands[1]), budget_), operands[1]);
      case Kind::slice:
        return slice(first, evaluate(operands[1]), evaluate(operands[2]), evaluate(operands[3]), budget_);
      case Kind::filter: return apply_filter(first, arguments(expression, expression.name));
      case Kind::test: return apply_test(first, arguments(expression, expression.name));
      case Kind::negation: return !first.is_true();
      case Kind::conjunction: return first.is_true() ? evaluate(operands[1]) : first;
      case Kind::disjunction: return first.is_true() ? first : evaluate(operands[1]);
      case Kind::conditional: return evaluate(operands[first.is_true() ? 1 : 2]);
      default: return calculate(expression.name, std::move(first), evaluate(operands[1]), budget_);
    }
  }

  /// Also gives the right side, with which a chain goes on.
  std::pair<bool, Value> evaluate_comparison(const Expression& expression) {
    const Level level(depth_, kMaxDepth);
    const Expression& before = expression.operands[0];
    const auto [holds, left] =
        before.kind == Expression::Kind::chained ? evaluate_comparison(before) : std::pair(true, evaluate(before));
    if (!holds) return {};
    Value right = evaluate(expression.operands[1]);
    const bool result = compare(expression.name, left, right, budget_);
    return {result, std::move(right)};
  }

  Items evaluate_all(const Expression& expression) {
    Items items;
    for (const Expression& operand : expression.operands) items.push_back(evaluate(operand));
    return items;
  }

  Call arguments(const Expression& expression, std::string_view name) {
    Call call{name, budget_};
    for (const Expression& argument : std::span(expression.operands).subspan(1)) {
      if (argument.keyword.empty()) {
        call.positional.push_back(evaluate(argument));
      } else {
        call.keywords.emplace_back(argument.keyword, evaluate(argument));
      }
    }
    line_ = expression.line;
    return call;
  }

  Value evaluate_call(const Expression& expression) {
    const Expression& callee = expression.operands[0];
    const bool is_method = callee.kind == Expression::Kind::attribute;
    const Value target = evaluate(is_method ? callee.operands[0] : callee);
    Call call = arguments(expression, callee.name);
    if (is_method) return call_method(target, call);
    if (const auto* macro = target.as<Macro>()) return call_macro(*macro, call);
    if (!target.is<Builtin>()) refuse("the function {} is not supported", quote(callee.name));
    call.name = target.as<Builtin>()->name;
    Value result = call_function(call, date_);
    if (call.name != "namespace") return result;
    return &namespaces_.emplace_front(Namespace{result.as<Dict>()->entries});
  }

  Value call_macro(const Macro& macro, const Call& call) {
    const Scopes::Entered scope(scopes_, macro.scope);
    const auto parameters = std::span(macro.definition->expressions).subspan(1);
    budget_.spend(parameters.size() * call.keywords.size());
    size_t used = 0;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const std::string& name = parameters[i].keyword;
      const bool is_given = i < call.positional.size() ||
                            std::ranges::any_of(call.keywords, [&](const auto& each) { return each.first == name; });
      used += is_given ? 1 : 0;
      scopes_.set(name, is_given ? call.get(i, name, {}) : evaluate(parameters[i]), budget_);
    }
    if (used != call.positional.size() + call.keywords.size()) {
      refuse("the macro {} has no parameter for one of its arguments", quote(call.name));
    }
    return capture(macro.definition->blocks[0]);
  }
  // NOLINTEND(misc-no-recursion)

  void write(const Value& value) { print(output_.text, value, budget_); }

  Value look_up(std::string_view name) {
    if (const Value* value = scopes_.find(name, budget_)) return *value;
    return is_function(name) ? Value(Builtin{name}) : Value(Undefined{name});
  }

  Value make_dict(Items items) {
    Entries entries;
    for (size_t i = 0; i < items.size(); i += 2) assign(entries, std::move(items[i]), std::move(items[i + 1]), budget_);
    return entries;
  }

  /// So that a refusal can tell which key was missing.
  static Value named(Value value, const Expression& key) {
    if (value.is<Undefined>() && key.constant.is<String>()) return Undefined{key.constant.text().view()};
    return value;
  }

  Scopes scopes_;
  std::string_view date_;
  Budget& budget_;
  int& line_;
  int depth_ = 0;
  Output output_;
  Value captured_;
  std::forward_list<Namespace> namespaces_;
};

/// Adds the source and the line to whatever `work` refuses.
template <typename Work>
auto at_a_line(const Phrase& source, const Work& work) {
  int line = 1;
  try {
    return work(line);
  } catch (const InputError& error) {
    refuse("the chat template of {}, line {}: {}", source, line, error);
  }
}

}  // namespace

Template::Template(std::string_view text, Phrase source)
    : source_(std::move(source)), statements_(at_a_line(source_, [&](int& line) { return parse(text, line); })) {}

Output Template::render(std::vector<Variable> variables, std::string_view date, Budget& budget) const {
  return at_a_line(source_,
                   [&](int& line) { return Evaluator(std::move(variables), date, budget, line).render(statements_); });
}

}  // namespace whelp::jinja
