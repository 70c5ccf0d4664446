#include <algorithm>
#include <initializer_list>
#include <utility>

#include "io/messages.h"
#include "text/jinja/expression_parser.h"

namespace whelp::jinja {
namespace {

using Kind = Statement::Kind;

class StatementParser {
 public:
  explicit StatementParser(ExpressionParser& input) : input_(input) {}

  // NOLINTBEGIN(misc-no-recursion): `nesting_` bounds it
  /// Stops at the name of one of these tags, or at the end if there are none.
  Block block(std::initializer_list<std::string_view> closers) {
    const Level level(nesting_, kMaxNesting);
    Block statements;
    while (input_.peek().kind != Token::Kind::end) {
      const Token& token = input_.next();
      if (token.kind == Token::Kind::begin_block) {
        if (std::ranges::any_of(closers, [&](std::string_view name) { return input_.sees(name); })) return statements;
        statements.push_back(tag());
      } else {
        const bool is_data = token.kind == Token::Kind::data;
        statements.emplace_back().expressions.push_back(is_data ? input_.constant(Value::of(token.text))
                                                                : input_.tuple());
        if (is_data) continue;
      }
      end_tag();
    }
    if (closers.size() > 0) input_.unexpected(quote(*closers.begin()));
    return statements;
  }

 private:
  Statement tag() {
    const std::string& name = input_.expect(Token::Kind::name, "the name of a tag");
    if (name == "if") return branch();
    if (name == "for") return loop();
    if (name == "set") return set();
    if (name == "macro") return macro();
    if (name == "generation") return with_function({Kind::generation}, "endgeneration");
    if (name == "filter") {
      Statement statement{Kind::filter};
      statement.expressions.push_back(filters(input_.filter(input_.node(Expression::Kind::captured))));
      return with_function(std::move(statement), "endfilter");
    }
    if (name == "break" || name == "continue") {
      if (!in_loop_) refuse("'{}' is outside a loop", name);
      return {name == "break" ? Kind::leave_loop : Kind::next_item};
    }
    if (name.starts_with("end") || name == "else" || name == "elif") refuse("{} is out of place", quote(name));
    refuse("the tag {} is not supported", quote(name));
  }

  Statement branch() {
    Statement statement{Kind::branch};
    do {
      statement.expressions.push_back(input_.tuple());
      statement.blocks.push_back(body({"endif", "elif", "else"}, in_loop_));
    } while (input_.accept("elif"));
    if (input_.accept("else")) statement.blocks.push_back(body({"endif"}, in_loop_));
    input_.next();
    return statement;
  }

  Statement loop() {
    Statement statement{Kind::loop};
    statement.expressions.push_back(input_.target());
    input_.expect("in");
    statement.expressions.push_back(input_.disjunction());
    if (input_.accept("if")) statement.expressions.push_back(input_.expression());
    if (input_.sees("recursive")) refuse("a 'recursive' loop is not supported");
    statement.blocks.push_back(body({"endfor", "else"}, true));
    if (input_.accept("else")) statement.blocks.push_back(body({"endfor"}, in_loop_));
    input_.next();
    return statement;
  }

  Statement set() {
    Statement statement{Kind::set};
    statement.expressions.push_back(input_.target());
    if (input_.accept("=")) {
      statement.expressions.push_back(input_.tuple());
      return statement;
    }
    statement.expressions.push_back(filters(input_.node(Expression::Kind::captured)));
    return with_function(std::move(statement), "endset");
  }

  Statement macro() {
    Statement statement{Kind::macro};
    statement.expressions.push_back(
        input_.node(Expression::Kind::variable, input_.expect(Token::Kind::name, "a name")));
    input_.expect("(");
    while (!input_.accept(")")) {
      if (statement.expressions.size() > 1) input_.expect(",");
      const std::string& name = input_.expect(Token::Kind::name, "a parameter");
      statement.expressions.push_back(input_.accept("=") ? input_.expression() : input_.constant({}));
      statement.expressions.back().keyword = name;
    }
    return with_function(std::move(statement), "endmacro");
  }

  /// Adds a body that no `break` or `continue` leaves.
  Statement with_function(Statement statement, std::string_view closer) {
    statement.blocks.push_back(body({closer}, false));
    input_.next();
    return statement;
  }

  Block body(std::initializer_list<std::string_view> closers, bool in_loop) {
    input_.accept(":");
    end_tag();
    const bool outside = std::exchange(in_loop_, in_loop);
    Block statements = block(closers);
    in_loop_ = outside;
    return statements;
  }
  // NOLINTEND(misc-no-recursion)

  Expression filters(Expression subject) {
    while (input_.accept("|")) subject = input_.filter(std::move(subject));
    return subject;
  }

  void end_tag() { input_.expect(Token::Kind::end_tag, "the end of the tag"); }

  ExpressionParser& input_;
  int nesting_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source, int& line) {
  ExpressionParser input(tokenize(source, line), line);
  return StatementParser(input).block({});
}

}  // namespace whelp::jinja
