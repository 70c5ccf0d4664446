#include "text/simple_tokenizers.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/utf8.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr char32_t kCodePoints = 0x110000;
constexpr int kByteValues = 256;

json bpe_without_merges(std::span<const std::string> spellings, const json& pre_tokenizer, const json& decoder) {
  json vocabulary = json::object();
  for (size_t id = 0; id < spellings.size(); ++id) vocabulary[spellings[id]] = id;
  return {{"version", "1.0"},
          {"added_tokens", json::array()},
          {"normalizer", nullptr},
          {"pre_tokenizer", pre_tokenizer},
          {"post_processor", nullptr},
          {"decoder", decoder},
          {"model", {{"type", "BPE"}, {"vocab", std::move(vocabulary)}, {"merges", json::array()}}}};
}

/// GPT-2's way to write bytes as visible characters: those visible in Latin-1 as they are, the rest from U+0100 on.
std::vector<std::string> byte_spellings() {
  std::vector<std::string> spellings(kByteValues);
  char32_t stand_in = 0x100;
  for (char32_t byte = 0; byte < kByteValues; ++byte) {
    const bool visible = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    append_utf8(spellings[byte], visible ? byte : stand_in++);
  }
  return spellings;
}

}  // namespace

CharacterTokenizer::CharacterTokenizer(std::span<const char32_t> characters) : spellings_(characters.size()) {
  for (size_t id = 0; id < characters.size(); ++id) {
    append_utf8(spellings_[id], characters[id]);
    if (characters[id] >= ids_.size()) ids_.resize(characters[id] + 1, -1);
    ids_[characters[id]] = static_cast<int32_t>(id);
  }
}

TokenArray CharacterTokenizer::encode(std::string_view text) const {
  TokenArray tokens(size());
  tokens.reserve(std::ssize(text));
  for (size_t offset = 0; offset < text.size();) {
    const auto [code_point, length] = first_character(text.substr(offset));
    if (length == 0 || code_point >= ids_.size() || ids_[code_point] < 0) throw UnknownText(text, offset);
    tokens.push_back(ids_[code_point]);
    offset += length;
  }
  return tokens;
}

json CharacterTokenizer::tokenizer_json() const { return bpe_without_merges(spellings_, nullptr, {{"type", "Fuse"}}); }

ByteTokenizer::ByteTokenizer() {
  for (int byte = 0; byte < kByteValues; ++byte) all_bytes_ += static_cast<char>(byte);
}

TokenArray ByteTokenizer::encode(std::string_view text) const {
  TokenArray tokens(size());
  tokens.reserve(std::ssize(text));
  for (const char byte : text) tokens.push_back(static_cast<unsigned char>(byte));
  return tokens;
}

json ByteTokenizer::tokenizer_json() const {
  const json level{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  return bpe_without_merges(byte_spellings(), level, level);
}

std::unique_ptr<Tokenizer> character_tokenizer(std::span<const std::string_view> texts) {
  std::vector<uint8_t> seen(kCodePoints);
  for (const std::string_view text : texts) {
    for (size_t offset = 0; offset < text.size();) {
      const auto [code_point, length] = first_character(text.substr(offset));
      if (length == 0) throw UnknownText(text, offset);
      seen[code_point] = 1;
      offset += length;
    }
  }
  std::vector<char32_t> characters;
  for (char32_t code_point = 0; code_point < kCodePoints; ++code_point) {
    if (seen[code_point] != 0) characters.push_back(code_point);
  }
  if (characters.empty()) refuse("there is no text to take a vocabulary from");
  return std::make_unique<CharacterTokenizer>(characters);
}

std::unique_ptr<Tokenizer> byte_tokenizer() { return std::make_unique<ByteTokenizer>(); }

}  // namespace whelp
