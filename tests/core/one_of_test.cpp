#include "core/one_of.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace whelp {
namespace {

using Sequence = OneOf<std::string, std::vector<int>>;

static_assert(Sequence::kKinds == 2);
static_assert(!std::is_constructible_v<Sequence, const char*>, "only the kinds themselves convert");

TEST(OneOf, StartsAsTheFirstKind) {
  const Sequence empty;
  ASSERT_TRUE(empty.is<std::string>());
  EXPECT_EQ(*empty.as<std::string>(), "");
  EXPECT_EQ(empty.as<std::vector<int>>(), nullptr);
}

TEST(OneOf, ACopyKeepsItsKindAndValue) {
  Sequence first = std::vector{1, 2, 3};
  const Sequence copy = first;
  first = std::string("a");
  const auto size = [](const auto& sequence) { return sequence.size(); };
  EXPECT_EQ(first.visit(size), 1);
  EXPECT_EQ(copy.visit(size), 3);
  EXPECT_EQ(copy.index(), 1);
}

}  // namespace
}  // namespace whelp
