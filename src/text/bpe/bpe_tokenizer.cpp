#include "text/bpe/bpe_tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/tasks.h"
#include "text/bpe/byte_level.h"
#include "text/bpe/gguf_names.h"
#include "text/unicode/utf8.h"

namespace whelp::bpe {
namespace {

/// What a thread takes at a time.
constexpr size_t kPartBytes = 1 << 16;

std::string decoded(const std::string& spelling, const Spec& spec) {
  if (spec.pre_tokenizer.byte_level) return spelled_bytes(spelling).value_or(spelling);
  if (!spec.marks_spaces()) return spelling;
  std::string text;
  for (size_t at = 0; at < spelling.size();) {
    const bool space = std::string_view(spelling).substr(at).starts_with(kMetaspace);
    text += space ? ' ' : spelling[at];
    at += space ? kMetaspace.size() : 1;
  }
  return text;
}

}  // namespace

BpeTokenizer::BpeTokenizer(Spec spec, std::string file)
    : pipeline_(spec), spec_(std::move(spec)), file_(std::move(file)), spellings_(std::move(spec_.model.tokens)) {
  for (const std::string& spelling : spellings_) {
    const auto byte = spec_.model.byte_fallback ? fallback_byte(spelling) : std::nullopt;
    bytes_.push_back(byte ? std::string(1, static_cast<char>(*byte)) : decoded(spelling, spec_));
    kinds_.push_back(spelling.empty() ? TokenKind::kUnused : (byte ? TokenKind::kByte : TokenKind::kNormal));
  }
  for (const AddedToken& token : spec_.added) {
    const size_t count = std::max<size_t>(spellings_.size(), token.id + 1);
    spellings_.resize(count);
    bytes_.resize(count);
    kinds_.resize(count, TokenKind::kUnused);
    // Merges may give an added token that the model has too, and then it means what the model spells.
    if (token.special || spellings_[token.id].empty()) bytes_[token.id] = token.content;
    spellings_[token.id] = token.content;
    kinds_[token.id] = token.special ? TokenKind::kSpecial : TokenKind::kAdded;
  }
}

void BpeTokenizer::run(const Pipeline::Request& request, Encoding& encoding) const {
  std::optional<Merger::Workspace> workspace;
  if (const std::scoped_lock lock(mutex_); !idle_workspaces_.empty()) {
    workspace = std::move(idle_workspaces_.back());
    idle_workspaces_.pop_back();
  }
  if (!workspace) workspace = Merger::Workspace();
  pipeline_.encode(request, *workspace, encoding);
  if (workspace->is_overgrown()) return;
  const std::scoped_lock lock(mutex_);
  idle_workspaces_.push_back(std::move(*workspace));
}

void BpeTokenizer::append_tokens(std::string_view text, const EncodeOptions& options, TokenArray& tokens) const {
  std::vector<size_t> cuts{0};
  for (size_t floor = 0; floor + 2 * kPartBytes <= text.size(); floor += kPartBytes) {
    if (const size_t cut = pipeline_.last_cut(text, floor, floor + kPartBytes); cut > floor) cuts.push_back(cut);
  }
  cuts.push_back(text.size());

  std::vector<TokenArray> parts(cuts.size() - 1, TokenArray(size()));
  run_tasks(parts.size(), options.threads, [&](size_t index) {
    const std::string_view part = text.substr(cuts[index], cuts[index + 1] - cuts[index]);
    if (const auto invalid = find_invalid_utf8(part)) throw UnknownText(text, cuts[index] + *invalid);
    Encoding encoding;
    run({part, options.special_tokens, options.continues || index > 0}, encoding);
    parts[index].append(encoding.ids);
  });

  int64_t count = tokens.size() + std::ssize(roles().last);
  for (const TokenArray& part : parts) count += part.size();
  tokens.reserve(count);
  for (TokenArray& part : parts) tokens.append(std::exchange(part, TokenArray()));
}

void BpeTokenizer::append_located(std::string_view text, std::span<const Range> literals, const EncodeOptions& options,
                                  Encoding& encoding) const {
  if (const auto invalid = find_invalid_utf8(text)) throw UnknownText(text, *invalid);
  run({text, options.special_tokens, options.continues, true, literals, options.ordinary_tokens}, encoding);
}

Vocabulary BpeTokenizer::vocabulary() const {
  using enum Vocabulary::Style;
  Vocabulary result{
      .style = spec_.pre_tokenizer.byte_level ? kByteLevel : (spec_.marks_spaces() ? kSentencePiece : kCharacters),
      .family = gguf_pre_tokenizer(spec_, spellings_),
      .prefix_space = spec_.normalizer.prepends || spec_.pre_tokenizer.prefix != Prefix::kNever,
      .tokens = spellings_,
      .kinds = kinds_};
  if (spec_.model.unknown) result.kinds[*spec_.model.unknown] = TokenKind::kUnknown;
  for (const ModelSpec::Merge& merge : spec_.model.merges) result.merges.emplace_back(merge.left, merge.right);
  for (const AddedToken& token : spec_.added) {
    if (token.right_strip) result.right_stripping.push_back(token.id);
  }
  return result;
}

nlohmann::json BpeTokenizer::tokenizer_json() const {
  nlohmann::json file = nlohmann::json::parse(file_);
  nlohmann::json& model = file["model"];
  if (model.contains("vocab")) return file;
  for (size_t id = 0; id < spellings_.size(); ++id) {
    if (!spellings_[id].empty()) model["vocab"][spellings_[id]] = id;
  }
  nlohmann::json& merges = model["merges"] = nlohmann::json::array();
  for (const ModelSpec::Merge& merge : spec_.model.merges) {
    merges.push_back(nlohmann::json::array({spellings_[merge.left], spellings_[merge.right]}));
  }
  return file;
}

}  // namespace whelp::bpe
