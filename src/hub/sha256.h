#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace whelp {

/// The hub's checksum, through OpenSSL's libcrypto. Like libcurl, that is loaded only when something is downloaded.
class Sha256 {
 public:
  Sha256();

  void add(std::string_view bytes);
  /// The digest, in lower-case hexadecimal.
  [[nodiscard]] std::string finish() &&;

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace whelp
