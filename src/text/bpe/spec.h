#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/bpe/splitter.h"

// What a tokenizer.json says, reduced to the choices that the supported families differ in.

namespace whelp::bpe {

/// U+2581, which SentencePiece writes for a space.
constexpr std::string_view kMetaspace = "\xe2\x96\x81";
constexpr size_t kLongestAddedToken = 256;

constexpr const char* kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// Where words end, by the patterns that have a scanner of their own. kSpaces is before each "▁".
enum class Pattern : uint8_t { kNone, kGpt2, kLlama3, kQwen2, kSpaces };
enum class Digits : uint8_t { kKept, kRuns, kEach };
/// Which stretches between added tokens get a space in front, unless they have one.
enum class Prefix : uint8_t { kNever, kFirst, kAlways };

struct NormalizerSpec {
  bool nfc = false;
  /// "▁" goes in front, even of another.
  bool prepends = false;
  /// Spaces become "▁".
  bool marks_spaces = false;

  bool operator==(const NormalizerSpec&) const = default;
};

struct PreTokenizerSpec {
  bool byte_level = false;
  /// Spaces become "▁".
  bool marks_spaces = false;
  Prefix prefix = Prefix::kNever;
  Digits digits = Digits::kKept;
  Pattern pattern = Pattern::kNone;

  bool operator==(const PreTokenizerSpec&) const = default;
};

struct ModelSpec {
  /// By id; empty in a gap.
  std::vector<std::string> tokens;
  struct Merge {
    int32_t left;
    int32_t right;
    int32_t merged;
  };
  std::vector<Merge> merges;
  std::optional<int32_t> unknown;
  bool fuse_unknown = false;
  bool byte_fallback = false;
  /// A word that is a token needs no merges.
  bool ignore_merges = false;
};

struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool special = false;
  /// It is looked for after the normalizer, not before.
  bool normalized = false;
  bool single_word = false;
  bool left_strip = false;
  bool right_strip = false;
};

struct Spec {
  NormalizerSpec normalizer;
  PreTokenizerSpec pre_tokenizer;
  /// Any other patterns. They apply in order, after the pre-tokenizer's `digits` and before its `pattern`.
  std::vector<Splitter> splitters;
  /// The pattern of the last of those, if its matches are the words that ByteLevel then takes whole.
  std::string word_pattern;
  ModelSpec model;
  std::vector<AddedToken> added;
  /// The post-processor's.
  std::vector<int32_t> first;
  std::vector<int32_t> last;
  bool drops_first_space = false;

  [[nodiscard]] bool marks_spaces() const { return normalizer.marks_spaces || pre_tokenizer.marks_spaces; }
};

/// Refuses by name what it does not know. `source` names the file, and comes quoted.
Spec read_spec(const nlohmann::json& file, std::string_view source);

/// Likewise, of a file whose model has been read already. Its added tokens are in that model, and have their ids.
Spec read_spec(const nlohmann::json& file, std::string_view source, ModelSpec model);

/// A ByteLevel pre-tokenizer that takes the matches of `regex` for words, or without one splits as GPT-2 does.
nlohmann::json byte_level_splitting(std::string_view regex = {});
/// A byte-level tokenizer.json with no added tokens, which splits as kGpt2 or kQwen2.
nlohmann::json byte_level_json(nlohmann::json vocabulary, nlohmann::json merges, Pattern pattern);

}  // namespace whelp::bpe
