#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "io/messages.h"

namespace whelp::jinja {
namespace {

using Kind = Expression::Kind;

/// From the loosest to the tightest.
constexpr std::array<std::array<std::string_view, 4>, 4> kArithmetic = {
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};

void add(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxDepth) refuse("an expression is more than {} operators deep", kMaxDepth);
  parent.operands.push_back(std::move(operand));
}

template <typename... Operands>
Expression with(Expression parent, Operands... operands) {
  (add(parent, std::move(operands)), ...);
  return parent;
}

}  // namespace

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  line_ = token.line;
  return token;
}

bool ExpressionParser::sees(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!sees(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(quote(word));
}

const std::string& ExpressionParser::expect(Token::Kind kind, std::string_view wanted) {
  if (peek().kind != kind) unexpected(wanted);
  return next().text;
}

void ExpressionParser::unexpected(std::string_view wanted) const {
  line_ = peek().line;
  refuse("expected {}, but found {}", wanted, peek().kind == Token::Kind::end ? "the end" : quote(peek().text));
}

Expression ExpressionParser::node(Kind kind, std::string_view name) const {
  return {.kind = kind, .line = line_, .name = std::string(name)};
}

Expression ExpressionParser::constant(Value value) const { return {.line = line_, .constant = std::move(value)}; }

// NOLINTBEGIN(misc-no-recursion): `nesting_` bounds it
template <typename ReadItem>
void ExpressionParser::separated(std::string_view closing, const ReadItem& read_item) {
  while (!accept(closing)) {
    read_item();
    if (!accept(",")) return expect(closing);
  }
}

Expression ExpressionParser::expression() {
  const Level level(nesting_, kMaxNesting);
  Expression value = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : constant({});
    value = with(node(Kind::conditional), std::move(condition), std::move(value), std::move(otherwise));
  }
  return value;
}

Expression ExpressionParser::tuple() {
  Expression first = expression();
  if (!sees(",")) return first;
  Expression all = with(node(Kind::tuple), std::move(first));
  while (accept(",") && !sees(")") && peek().kind != Token::Kind::end_tag) add(all, expression());
  return all;
}

Expression ExpressionParser::target() {
  const Level level(nesting_, kMaxNesting);
  Expression all = node(Kind::tuple);
  do {
    if (accept("(")) {
      add(all, target());
      expect(")");
      continue;
    }
    Expression name = node(Kind::variable, expect(Token::Kind::name, "a name"));
    if (accept(".")) name = with(node(Kind::attribute, expect(Token::Kind::name, "a name")), std::move(name));
    add(all, std::move(name));
  } while (accept(","));
  return std::move(all.operands.size() == 1 ? all.operands[0] : all);
}

Expression ExpressionParser::disjunction() {
  Expression left = conjunction();
  while (accept("or")) left = with(node(Kind::disjunction), std::move(left), conjunction());
  return left;
}

Expression ExpressionParser::conjunction() {
  Expression left = negation();
  while (accept("and")) left = with(node(Kind::conjunction), std::move(left), negation());
  return left;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Level level(nesting_, kMaxNesting);
  return with(node(Kind::negation), negation());
}

Expression ExpressionParser::comparison() {
  Expression left = arithmetic(0);
  for (bool is_chain = false;; is_chain = true) {
    std::string_view name;
    for (const std::string_view each : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
      if (sees(each)) name = each;
    }
    if (sees("in", 1) && accept("not")) name = "not in";
    if (name.empty()) return left;
    next();
    if (is_chain) left.kind = Kind::chained;
    left = with(node(Kind::comparison, name), std::move(left), arithmetic(0));
  }
}

Expression ExpressionParser::arithmetic(size_t precedence) {
  if (precedence == kArithmetic.size()) return unary(true);
  Expression left = arithmetic(precedence + 1);
  while (std::ranges::any_of(kArithmetic[precedence], [&](std::string_view name) { return sees(name); })) {
    Expression operation = node(Kind::arithmetic, next().text);
    left = with(std::move(operation), std::move(left), arithmetic(precedence + 1));
  }
  return left;
}

Expression ExpressionParser::unary(bool with_filters) {
  Expression value;
  if (sees("-") || sees("+")) {
    const Level level(nesting_, kMaxNesting);
    Expression operation = node(Kind::arithmetic, next().text);
    value = with(std::move(operation), constant(int64_t{0}), unary(false));
  } else {
    value = postfix(primary());
  }
  while (with_filters && (sees("|") || sees("is"))) {
    value = next().text == "|" ? filter(std::move(value)) : test(std::move(value));
  }
  return value;
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(true);
  if (accept("false") || accept("False")) return constant(false);
  if (accept("none") || accept("None")) return constant(None{});
  if (peek().kind == Token::Kind::name) return node(Kind::variable, next().text);
  if (peek().kind == Token::Kind::number) return number();
  if (peek().kind == Token::Kind::string) {
    std::string text;
    while (peek().kind == Token::Kind::string) text += next().text;
    return constant(Value::of(text));
  }
  Expression group = node(sees("(") ? Kind::tuple : (sees("[") ? Kind::list : Kind::dict));
  if (accept("(")) {
    if (!sees(")")) group = tuple();
    expect(")");
  } else if (accept("[")) {
    separated("]", [&] { add(group, expression()); });
  } else if (accept("{")) {
    separated("}", [&] {
      add(group, expression());
      expect(":");
      add(group, expression());
    });
  } else {
    unexpected("a value");
  }
  return group;
}

Expression ExpressionParser::number() {
  const std::string& text = next().text;
  const auto read = [&](auto value) {
    if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) {
      refuse("the number {} is out of range", quote(text));
    }
    return constant(value);
  };
  return text.find_first_of(".eE") == std::string::npos ? read(int64_t{0}) : read(0.0);
}

Expression ExpressionParser::postfix(Expression object) {
  while (true) {
    if (peek(1).kind == Token::Kind::number && accept(".")) {
      object = with(node(Kind::item), std::move(object), number());
    } else if (accept(".")) {
      object = with(node(Kind::attribute, expect(Token::Kind::name, "a name")), std::move(object));
    } else if (accept("[")) {
      object = subscript(std::move(object));
    } else if (accept("(")) {
      object = with(node(Kind::call), std::move(object));
      arguments(object);
    } else {
      return object;
    }
  }
}

Expression ExpressionParser::subscript(Expression object) {
  const auto bound = [&] { return sees(":") || sees("]") ? constant(None{}) : expression(); };
  Expression result = with(node(Kind::item), std::move(object), sees(":") ? bound() : expression());
  if (accept(":")) {
    result.kind = Kind::slice;
    add(result, bound());
    add(result, accept(":") ? bound() : constant(None{}));
  }
  expect("]");
  return result;
}

Expression ExpressionParser::filter(Expression subject) {
  Expression call = with(node(Kind::filter, expect(Token::Kind::name, "a filter")), std::move(subject));
  if (accept("(")) arguments(call);
  return call;
}

Expression ExpressionParser::test(Expression subject) {
  const bool is_negated = accept("not");
  Expression call = with(node(Kind::test, expect(Token::Kind::name, "a test")), std::move(subject));
  const Token::Kind kind = peek().kind;
  if (accept("(")) {
    arguments(call);
  } else if (kind == Token::Kind::string || kind == Token::Kind::number || sees("[") || sees("{") ||
             (kind == Token::Kind::name && !sees("else") && !sees("or") && !sees("and"))) {
    add(call, postfix(primary()));
  }
  if (is_negated) return with(node(Kind::negation), std::move(call));
  return call;
}

void ExpressionParser::arguments(Expression& call) {
  separated(")", [&] {
    if (sees("*") || sees("**")) refuse("unpacking arguments with '{}' is not supported", peek().text);
    std::string keyword;
    if (peek().kind == Token::Kind::name && sees("=", 1)) {
      keyword = next().text;
      next();
    }
    add(call, expression());
    call.operands.back().keyword = std::move(keyword);
  });
}
// NOLINTEND(misc-no-recursion)

}  // namespace whelp::jinja
