#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <exception>

#include "hub/libraries.h"
#include "io/ascii.h"

namespace whelp {
namespace {

struct Curl {
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared
// NOLINTBEGIN(bugprone-macro-parentheses): it declares the name
#define WHELP_FROM_LIBCURL(name) \
  decltype(&curl_##name) name = from_library<decltype(curl_##name)>("libcurl", 4, "curl_" #name)
  // NOLINTEND(bugprone-macro-parentheses)
  WHELP_FROM_LIBCURL(easy_init);
  WHELP_FROM_LIBCURL(easy_cleanup);
  WHELP_FROM_LIBCURL(easy_reset);
  WHELP_FROM_LIBCURL(easy_setopt);
  WHELP_FROM_LIBCURL(easy_getinfo);
  WHELP_FROM_LIBCURL(easy_perform);
  WHELP_FROM_LIBCURL(easy_strerror);
  WHELP_FROM_LIBCURL(slist_append);
  WHELP_FROM_LIBCURL(slist_free_all);
  WHELP_FROM_LIBCURL(url);
  WHELP_FROM_LIBCURL(url_set);
  WHELP_FROM_LIBCURL(url_get);
  WHELP_FROM_LIBCURL(url_cleanup);
  WHELP_FROM_LIBCURL(free);
  WHELP_FROM_LIBCURL(global_init);
#undef WHELP_FROM_LIBCURL
  CURLcode started = global_init(CURL_GLOBAL_DEFAULT);
};

const Curl& curl() {
  static const Curl kCurl;
  return kCurl;
}

/// What libcurl's callbacks share. No exception may pass through libcurl, so one waits here.
struct Transfer {
  static size_t on_header(char* bytes, size_t /*one*/, size_t count, Transfer* self) {
    return self->attempt([&] { self->read_header({bytes, count}); }) ? count : 0;
  }
  static size_t on_body(char* bytes, size_t /*one*/, size_t count, Transfer* self) {
    if (self->response.status / 100 == 2) {
      return self->attempt([&] { self->request.on_body(self->response, {bytes, count}); }) ? count : 0;
    }
    self->ignored_bytes += count;
    return self->ignored_bytes < (1 << 20) ? count : 0;
  }
  static int on_tick(Transfer* self, curl_off_t /*total*/, curl_off_t /*done*/, curl_off_t /*total_sent*/,
                     curl_off_t /*sent*/) {
    return !self->request.on_tick || self->attempt(self->request.on_tick) ? 0 : 1;
  }

  bool attempt(const auto& work) {
    try {
      if (!thrown) work();
    } catch (...) {
      thrown = std::current_exception();
    }
    return !thrown;
  }

  void read_header(std::string_view line) {
    line = line.substr(0, line.find_last_not_of(" \t\r\n") + 1);
    if (line.starts_with("HTTP/")) response = {};  // a proxy may have answered first
    long status = 0;
    curl().easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
    response.status = static_cast<int>(status);
    if (const size_t colon = line.find(':'); colon != std::string::npos) {
      const size_t start = std::min(line.find_first_not_of(" \t", colon + 1), line.size());
      response.headers[lower_case(line.substr(0, colon))] = line.substr(start);
    }
  }

  CURL* handle;
  const HttpRequest& request;
  HttpResponse response;
  size_t ignored_bytes = 0;
  std::exception_ptr thrown;
};

[[noreturn]] void fail_with(CURLcode code, const char* detail) {
  const std::string cause = *detail != '\0' ? detail : curl().easy_strerror(code);
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    throw NetworkError(cause + "; name the certificates to trust in SSL_CERT_FILE", false);
  }
  throw NetworkError(cause, code != CURLE_UNSUPPORTED_PROTOCOL && code != CURLE_URL_MALFORMAT);
}

}  // namespace

std::string_view HttpResponse::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? std::string_view(found->second) : std::string_view();
}

HttpClient::HttpClient(std::string ca_file, std::string ca_folder, std::chrono::seconds patience)
    : ca_file_(std::move(ca_file)),
      ca_folder_(std::move(ca_folder)),
      patience_(patience),
      handle_(curl().started == CURLE_OK ? curl().easy_init() : nullptr, curl().easy_cleanup) {
  if (!handle_) throw NetworkError("libcurl cannot start", false);
}

HttpResponse HttpClient::send(const HttpRequest& request) {
  CURL* handle = handle_.get();
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl().slist_free_all);
  for (const std::string& line : request.headers) headers.reset(curl().slist_append(headers.release(), line.c_str()));
  Transfer transfer{handle, request};
  std::array<char, CURL_ERROR_SIZE> detail{};
  const auto seconds = static_cast<long>(patience_.count());

  const auto set = [&](CURLoption option, auto value) { curl().easy_setopt(handle, option, value); };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_NOBODY, request.on_body ? 0L : 1L);
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_USERAGENT, "whelp");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, seconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, seconds);
  set(CURLOPT_BUFFERSIZE, 1L << 18);
  if (!ca_file_.empty()) set(CURLOPT_CAINFO, ca_file_.c_str());
  if (!ca_folder_.empty()) set(CURLOPT_CAPATH, ca_folder_.c_str());
  set(CURLOPT_ERRORBUFFER, detail.data());
  set(CURLOPT_HEADERFUNCTION, &Transfer::on_header);
  set(CURLOPT_WRITEFUNCTION, &Transfer::on_body);
  set(CURLOPT_XFERINFOFUNCTION, &Transfer::on_tick);
  for (const CURLoption option : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA}) set(option, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);

  const CURLcode code = curl().easy_perform(handle);
  const char* redirect = nullptr;
  curl().easy_getinfo(handle, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) transfer.response.redirect = redirect;
  curl().easy_reset(handle);  // it points into this frame
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);
  if (code != CURLE_OK) fail_with(code, detail.data());
  return std::move(transfer.response);
}

std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl().url(), curl().url_cleanup);
  if (!parsed || curl().url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return {};
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl().url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, void (*)(void*)> owner(text, curl().free);
    return lower_case(text != nullptr ? text : "");
  };
  return fmt::format("{}://{}:{}", part(CURLUPART_SCHEME), part(CURLUPART_HOST), part(CURLUPART_PORT));
}

}  // namespace whelp
