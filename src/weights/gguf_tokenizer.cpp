#include "weights/gguf_tokenizer.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "text/bpe/byte_level.h"
#include "text/files/gguf_vocabulary.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

using Style = Vocabulary::Style;

Phrase advice() { return phrase("{} keeps the tokenizer as it is", option("format", "hf")); }

int32_t type_code(TokenKind kind) {
  return static_cast<int32_t>(std::ranges::find(kGgufTokenKinds, kind) - kGgufTokenKinds.begin()) + 1;
}

bool is_single_characters(const Vocabulary& vocabulary) {
  return vocabulary.style == Style::kCharacters && std::ranges::all_of(vocabulary.tokens, [](std::string_view token) {
           return token.empty() || first_character(token).length == token.size();
         });
}

/// RWKV's vocabularies write bytes as Python does.
std::string escaped(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    const auto value = static_cast<unsigned char>(byte);
    text += value < ' ' || value > '~' || byte == '\\' ? fmt::format("\\x{:02x}", value) : std::string(1, byte);
  }
  return text;
}

/// llama.cpp counts the embedding's rows by the tokens, and aborts if two of them are spelled alike.
void fill_gaps(Vocabulary& vocabulary, int64_t rows) {
  if (std::ssize(vocabulary.tokens) > rows) fail("{} tokens do not fit in {} rows", vocabulary.tokens.size(), rows);
  vocabulary.tokens.resize(rows);
  vocabulary.kinds.resize(rows, TokenKind::kUnused);
  std::unordered_set<std::string_view> taken;
  for (int64_t id = 0; id < rows; ++id) {
    if (vocabulary.kinds[id] != TokenKind::kUnused && !taken.insert(vocabulary.tokens[id]).second) {
      refuse("two tokens are spelled {}, which GGUF does not allow; {}", quote(vocabulary.tokens[id]), advice());
    }
  }
  for (int64_t id = 0; id < rows; ++id) {
    if (vocabulary.kinds[id] != TokenKind::kUnused) continue;
    vocabulary.tokens[id] = fmt::format("[PAD{}]", id);
    while (taken.contains(vocabulary.tokens[id])) vocabulary.tokens[id] += '_';
  }
}

void add_byte_level(GgufMetadata& metadata, const Vocabulary& vocabulary) {
  if (vocabulary.prefix_space) refuse("llama.cpp cannot put a space before the text of a byte-level BPE; {}", advice());
  std::vector<std::string> merges;
  merges.reserve(vocabulary.merges.size());
  for (const auto& [left, right] : vocabulary.merges) {
    merges.push_back(fmt::format("{} {}", vocabulary.tokens[left], vocabulary.tokens[right]));
  }
  metadata.add_text("tokenizer.ggml.model", "gpt2");
  metadata.add_text("tokenizer.ggml.pre", vocabulary.family);
  metadata.add_texts("tokenizer.ggml.merges", merges);
}

/// llama.cpp joins the two neighbours that spell the token with the highest score, so scores fall with the rank of a
/// token's first merge.
std::vector<float> merge_scores(const Vocabulary& vocabulary) {
  std::unordered_map<std::string_view, size_t> ids;
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) ids.emplace(vocabulary.tokens[id], id);
  std::vector<float> scores(vocabulary.tokens.size(), -static_cast<float>(vocabulary.merges.size()));
  for (int64_t rank = std::ssize(vocabulary.merges) - 1; rank >= 0; --rank) {
    const auto [left, right] = vocabulary.merges[rank];
    const auto merged = ids.find(vocabulary.tokens[left] + vocabulary.tokens[right]);
    if (merged != ids.end()) scores[merged->second] = static_cast<float>(-rank);
  }
  return scores;
}

/// llama.cpp prints an added token as it is spelled. Gemma's runs of spaces are added, but come from merges too.
void unmark_added_spaces(Vocabulary& vocabulary) {
  std::unordered_set<std::string> merged;
  for (const auto& [left, right] : vocabulary.merges) merged.insert(vocabulary.tokens[left] + vocabulary.tokens[right]);
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const std::string& token = vocabulary.tokens[id];
    if (vocabulary.kinds[id] == TokenKind::kAdded && token.find("▁") != std::string::npos && merged.contains(token)) {
      vocabulary.kinds[id] = TokenKind::kNormal;
    }
  }
}

void add_sentence_piece(GgufMetadata& metadata, const Vocabulary& vocabulary) {
  metadata.add_text("tokenizer.ggml.model", "llama");
  metadata.add_text("tokenizer.ggml.pre", vocabulary.family);
  metadata.add_floats("tokenizer.ggml.scores", merge_scores(vocabulary));
  metadata.add_flag("tokenizer.ggml.add_space_prefix", vocabulary.prefix_space);
}

/// See kPlainInPhi3.
bool strips_as_phi3(const Vocabulary& vocabulary) {
  size_t plain = 0;
  for (int32_t id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const TokenKind kind = vocabulary.kinds[id];
    if (kind != TokenKind::kSpecial && kind != TokenKind::kAdded && kind != TokenKind::kUnknown) continue;
    const bool is_plain = std::ranges::count(kPlainInPhi3, vocabulary.tokens[id]) > 0;
    if (is_plain == (std::ranges::count(vocabulary.right_stripping, id) > 0)) return false;
    plain += is_plain ? 1 : 0;
  }
  return plain == kPlainInPhi3.size() && std::ranges::count(vocabulary.tokens, "</s>") > 0;
}

/// Given no EOS token, llama.cpp's BPEs stop at an id of their own choosing. No UTF-8 text holds the byte 0xFF.
std::vector<int32_t> stand_in_ends(const Vocabulary& vocabulary) {
  if (vocabulary.style == Style::kCharacters) return {};
  const std::string spelling = vocabulary.style == Style::kByteLevel ? spell_bytes("\xff") : "<0xFF>";
  const auto found = std::ranges::find(vocabulary.tokens, spelling);
  if (found == vocabulary.tokens.end()) {
    refuse("llama.cpp needs an EOS token, and this tokenizer has none; name one as eos_token in tokenizer_config.json");
  }
  return {static_cast<int32_t>(found - vocabulary.tokens.begin())};
}

void add_ends(GgufMetadata& metadata, const Vocabulary& vocabulary, std::span<const int32_t> ends,
              const NoticeCallback& on_notice) {
  size_t used = 0;
  for (const int32_t id : ends) {
    const std::string_view spelling = vocabulary.tokens.at(id);
    if (used > 0 && std::ranges::find(kGgufKnownEnds, spelling) != kGgufKnownEnds.end()) continue;
    if (used < kGgufEndKeys.size()) {
      metadata.add_count(kGgufEndKeys[used++], id);
    } else {
      notify(on_notice, "GGUF has room for {} EOS tokens, so llama.cpp will not stop at {}", used, quote(spelling));
    }
  }
}

void add_roles(GgufMetadata& metadata, const Vocabulary& vocabulary, const TokenRoles& roles,
               const NoticeCallback& on_notice) {
  const std::vector<int32_t> ends = roles.ends.empty() ? stand_in_ends(vocabulary) : roles.ends;
  const bool closes_with_end = roles.last.size() == 1 && !ends.empty() && roles.last[0] == ends[0];
  if (roles.first.size() > 1 || !(roles.last.empty() || closes_with_end)) {
    refuse("llama.cpp can put only one token before a text, and only the EOS token after it; {}", advice());
  }
  std::optional<int32_t> begin = roles.first.empty() ? roles.begin : roles.first[0];
  if (!begin && !ends.empty()) begin = ends[0];

  if (begin) metadata.add_count("tokenizer.ggml.bos_token_id", *begin);
  add_ends(metadata, vocabulary, ends, on_notice);
  if (roles.padding) metadata.add_count("tokenizer.ggml.padding_token_id", *roles.padding);
  if (roles.unknown) metadata.add_count("tokenizer.ggml.unknown_token_id", *roles.unknown);
  metadata.add_flag("tokenizer.ggml.add_bos_token", !roles.first.empty());
  metadata.add_flag("tokenizer.ggml.add_eos_token", closes_with_end);
}

}  // namespace

void add_gguf_tokenizer(GgufMetadata& metadata, Vocabulary vocabulary, const TokenizerInfo& info, int64_t rows,
                        const NoticeCallback& on_notice) {
  const bool characters = is_single_characters(vocabulary);
  fill_gaps(vocabulary, rows);
  if (characters) {
    // This kind takes the longest token that matches, and unlike the BPEs it can do without an EOS token.
    metadata.add_text("tokenizer.ggml.model", "rwkv");
    for (std::string& token : vocabulary.tokens) token = escaped(token);
  } else if (vocabulary.family.empty()) {
    refuse("this tokenizer splits or merges text unlike any that llama.cpp has, which would give other tokens; {}",
           advice());
  } else if (vocabulary.style == Style::kByteLevel) {
    add_byte_level(metadata, vocabulary);
  } else {
    unmark_added_spaces(vocabulary);
    add_sentence_piece(metadata, vocabulary);
  }

  if (strips_as_phi3(vocabulary)) metadata.add_text("general.name", "phi3");

  std::vector<int32_t> types(rows);
  std::ranges::transform(vocabulary.kinds, types.begin(), type_code);
  metadata.add_texts("tokenizer.ggml.tokens", vocabulary.tokens);
  metadata.add_integers("tokenizer.ggml.token_type", types);
  add_roles(metadata, vocabulary, info.roles, on_notice);
  if (info.chat_template) metadata.add_text("tokenizer.chat_template", *info.chat_template);
}

}  // namespace whelp
