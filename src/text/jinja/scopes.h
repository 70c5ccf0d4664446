#pragma once

#include <algorithm>
#include <vector>

#include "text/jinja/value.h"

namespace whelp::jinja {

struct Variable {
  std::string_view name;
  Value value;
};

/// The variables of a rendering, on one stack: only the innermost scope is ever assigned to.
class Scopes {
 public:
  explicit Scopes(std::vector<Variable> globals) : variables_(std::move(globals)) {}

  /// A new innermost scope, while it lives.
  class Entered {
   public:
    explicit Entered(Scopes& scopes) : Entered(scopes, scopes.serial()) {}
    /// It sees the scope with this serial number and those around it, as a macro does.
    Entered(Scopes& scopes, size_t around) : scopes_(scopes) {
      auto& frames = scopes.frames_;
      const auto parent = std::ranges::lower_bound(frames, around, {}, &Frame::serial);
      if (parent == frames.end() || parent->serial != around) refuse("a macro is called after its block has ended");
      frames.push_back({++scopes.serials_, scopes.variables_.size(), static_cast<size_t>(parent - frames.begin())});
    }
    Entered(const Entered&) = delete;
    Entered& operator=(const Entered&) = delete;
    ~Entered() {
      while (scopes_.variables_.size() > scopes_.frames_.back().first) scopes_.variables_.pop_back();
      scopes_.frames_.pop_back();
    }

   private:
    Scopes& scopes_;
  };

  [[nodiscard]] size_t serial() const { return frames_.back().serial; }

  /// Null if there is none.
  const Value* find(std::string_view name, Budget& budget) {
    for (size_t frame = frames_.size() - 1;; frame = frames_[frame].parent) {
      if (const Value* value = find_in(frame, name, budget); value != nullptr || frame == 0) return value;
    }
  }

  void set(std::string_view name, Value value, Budget& budget) {
    if (Value* old = find_in(frames_.size() - 1, name, budget)) {
      *old = std::move(value);
    } else {
      variables_.push_back({name, std::move(value)});
    }
  }

 private:
  struct Frame {
    size_t serial;
    size_t first;
    size_t parent;
  };

  Value* find_in(size_t frame, std::string_view name, Budget& budget) {
    const size_t first = frames_[frame].first;
    size_t place = frame + 1 < frames_.size() ? frames_[frame + 1].first : variables_.size();
    budget.spend((place - first) * Budget::steps_for(name.size()) / 16);
    while (place > first) {
      if (variables_[--place].name == name) return &variables_[place].value;
    }
    return nullptr;
  }

  std::vector<Variable> variables_;
  std::vector<Frame> frames_{{0, 0, 0}};
  size_t serials_ = 0;
};

}  // namespace whelp::jinja
