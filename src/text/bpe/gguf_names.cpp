#include "text/bpe/gguf_names.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "text/bpe/byte_level.h"
#include "text/bpe/merger.h"
#include "text/unicode/utf8.h"

// GGUF holds no pattern, only the name of one that llama.cpp has built in.

namespace whelp::bpe {
namespace {

struct KnownPattern {
  std::string_view name;
  /// llama.cpp ties this to the name.
  bool ignore_merges = false;
  std::string_view regex;
};

constexpr auto kKnownPatterns = std::to_array<KnownPattern>({
    {"llama-bpe", true, kLlama3Pattern},
    {"dbrx", false, kLlama3Pattern},
    {"qwen2", false, kQwen2Pattern},
    {"qwen35", false,
     R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)"
     R"(|\s*[\r\n]+|\s+(?!\S)|\s+)"},
    {"tekken", true,
     R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
     R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
     R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
    {"gpt-4o", false,
     R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
     R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
     R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
});

/// Other names for those, and for "gpt-2" and "smollm".
constexpr auto kSynonyms = std::to_array<std::pair<std::string_view, std::string_view>>({
    // clang-format off
    {"phi-2", "gpt-2"}, {"olmo", "gpt-2"}, {"refact", "smollm"}, {"starcoder", "smollm"}, {"llama3", "llama-bpe"},
    {"llama-v3", "llama-bpe"}, {"lfm2", "llama-bpe"}, {"falcon3", "llama-bpe"}, {"smaug-bpe", "dbrx"},
    {"deepseek-r1-qwen", "qwen2"}, {"pixtral", "tekken"},
    // clang-format on
});

/// If so, ignore_merges changes nothing. Added tokens are found before words are.
bool merges_reach_every_token(const Spec& spec, std::span<const std::string> tokens) {
  Spec merging{.pre_tokenizer = spec.pre_tokenizer, .model = {{tokens.begin(), tokens.end()}, spec.model.merges}};
  const Merger merger(merging);
  for (const AddedToken& token : spec.added) merging.model.tokens[token.id].clear();
  Merger::Workspace workspace;
  return std::ranges::all_of(merging.model.tokens, [&](const std::string& token) {
    const std::string word = spelled_bytes(token).value_or("");
    return word.empty() || find_invalid_utf8(word) || merger.tokenize(word, workspace).size() == 1;
  });
}

KnownPattern pattern_of(const Spec& spec) {
  const PreTokenizerSpec& pre = spec.pre_tokenizer;
  if (pre.pattern == Pattern::kGpt2 && pre.digits != Digits::kRuns && spec.splitters.empty()) {
    return {pre.digits == Digits::kEach ? "smollm" : "gpt-2"};
  }
  if (pre.digits != Digits::kKept || spec.splitters.size() > (pre.pattern == Pattern::kNone ? 1U : 0U)) return {};
  if (pre.pattern == Pattern::kLlama3)
    return {spec.model.ignore_merges ? "llama-bpe" : "dbrx", spec.model.ignore_merges};
  if (pre.pattern == Pattern::kQwen2) return {"qwen2"};
  const auto* known = std::ranges::find(kKnownPatterns, spec.word_pattern, &KnownPattern::regex);
  return known == kKnownPatterns.end() ? KnownPattern{} : *known;
}

}  // namespace

std::string gguf_pre_tokenizer(const Spec& spec, std::span<const std::string> tokens) {
  const PreTokenizerSpec& pre = spec.pre_tokenizer;
  if (!pre.byte_level) {
    const bool splits = !spec.splitters.empty() || pre.digits != Digits::kKept || pre.pattern != Pattern::kNone;
    return spec.marks_spaces() && !splits && !spec.model.ignore_merges ? "default" : "";
  }
  const KnownPattern known = pattern_of(spec);
  if (known.name.empty() || pre.prefix != Prefix::kNever) return "";
  const bool merges_alike = known.ignore_merges == spec.model.ignore_merges || merges_reach_every_token(spec, tokens);
  return merges_alike ? std::string(known.name) : "";
}

std::optional<GgufSplitting> gguf_splitting(std::string_view name) {
  for (const auto& [synonym, usual] : kSynonyms) {
    if (name == synonym) name = usual;
  }
  if (name == "gpt-2") return GgufSplitting{byte_level_splitting()};
  if (name == "smollm") {
    const nlohmann::json digits{{"type", "Digits"}, {"individual_digits", true}};
    return GgufSplitting{
        {{"type", "Sequence"}, {"pretokenizers", nlohmann::json::array({digits, byte_level_splitting()})}}};
  }
  const auto* known = std::ranges::find(kKnownPatterns, name, &KnownPattern::name);
  if (known == kKnownPatterns.end()) return std::nullopt;
  return GgufSplitting{byte_level_splitting(known->regex), known->ignore_merges};
}

}  // namespace whelp::bpe
