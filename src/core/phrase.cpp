#include "core/phrase.h"

#include <string_view>

#include "whelp/error.h"

namespace whelp {

Phrase message_of(const std::exception& error) {
  const auto* own = dynamic_cast<const Error*>(&error);
  return own != nullptr ? own->message() : error.what();
}

Phrase detail::Draft::finish() const {
  const std::string_view all(text.data(), text.size());
  Phrase result;
  size_t done = 0;
  for (const auto& [offset, insert] : inserts) {
    result += all.substr(done, offset - done);
    result += insert;
    done = offset;
  }
  result += all.substr(done);
  return result;
}

}  // namespace whelp
