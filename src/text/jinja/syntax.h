#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace whelp::jinja {

struct Expression {
  /// With the operands of each.
  enum class Kind : uint8_t {
    constant,
    variable,
    list,         // the items
    tuple,        // the items
    dict,         // keys and values in turn
    attribute,    // the object
    item,         // the object, the key
    slice,        // the object, start, stop, step
    call,         // what is called, the arguments
    filter,       // the subject, the arguments
    test,         // the subject, the arguments
    negation,     // one
    conjunction,  // two
    disjunction,  // two
    arithmetic,   // two
    comparison,   // two; the first may be a `chained`
    chained,      // as a comparison, which goes on: the `a < b` of `a < b < c`
    conditional,  // the condition, the value if so, the value if not
    captured,     // the output of the block that a filter applies to
  };

  Kind kind = Kind::constant;
  int line = 0;
  /// Of the tree below it.
  int height = 1;
  /// Of the variable, attribute, filter, test or operator.
  std::string name;
  Value constant;
  std::vector<Expression> operands;
  /// The name that it is passed by, if it is such an argument.
  std::string keyword;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  /// With the parts of each.
  enum class Kind : uint8_t {
    print,       // an expression
    branch,      // conditions, a block for each, and perhaps one more for `else`
    loop,        // the target, the sequence, perhaps a condition; the body, perhaps the block of `else`
    set,         // the target, the value; perhaps a block to capture
    filter,      // an expression; a block to capture
    macro,       // the name, then each parameter's default under its keyword; the body
    generation,  // the body
    leave_loop,
    next_item,
  };

  Kind kind = Kind::print;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

/// `line` follows the progress, so that it tells where a refusal arose.
Block parse(std::string_view source, int& line);

}  // namespace whelp::jinja
