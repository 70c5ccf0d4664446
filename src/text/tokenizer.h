#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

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

struct EncodeOptions {
  /// Text that spells a special token is that token. Otherwise it stays text.
  bool special_tokens = true;
  /// Adds TokenRoles::first and last, as Hugging Face's add_special_tokens does. A chat template writes its own.
  bool framed = false;
  /// The text goes on from a safe_cut, so nothing is put in front of it.
  bool continues = false;
  /// For a long text; 0 for every core.
  int threads = 0;
  /// The special tokens that even a literal span may spell, in order.
  std::span<const int32_t> ordinary_tokens;
};

struct TextSpan {
  std::string_view text;
  /// No special token comes from it, even in part, but for EncodeOptions::ordinary_tokens.
  bool literal = false;
};

struct Encoding {
  std::vector<int32_t> ids;
  /// Where each token starts, in bytes of the spans laid end to end. They never fall.
  std::vector<size_t> offsets;
};

struct TokenRoles {
  std::optional<int32_t> begin;
  /// Every token that ends a text or a turn. The first is the tokenizer's eos_token, if it names one.
  std::vector<int32_t> ends;
  /// It may be one of `ends`.
  std::optional<int32_t> padding;
  std::optional<int32_t> unknown;
  /// What the post-processor puts before and after a text.
  std::vector<int32_t> first;
  std::vector<int32_t> last;
};

/// What a model's folder says about its tokenizer, beyond how to split text.
struct TokenizerInfo {
  TokenRoles roles;
  std::optional<std::string> chat_template;
  /// By name, the contents of the files that save_tokenizer writes beside tokenizer.json.
  std::map<std::string, std::string> files;
};

/// kAdded is matched in text as a whole, but is not special. kUnused fills a gap between ids.
enum class TokenKind : uint8_t { kNormal, kUnknown, kSpecial, kAdded, kUnused, kByte };

/// A tokenizer as other programs' formats describe one.
struct Vocabulary {
  enum class Style : uint8_t { kCharacters, kByteLevel, kSentencePiece };

  Style style = Style::kCharacters;
  /// GGUF's name for the pre-tokenizer, such as "gpt-2", or "default" for SentencePiece. Empty if llama.cpp has none
  /// that splits as this one does.
  std::string family;
  /// A space is put in front of a text.
  bool prefix_space = false;
  /// By id, as Tokenizer::spelling gives them.
  std::vector<std::string> tokens;
  std::vector<TokenKind> kinds;
  /// The ids of each merge's two sides; earlier merges apply first.
  std::vector<std::pair<int32_t, int32_t>> merges;
  /// The added tokens that take the white space after them.
  std::vector<int32_t> right_stripping;
};

/// Threads may share one.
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
  [[nodiscard]] TokenArray encode(std::string_view text, const EncodeOptions& options = {}) const;
  /// Encodes the spans as one text, so a token may cross from one into the next. Throws UnknownText.
  [[nodiscard]] Encoding encode_spans(std::span<const TextSpan> spans, const EncodeOptions& options = {}) const;
  /// A late offset at which a text that starts so can be cut, whatever follows: the two sides, the second encoded with
  /// `continues`, give the tokens of the whole. 0 if there is none.
  [[nodiscard]] virtual size_t safe_cut(std::string_view start) const = 0;

  /// How many bytes of UTF-8 text no token spells. Encoding drops them or gives the unknown token, as in Hugging Face.
  [[nodiscard]] virtual int64_t lost_bytes(std::string_view /*text*/) const { return 0; }

  /// What a token stands for, which may be a part of a character. See also Detokenizer.
  [[nodiscard]] virtual std::string_view bytes(int32_t id) const = 0;
  /// Whether decoding drops the space that a text starts with, as SentencePiece does.
  [[nodiscard]] virtual bool drops_first_space() const { return false; }
  /// As tokenizer.json writes it, and as a chat template knows it: "Ġthe", "<0x0A>" or "</s>".
  [[nodiscard]] virtual std::string_view spelling(int32_t id) const = 0;
  [[nodiscard]] virtual bool is_special(int32_t /*id*/) const { return false; }

  [[nodiscard]] const TokenRoles& roles() const { return info_.roles; }
  [[nodiscard]] const std::optional<std::string>& chat_template() const { return info_.chat_template; }
  [[nodiscard]] const TokenizerInfo& info() const { return info_; }
  void set_info(TokenizerInfo info) { info_ = std::move(info); }

  [[nodiscard]] virtual Vocabulary vocabulary() const = 0;
  /// Hugging Face's tokenizer.json.
  [[nodiscard]] virtual nlohmann::json tokenizer_json() const = 0;

 protected:
  /// Offsets in a text, from the first to one past the last.
  using Range = std::pair<size_t, size_t>;

 private:
  // These leave `framed` to their callers.
  virtual void append_tokens(std::string_view text, const EncodeOptions& options, TokenArray& tokens) const = 0;
  /// `literals` are in order. The default suits a tokenizer whose tokens spell the text and are never special.
  virtual void append_located(std::string_view text, std::span<const Range> literals, const EncodeOptions& options,
                              Encoding& encoding) const;

  TokenizerInfo info_;
};

/// Says what Tokenizer::lost_bytes has counted.
std::string lost_bytes_notice(int64_t count);

/// A token for each character that these UTF-8 texts hold, in the order of their code points.
std::unique_ptr<Tokenizer> character_tokenizer(std::span<const std::string_view> texts);
/// A token for each byte, whose id is its value.
std::unique_ptr<Tokenizer> byte_tokenizer();

constexpr int64_t kMinLearnedTokens = 257;
constexpr int64_t kMaxLearnedTokens = int64_t{1} << 20;
/// Learns a byte-level BPE of `size` tokens, or fewer if the UTF-8 texts run out of pairs that occur twice. The last is
/// "<|endoftext|>". The same texts give the same tokens. Throws UnknownText.
std::unique_ptr<Tokenizer> learn_tokenizer(std::span<const std::string_view> texts, int64_t size);

/// Writes tokenizer.json, tokenizer_config.json and what else the tokenizer was loaded with, each atomically.
void save_tokenizer(const std::filesystem::path& folder, const Tokenizer& tokenizer);
/// transformers' tokenizer class for a model_type, or nothing. It matters only to a vocab.json whose settings name
/// none.
using TokenizerClassOf = std::function<std::string_view(std::string_view model_type)>;
std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder, const TokenizerClassOf& class_of = {});

}  // namespace whelp
