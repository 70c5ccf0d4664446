#include "data/tokens/fingerprint.h"

#include <fmt/format.h>

#include <algorithm>

#include "io/checksum.h"

namespace whelp {
namespace {

/// Each round is one-to-one, so texts that differ in one token never agree.
uint64_t mixed(uint64_t hash, int64_t value) {
  hash = (hash + static_cast<uint64_t>(value) + 1) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32);
}

}  // namespace

std::string fingerprint(const TokenChain& tokens, const std::function<void()>& between_blocks) {
  auto hash = static_cast<uint64_t>(tokens.size());
  tokens.scan([&](TokenSpan block) {
    if (between_blocks) between_blocks();
    uint64_t running = hash;
    for (int64_t i = 0, size = block.size(); i < size; ++i) running = mixed(running, block[i]);
    hash = running;
  });
  return fmt::format("{:016x}", hash);
}

std::string rows_fingerprint(const Prepared& rows) {
  uint64_t hash = rows.row_ends.size();
  for (const int64_t end : rows.row_ends) hash = mixed(hash, end);
  for (const int64_t bound : rows.answers) hash = mixed(hash, bound);
  return fmt::format("{:016x}", hash);
}

TokenizerMark mark_of(const Tokenizer& tokenizer, int64_t vocabulary) {
  vocabulary = std::min(vocabulary, tokenizer.size());
  std::string tokens;
  for (int32_t id = 0; id < vocabulary; ++id) {
    tokens += fmt::format("{}:{}", tokenizer.bytes(id).size(), tokenizer.bytes(id));
  }
  return {static_cast<uint32_t>(vocabulary), hash_of(tokens)};
}

}  // namespace whelp
