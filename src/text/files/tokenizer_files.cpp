#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/files.h"
#include "io/json.h"
#include "io/messages.h"
#include "io/signatures.h"
#include "text/bpe/bpe_tokenizer.h"
#include "text/bpe/simple_tokenizers.h"
#include "text/files/tokenizer_json.h"
#include "text/files/tokenizer_settings.h"
#include "text/unicode/decoding.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kTokenizerFile = "tokenizer.json";

json read_merges(const fs::path& path) {
  std::string text = read_file(path, kMaxJsonBytes);
  const std::string source = quote_path(path);
  if (const auto format = recognize_format(text)) refuse("{} is {}; {}", source, format->name, format->remedy);
  TextDecoder(TextOptions{}).decode(text, source);
  json merges = json::array();
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  }
  return merges;
}

/// These two files do not say how text is split: that goes by the tokenizer's class.
json from_vocabulary_and_merges(const fs::path& folder, TokenizerSettings& settings, const TokenizerClassOf& class_of) {
  const std::string kind = settings.kind(class_of);
  const bool qwen = kind.starts_with("Qwen2Tokenizer");
  if (!qwen && !kind.empty() && !kind.starts_with("GPT2Tokenizer")) {
    refuse("{} has a vocab.json for {}, but whelp reads one only for GPT-2 and Qwen; add the model's tokenizer.json",
           quote_path(folder), quote(kind));
  }
  json file = byte_level_json(read_json_object(folder / "vocab.json"), read_merges(folder / "merges.txt"),
                              qwen ? bpe::Pattern::kQwen2 : bpe::Pattern::kGpt2);
  if (!qwen && settings.at("add_prefix_space") == true) file["pre_tokenizer"]["add_prefix_space"] = true;
  for (const char* key : {"eos_token", "unk_token", qwen ? "pad_token" : "bos_token"}) {
    settings.default_token(key, "<|endoftext|>");
  }
  return file;
}

/// Null unless it has one token for each character or byte, and nothing else.
std::unique_ptr<Tokenizer> as_simple(const bpe::Spec& spec) {
  const bpe::ModelSpec& model = spec.model;
  if (!model.merges.empty() || model.unknown || model.byte_fallback || !spec.added.empty() || !spec.first.empty() ||
      !spec.last.empty() || spec.normalizer != bpe::NormalizerSpec{} || spec.drops_first_space ||
      !spec.splitters.empty()) {
    return nullptr;
  }
  if (spec.pre_tokenizer.byte_level && spec.pre_tokenizer.prefix == bpe::Prefix::kNever) {
    std::unique_ptr<Tokenizer> bytes = byte_tokenizer();
    return bytes->vocabulary().tokens == model.tokens ? std::move(bytes) : nullptr;
  }
  if (spec.pre_tokenizer != bpe::PreTokenizerSpec{}) return nullptr;
  std::vector<char32_t> characters;
  for (const std::string& token : model.tokens) {
    if (token.empty() || first_character(token).length != token.size()) return nullptr;
    characters.push_back(first_character(token).code_point);
  }
  return std::make_unique<CharacterTokenizer>(characters);
}

/// Gemma 3's tokenizer ends with the token that stands for a piece of an image, for which its text models have no row.
/// It is spelled out like any other text, and stays in the files.
void drop_image_token(bpe::Spec& spec) {
  const auto last = std::ranges::max_element(spec.added, {}, &bpe::AddedToken::id);
  if (last != spec.added.end() && last->content == "<image_soft_token>" && last->id >= std::ssize(spec.model.tokens)) {
    spec.added.erase(last);
  }
}

}  // namespace

json framing_json(const bpe::AddedToken* first, const bpe::AddedToken* last) {
  json processor{{"type", "TemplateProcessing"}};
  const auto add = [&](const char* list, const bpe::AddedToken* token) {
    if (token == nullptr) return;
    const std::string& text = token->content;
    processor[list].push_back({{"SpecialToken", {{"id", text}, {"type_id", 0}}}});
    processor["special_tokens"][text] = {
        {"id", text}, {"ids", json::array({static_cast<uint32_t>(token->id)})}, {"tokens", json::array({text})}};
  };
  for (const auto& [list, text] : {std::pair{"single", "A"}, {"pair", "A"}, {"pair", "B"}}) {
    add(list, first);
    processor[list].push_back({{"Sequence", {{"id", text}, {"type_id", 0}}}});
    add(list, last);
  }
  return processor;
}

std::unique_ptr<Tokenizer> make_tokenizer(bpe::Spec spec, const json& file) {
  if (std::unique_ptr<Tokenizer> simple = as_simple(spec)) return simple;
  return std::make_unique<bpe::BpeTokenizer>(std::move(spec), file.dump());
}

std::unique_ptr<Tokenizer> read_tokenizer(const json& file, const std::string& source) {
  return make_tokenizer(bpe::read_spec(file, source), file);
}

void save_tokenizer(const fs::path& folder, const Tokenizer& tokenizer) {
  write_json(folder / kTokenizerFile, tokenizer.tokenizer_json());
  save_settings(folder, tokenizer);
}

std::unique_ptr<Tokenizer> load_tokenizer(const fs::path& folder, const TokenizerClassOf& class_of) {
  std::error_code ignored;
  const bool whole = fs::exists(folder / kTokenizerFile, ignored);
  const bool in_two = !whole && fs::exists(folder / "vocab.json", ignored);
  if (!whole && !in_two && fs::exists(folder / "tokenizer.model", ignored)) {
    refuse(
        "{} has SentencePiece's tokenizer.model but no tokenizer.json; write one with transformers: "
        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
        quote_path(folder));
  }
  TokenizerSettings settings(folder);
  json file =
      in_two ? from_vocabulary_and_merges(folder, settings, class_of) : read_json_object(folder / kTokenizerFile);
  settings.add_tokens(file);
  bpe::Spec spec = bpe::read_spec(
      file, in_two ? quote_path(folder / "vocab.json") + " with merges.txt" : quote_path(folder / kTokenizerFile));

  for (size_t i = 0; i < spec.added.size(); ++i) {
    const bpe::AddedToken& token = spec.added[i];
    file["added_tokens"][i]["id"] = token.id;
    // Beside a tokenizer.json, transformers takes no notice of add_bos_token.
    if (in_two && settings.at("add_bos_token") == true && token.content == settings.token("bos_token")) {
      file["post_processor"] = framing_json(&token, nullptr);
      spec.first = {token.id};
    }
  }

  drop_image_token(spec);
  std::unique_ptr<Tokenizer> tokenizer = make_tokenizer(spec, file);
  TokenizerInfo info = settings.info(*tokenizer);
  info.roles.first = spec.first;
  info.roles.last = spec.last;
  if (!info.roles.unknown) info.roles.unknown = spec.model.unknown;
  tokenizer->set_info(std::move(info));
  return tokenizer;
}

}  // namespace whelp
