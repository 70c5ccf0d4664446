#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

namespace whelp {

/// An immutable value of one of many types. It stands in for std::variant, whose copy, move and destructor each compile
/// a visit of every type: with eighty types, that takes seconds in each file.
template <typename First, typename... Others>
class OneOf {
  template <typename Kind>
  static constexpr bool kHas = std::is_same_v<Kind, First> || (std::is_same_v<Kind, Others> || ...);

 public:
  static constexpr size_t kKinds = 1 + sizeof...(Others);

  OneOf() : OneOf(First{}) {}

  template <typename Kind>
    requires kHas<Kind>
  OneOf(Kind kind) : index_(index_of<Kind>()), value_(std::make_shared<Kind>(std::move(kind))) {}

  [[nodiscard]] size_t index() const { return index_; }

  template <typename Kind>
  [[nodiscard]] bool is() const {
    return index_ == index_of<Kind>();
  }

  /// Null if it is of another kind.
  template <typename Kind>
  [[nodiscard]] const Kind* as() const {
    return is<Kind>() ? static_cast<const Kind*>(value_.get()) : nullptr;
  }

  /// The visitor must return the same type for every kind.
  template <typename Visitor>
  decltype(auto) visit(const Visitor& visitor) const {
    static constexpr std::array kCalls{&call<First, Visitor>, &call<Others, Visitor>...};
    return kCalls[index_](visitor, value_.get());
  }

 private:
  template <typename Kind>
  static constexpr size_t index_of() {
    static_assert(kHas<Kind>);
    constexpr std::array kMatches{std::is_same_v<Kind, First>, std::is_same_v<Kind, Others>...};
    size_t index = 0;
    while (!kMatches[index]) ++index;
    return index;
  }

  template <typename Kind, typename Visitor>
  static std::invoke_result_t<const Visitor&, const First&> call(const Visitor& visitor, const void* value) {
    return visitor(*static_cast<const Kind*>(value));
  }

  size_t index_;
  std::shared_ptr<const void> value_;
};

}  // namespace whelp
