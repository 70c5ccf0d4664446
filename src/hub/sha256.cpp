#include "hub/sha256.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>

#include "core/error.h"
#include "hub/libraries.h"

namespace whelp {
namespace {

struct Crypto {
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared
// NOLINTBEGIN(bugprone-macro-parentheses): it declares the name
#define WHELP_FROM_LIBCRYPTO(name) \
  decltype(&EVP_##name) name = from_library<decltype(EVP_##name)>("libcrypto", 3, "EVP_" #name)
  // NOLINTEND(bugprone-macro-parentheses)
  WHELP_FROM_LIBCRYPTO(sha256);
  WHELP_FROM_LIBCRYPTO(MD_CTX_new);
  WHELP_FROM_LIBCRYPTO(MD_CTX_free);
  WHELP_FROM_LIBCRYPTO(DigestInit);
  WHELP_FROM_LIBCRYPTO(DigestUpdate);
  WHELP_FROM_LIBCRYPTO(DigestFinal);
#undef WHELP_FROM_LIBCRYPTO
};

const Crypto& crypto() {
  static const Crypto kCrypto;
  return kCrypto;
}

void check(bool succeeded) {
  if (!succeeded) fail("libcrypto cannot compute a SHA-256");
}

}  // namespace

Sha256::Sha256() : context_(crypto().MD_CTX_new(), crypto().MD_CTX_free) {
  check(context_ && crypto().DigestInit(context_.get(), crypto().sha256()) == 1);
}

void Sha256::add(std::string_view bytes) {
  check(crypto().DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
}

std::string Sha256::finish() && {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  check(crypto().DigestFinal(context_.get(), digest.data(), nullptr) == 1);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace whelp
