#pragma once

#include <cstddef>
#include <cstdint>

#include "core/error.h"

// A template comes with a model, from anyone, so all that it can make whelp do is bounded.

namespace whelp::jinja {

constexpr size_t kMaxTemplateBytes = size_t{1} << 20;
/// Of any string, and of the output.
constexpr size_t kMaxTextBytes = size_t{64} << 20;
/// Of blocks and brackets within one another, and of lists and dicts.
constexpr int kMaxNesting = 64;
/// Of blocks, operators and macro calls together.
constexpr int kMaxDepth = 256;

/// The work that one rendering may still do. Making or reading an item, or 16 bytes, is a step, so it bounds memory
/// too.
class Budget {
 public:
  /// Longer conversations get more, in proportion to the steps that it takes to read them.
  explicit Budget(size_t input_steps) : limit_(2'000'000 + 128 * input_steps), left_(limit_) {}

  static constexpr size_t steps_for(size_t bytes) { return 1 + bytes / 16; }

  void spend(size_t steps = 1) {
    if (steps > left_) refuse("it takes more than {} steps", limit_);
    left_ -= steps;
  }
  void spend_bytes(size_t bytes) { spend(steps_for(bytes)); }
  /// A search may compare most of the needle at each place.
  void spend_search(size_t haystack, size_t needle) { spend_bytes(haystack * (1 + needle / 64)); }

 private:
  size_t limit_;
  size_t left_;
};

/// Counts one level of a recursion while it lives.
class Level {
 public:
  Level(int& depth, int limit) : depth_(depth) {
    if (depth_ == limit) refuse("it is nested more than {} levels deep", limit);
    ++depth_;
  }
  Level(const Level&) = delete;
  Level& operator=(const Level&) = delete;
  ~Level() { --depth_; }

 private:
  int& depth_;
};

}  // namespace whelp::jinja
