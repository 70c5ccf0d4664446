#pragma once

#include <vector>

#include "text/tokenizer.h"

// Tokenizers with one token for each character or byte. Hugging Face knows both as BPE with no merges.

namespace whelp {

class CharacterTokenizer final : public Tokenizer {
 public:
  /// In the order of their ids, with none twice.
  explicit CharacterTokenizer(std::span<const char32_t> characters);

  [[nodiscard]] int64_t size() const override { return std::ssize(spellings_); }
  [[nodiscard]] bool takes_any_bytes() const override { return false; }
  [[nodiscard]] size_t safe_cut(std::string_view start) const override;
  [[nodiscard]] std::string_view bytes(int32_t id) const override { return spellings_.at(id); }
  [[nodiscard]] std::string_view spelling(int32_t id) const override { return spellings_.at(id); }
  [[nodiscard]] Vocabulary vocabulary() const override;
  [[nodiscard]] nlohmann::json tokenizer_json() const override;

 private:
  void append_tokens(std::string_view text, const EncodeOptions& options, TokenArray& tokens) const override;

  std::vector<std::string> spellings_;
  /// By code point; −1 where there is none.
  std::vector<int32_t> ids_;
};

class ByteTokenizer final : public Tokenizer {
 public:
  ByteTokenizer();

  [[nodiscard]] int64_t size() const override { return std::ssize(all_bytes_); }
  [[nodiscard]] bool takes_any_bytes() const override { return true; }
  [[nodiscard]] size_t safe_cut(std::string_view start) const override { return start.size(); }
  [[nodiscard]] std::string_view bytes(int32_t id) const override { return {&all_bytes_.at(id), 1}; }
  [[nodiscard]] std::string_view spelling(int32_t id) const override { return spellings_.at(id); }
  [[nodiscard]] Vocabulary vocabulary() const override;
  [[nodiscard]] nlohmann::json tokenizer_json() const override;

 private:
  void append_tokens(std::string_view text, const EncodeOptions& options, TokenArray& tokens) const override;

  std::string all_bytes_;
  std::vector<std::string> spellings_;
};

}  // namespace whelp
