#include "server/logprobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace whelp::app {
namespace {

/// JSON has no infinity, and this is what OpenAI gives in its place.
constexpr double kLeastLogProbability = -9999;

/// In a character that begins with this one.
int bytes_after(unsigned char first) {
  if (first < 0xc2 || first > 0xf4) return 0;
  return first < 0xe0 ? 1 : first < 0xf0 ? 2 : 3;
}

Reply log_probability(const TokenScore& token) {
  return std::isnan(token.log_probability) ? Reply() : Reply(std::max(token.log_probability, kLeastLogProbability));
}

/// One that is not whole characters is spelled as in "bytes:\xe2\x80", so that no two look alike.
std::string spelling(const TokenScore& token) {
  CharacterCounter characters;
  characters.add(token.bytes);
  if (characters.is_valid()) return token.bytes;
  std::string spelled = "bytes:";
  for (const char byte : token.bytes) spelled += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
  return spelled;
}

Reply chat_entry(const TokenScore& token) {
  return {{"token", spelling(token)},
          {"logprob", log_probability(token)},
          {"bytes", std::vector<unsigned char>(token.bytes.begin(), token.bytes.end())}};
}

}  // namespace

int64_t CharacterCounter::add(std::string_view bytes) {
  const int64_t first = !bytes.empty() && continues(static_cast<unsigned char>(bytes[0])) ? count_ - 1 : count_;
  for (const char letter : bytes) {
    const auto byte = static_cast<unsigned char>(letter);
    if (continues(byte)) {
      --missing_;
    } else {
      ++count_;
      broken_ = broken_ || missing_ > 0 || (byte >= 0x80 && bytes_after(byte) == 0);
      missing_ = bytes_after(byte);
    }
    // The narrower ranges keep out overlong forms, surrogates, and what lies past U+10FFFF.
    least_ = byte == 0xe0 ? 0xa0 : byte == 0xf0 ? 0x90 : 0x80;
    most_ = byte == 0xed ? 0x9f : byte == 0xf4 ? 0x8f : 0xbf;
  }
  return first;
}

std::vector<int64_t> prompt_offsets(std::string_view prompt, std::span<const ScoredToken> tokens) {
  // The tokens and the text end together, so their starts are measured from there.
  int64_t start = std::ssize(prompt);
  for (const ScoredToken& token : tokens) start -= std::ssize(token.bytes);

  const auto place = [&](int64_t byte) { return static_cast<size_t>(std::max<int64_t>(byte, 0)); };
  CharacterCounter characters;
  characters.add(prompt.substr(0, place(start)));
  std::vector<int64_t> offsets;
  for (const ScoredToken& token : tokens) {
    const int64_t end = start + std::ssize(token.bytes);
    offsets.push_back(characters.add(prompt.substr(place(start), place(end) - place(start))));
    start = end;
  }
  return offsets;
}

Reply completion_logprobs() {
  return {{"tokens", Reply::array()},
          {"token_logprobs", Reply::array()},
          {"top_logprobs", Reply::array()},
          {"text_offset", Reply::array()}};
}

void add_completion_logprob(Reply& logprobs, const ScoredToken& token, int64_t offset) {
  Reply top;  // null for the first token of a prompt
  for (const TokenScore& other : token.alternatives) top.emplace(spelling(other), log_probability(other));
  if (!std::isnan(token.log_probability)) top.emplace(spelling(token), log_probability(token));

  logprobs["tokens"].push_back(spelling(token));
  logprobs["token_logprobs"].push_back(log_probability(token));
  logprobs["top_logprobs"].push_back(std::move(top));
  logprobs["text_offset"].push_back(offset);
}

Reply chat_logprobs(std::span<const ScoredToken> tokens) {
  Reply content = Reply::array();
  for (const ScoredToken& token : tokens) {
    Reply& top = content.emplace_back(chat_entry(token))["top_logprobs"] = Reply::array();
    for (const TokenScore& other : token.alternatives) top.push_back(chat_entry(other));
  }
  return {{"content", std::move(content)}, {"refusal", nullptr}};
}

}  // namespace whelp::app
