#pragma once

#include <mutex>

#include "text/bpe/pipeline.h"
#include "text/tokenizer.h"

namespace whelp::bpe {

/// Byte-level and SentencePiece-style BPE.
class BpeTokenizer final : public Tokenizer {
 public:
  /// `file` is the text of the tokenizer.json that `spec` was read from. It may lack "vocab" and "merges".
  BpeTokenizer(Spec spec, std::string file);

  [[nodiscard]] int64_t size() const override { return std::ssize(spellings_); }
  [[nodiscard]] bool takes_any_bytes() const override { return false; }
  [[nodiscard]] size_t safe_cut(std::string_view start) const override {
    return pipeline_.last_cut(start, 0, start.size());
  }
  [[nodiscard]] int64_t lost_bytes(std::string_view text) const override { return pipeline_.lost_bytes(text); }
  [[nodiscard]] std::string_view bytes(int32_t id) const override { return bytes_.at(id); }
  [[nodiscard]] bool drops_first_space() const override { return spec_.drops_first_space; }
  [[nodiscard]] std::string_view spelling(int32_t id) const override { return spellings_.at(id); }
  [[nodiscard]] bool is_special(int32_t id) const override { return kinds_.at(id) == TokenKind::kSpecial; }
  [[nodiscard]] Vocabulary vocabulary() const override;
  [[nodiscard]] nlohmann::json tokenizer_json() const override;

 private:
  void append_tokens(std::string_view text, const EncodeOptions& options, TokenArray& tokens) const override;
  void append_located(std::string_view text, std::span<const Range> literals, const EncodeOptions& options,
                      Encoding& encoding) const override;
  void run(const Pipeline::Request& request, Encoding& encoding) const;

  Pipeline pipeline_;
  /// Its model's tokens have moved to `spellings_`.
  Spec spec_;
  std::string file_;
  std::vector<std::string> spellings_;
  std::vector<std::string> bytes_;
  std::vector<TokenKind> kinds_;

  /// Kept between calls for the words that they remember.
  mutable std::vector<Merger::Workspace> idle_workspaces_;
  mutable std::mutex mutex_;
};

}  // namespace whelp::bpe
