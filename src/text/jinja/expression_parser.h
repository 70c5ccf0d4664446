#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace whelp::jinja {

/// Reads tokens, and the expressions that they spell, with Jinja's precedence.
class ExpressionParser {
 public:
  ExpressionParser(std::vector<Token> tokens, int& line) : tokens_(std::move(tokens)), line_(line) {}

  [[nodiscard]] const Token& peek(size_t ahead = 0) const;
  const Token& next();
  /// Whether that token is this name or symbol.
  [[nodiscard]] bool sees(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const std::string& expect(Token::Kind kind, std::string_view wanted);
  [[noreturn]] void unexpected(std::string_view wanted) const;

  [[nodiscard]] Expression node(Expression::Kind kind, std::string_view name = {}) const;
  [[nodiscard]] Expression constant(Value value) const;

  Expression expression();
  /// An expression, or several with commas between them.
  Expression tuple();
  /// An expression that a following `if` is no part of.
  Expression disjunction();
  /// What `for` and `set` assign to: a name, several, or an attribute of a namespace.
  Expression target();
  /// Applies the filter whose name comes next.
  Expression filter(Expression subject);

 private:
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(size_t precedence);
  Expression unary(bool with_filters);
  Expression primary();
  Expression number();
  Expression postfix(Expression object);
  Expression subscript(Expression object);
  Expression test(Expression subject);
  void arguments(Expression& call);
  /// Reads up to and including the closing bracket.
  template <typename ReadItem>
  void separated(std::string_view closing, const ReadItem& read_item);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int& line_;
  int nesting_ = 0;
};

}  // namespace whelp::jinja
