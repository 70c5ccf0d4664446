#include "text/bpe/simple_tokenizers.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/bpe/byte_level.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr char32_t kCodePoints = 0x110000;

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

}  // namespace

CharacterTokenizer::CharacterTokenizer(std::span<const char32_t> characters) : spellings_(characters.size()) {
  for (size_t id = 0; id < characters.size(); ++id) {
    append_utf8(spellings_[id], characters[id]);
    if (characters[id] >= ids_.size()) ids_.resize(characters[id] + 1, -1);
    ids_[characters[id]] = static_cast<int32_t>(id);
  }
}

void CharacterTokenizer::append_tokens(std::string_view text, const EncodeOptions& /*options*/,
                                       TokenArray& tokens) const {
  tokens.reserve(std::ssize(text));
  for (size_t offset = 0; offset < text.size();) {
    const auto [code_point, length] = first_character(text.substr(offset));
    if (length == 0 || code_point >= ids_.size() || ids_[code_point] < 0) throw UnknownText(text, offset);
    tokens.push_back(ids_[code_point]);
    offset += length;
  }
}

size_t CharacterTokenizer::safe_cut(std::string_view start) const { return last_character_start(start); }

Vocabulary CharacterTokenizer::vocabulary() const {
  return {.tokens = spellings_, .kinds = std::vector(spellings_.size(), TokenKind::kNormal)};
}

json CharacterTokenizer::tokenizer_json() const { return bpe_without_merges(spellings_, nullptr, {{"type", "Fuse"}}); }

ByteTokenizer::ByteTokenizer() {
  for (int byte = 0; byte < kByteValues; ++byte) {
    all_bytes_ += static_cast<char>(byte);
    spellings_.push_back(spell_bytes({&all_bytes_.back(), 1}));
  }
}

void ByteTokenizer::append_tokens(std::string_view text, const EncodeOptions& /*options*/, TokenArray& tokens) const {
  tokens.reserve(std::ssize(text));
  for (const char byte : text) tokens.push_back(static_cast<unsigned char>(byte));
}

Vocabulary ByteTokenizer::vocabulary() const {
  // With no merges, it does not matter where a pre-tokenizer splits.
  return {.style = Vocabulary::Style::kByteLevel,
          .family = "gpt-2",
          .tokens = spellings_,
          .kinds = std::vector(spellings_.size(), TokenKind::kNormal)};
}

json ByteTokenizer::tokenizer_json() const {
  const json level{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  return bpe_without_merges(spellings_, level, level);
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
