#include "hub/sha256.h"

#include <gtest/gtest.h>

namespace whelp {
namespace {

std::string digest_of(std::string_view bytes, size_t piece) {
  Sha256 digest;
  for (size_t at = 0; at < bytes.size(); at += piece) digest.add(bytes.substr(at, piece));
  return std::move(digest).finish();
}

TEST(Sha256, GivesTheStandardsDigestsInPiecesOfAnySize) {
  for (const size_t piece : {1, 63, 64, 1000}) {
    EXPECT_EQ(digest_of("", piece), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    EXPECT_EQ(digest_of("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq", piece),
              "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
    EXPECT_EQ(digest_of(std::string(1'000'000, 'a'), piece),
              "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
  }
}

}  // namespace
}  // namespace whelp
