#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>

#include "text/tokens.h"
#include "whelp/error.h"

namespace whelp {

/// Text that a tokenizer has no token for. A caller that knows where the text came from can say so.
class UnknownText : public InputError {
 public:
  UnknownText(std::string_view text, size_t offset);

  [[nodiscard]] size_t offset() const { return offset_; }
  /// As in "'é' (U+00E9) is not in the model's vocabulary".
  [[nodiscard]] const std::string& cause() const { return cause_; }

 private:
  size_t offset_;
  std::string cause_;
};

class Tokenizer {
 public:
  Tokenizer() = default;
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  virtual ~Tokenizer() = default;

  /// Ids run from 0 to size − 1.
  [[nodiscard]] virtual int64_t size() const = 0;
  /// Whether it encodes what is not UTF-8.
  [[nodiscard]] virtual bool takes_any_bytes() const = 0;

  /// Throws UnknownText.
  [[nodiscard]] virtual TokenArray encode(std::string_view text) const = 0;
  /// What a token stands for, which may be a part of a character.
  [[nodiscard]] virtual std::string_view bytes(int32_t id) const = 0;

  /// Hugging Face's tokenizer.json.
  [[nodiscard]] virtual nlohmann::json tokenizer_json() const = 0;
};

/// A token for each character that these UTF-8 texts hold, in the order of their code points.
std::unique_ptr<Tokenizer> character_tokenizer(std::span<const std::string_view> texts);
/// A token for each byte, whose id is its value.
std::unique_ptr<Tokenizer> byte_tokenizer();

/// Writes tokenizer.json and tokenizer_config.json, each atomically.
void save_tokenizer(const std::filesystem::path& folder, const Tokenizer& tokenizer);
std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder);

}  // namespace whelp
