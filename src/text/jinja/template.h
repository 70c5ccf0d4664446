#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/scopes.h"
#include "text/jinja/syntax.h"
#include "whelp/phrase.h"

namespace whelp::jinja {

struct Output {
  Text text;
  /// The first byte and the end of what each `generation` tag wrote, unless a macro or a filter captured it.
  std::vector<std::pair<size_t, size_t>> generated;
};

/// The part of Jinja that chat templates use, in the sandbox that transformers gives them. A refusal names the source
/// and the line.
class Template {
 public:
  Template(std::string_view text, Phrase source);

  /// Of variables with one name, the last counts. `strftime_now` prints `date`, or the present if it is empty.
  [[nodiscard]] Output render(std::vector<Variable> variables, std::string_view date, Budget& budget) const;

 private:
  Phrase source_;
  Block statements_;
};

}  // namespace whelp::jinja
