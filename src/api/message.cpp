#include "whelp/message.h"

#include "text/chat/message.h"

namespace whelp {

Message parse_message(std::string_view json) {
  ChatMessage message = read_message(json);
  return {std::move(message.role), std::move(message.content), std::move(message.extra_json)};
}

}  // namespace whelp
