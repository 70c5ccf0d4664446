#include "server/exchange.h"

#include "console.h"
#include "server/json.h"
#include "whelp/error.h"

namespace whelp::app {
namespace {

std::string_view error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 429) return "rate_limit_error";
  return status >= 500 ? "server_error" : "invalid_request_error";
}

Reply text_or_null(const std::string& text) { return text.empty() ? Reply() : Reply(text); }

}  // namespace

Response json_response(std::string json) { return {.content_type = "application/json", .body = std::move(json)}; }

Response error_response(const HttpError& error) {
  const Reply details = {{"message", error.what()},
                         {"type", error_type(error.status)},
                         {"param", text_or_null(error.param)},
                         {"code", text_or_null(error.code)}};
  Response response = json_response(serialize(Reply{{"error", details}}));
  response.status = error.status;
  response.headers = error.headers;
  return response;
}

Response current_error_response() {
  try {
    throw;
  } catch (const HttpError& error) {
    return error_response(error);
  } catch (const InputError& error) {
    return error_response({400, spelled_for_client(error.message())});
  } catch (const Error& error) {
    print_error(error.message());
    return error_response({500, spelled_for_client(error.message())});
  } catch (const std::exception& error) {
    print_error(error.what());
    return error_response({500, error.what()});
  }
}

}  // namespace whelp::app
