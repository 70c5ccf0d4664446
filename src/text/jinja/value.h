#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text/jinja/limits.h"
#include "text/jinja/text.h"

namespace whelp::jinja {

class Value;
struct Statement;
using Items = std::vector<Value>;
/// In the order of their insertion. Of equal keys, the last counts.
using Entries = std::vector<std::pair<Value, Value>>;

/// It prints as nothing, is false and is empty. Any other use is refused.
struct Undefined {
  std::string_view name;
};
struct None {};
struct String {
  Text text;
  /// Jinja's Markup, from the filter `safe`: what is added to it gets escaped.
  bool is_markup = false;
};
struct List {
  /// A generator, as from `select`, is true even if it is empty.
  enum class Kind : uint8_t { list, tuple, generator };

  Items items;
  Kind kind;
  int depth;
};
struct Dict {
  Entries entries;
  int depth;
};
/// The one value that changes. The rendering owns it, so a cycle does not leak.
struct Namespace {
  Entries entries;
};
struct Loop {
  std::shared_ptr<const List> over;
  size_t index;
};
struct Macro {
  const Statement* definition;
  /// The serial number of the scope that it was defined in.
  size_t scope;
};
/// A global function, or a method that was named and not called.
struct Builtin {
  std::string_view name;
};

/// One of Python's values. Copies share what they hold.
class Value {
 public:
  Value() = default;
  template <typename T>
    requires std::same_as<T, Undefined> || std::same_as<T, None> || std::same_as<T, bool> || std::same_as<T, int64_t> ||
             std::same_as<T, double> || std::same_as<T, Namespace*> || std::same_as<T, Loop> ||
             std::same_as<T, Macro> || std::same_as<T, Builtin>
  Value(T simple) : data_(std::move(simple)) {}
  Value(Text text, bool is_markup = false) : data_(std::make_shared<String>(String{std::move(text), is_markup})) {}
  Value(Items items, List::Kind kind = List::Kind::list);
  Value(Entries entries);

  static Value of(std::string_view text) { return Text(std::string(text)); }
  static Value of(size_t count) { return static_cast<int64_t>(count); }

  /// Null if it is something else.
  template <typename T>
  [[nodiscard]] const T* as() const {
    if constexpr (std::same_as<T, String>) {
      return shared<String>();
    } else if constexpr (std::same_as<T, List> || std::same_as<T, Dict>) {
      return shared<const T>();
    } else {
      return std::get_if<T>(&data_);
    }
  }
  template <typename T>
  [[nodiscard]] bool is() const {
    return as<T>() != nullptr;
  }

  /// These refuse another type. A bool is an integer, and an integer a number.
  [[nodiscard]] const Text& text() const;
  [[nodiscard]] int64_t integer() const;
  [[nodiscard]] double number() const;
  /// What a `for` goes through.
  [[nodiscard]] std::shared_ptr<const List> sequence(Budget& budget) const;

  [[nodiscard]] bool is_integer() const { return is<int64_t>() || is<bool>(); }
  [[nodiscard]] bool is_number() const { return is_integer() || is<double>(); }
  [[nodiscard]] bool is_true() const;
  [[nodiscard]] bool is_nothing() const { return is<Undefined>() || is<None>(); }
  /// Python's name for its type.
  [[nodiscard]] std::string_view type() const;
  /// The steps that it takes to read it, without what its items hold.
  [[nodiscard]] size_t bulk() const;

  /// Refuses it, where something `wanted`, as in "a number", should be.
  [[noreturn]] void refuse_as(std::string_view wanted) const;

  /// A copy that does not keep a string alive, so that threads do not contend for the counts of a template's constants.
  [[nodiscard]] Value borrowed() const;
  /// Null unless this is the only value that holds its string.
  [[nodiscard]] Text* own_text();

 private:
  template <typename T>
  [[nodiscard]] const T* shared() const {
    const auto* pointer = std::get_if<std::shared_ptr<T>>(&data_);
    return pointer != nullptr ? pointer->get() : nullptr;
  }

  std::variant<Undefined, None, bool, int64_t, double, std::shared_ptr<String>, std::shared_ptr<const List>,
               std::shared_ptr<const Dict>, Namespace*, Loop, Macro, Builtin>
      data_;
};

bool equal(const Value& a, const Value& b, Budget& budget);
bool less(const Value& a, const Value& b, Budget& budget);

/// Null if there is no such key.
const Value* find(const Entries& entries, std::string_view key, Budget& budget);
const Value* find(const Entries& entries, const Value& key, Budget& budget);
/// Adds an entry, or changes it in its place.
void assign(Entries& entries, Value key, Value value, Budget& budget);

}  // namespace whelp::jinja
