#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/json.h"
#include "formats/messages.h"
#include "text/simple_tokenizers.h"
#include "text/utf8.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr const char* kTokenizerFile = "tokenizer.json";

[[noreturn]] void refuse_kind(std::string_view source, std::string_view what) {
  refuse("{} has {}; whelp reads only tokenizers with one token for each character or byte", source, what);
}

std::string kind_of(const json& part) { return excerpt(part.contains("type") ? member(part, "type") : part); }

// NOLINTNEXTLINE(readability-container-size-empty): to JSON, no string is empty()
bool is_unset(const json& value) { return value.empty() || value == false || value == ""; }

/// transformers saves a template that adds nothing.
bool leaves_ids_alone(const json& processor) {
  if (processor.is_null() || member(processor, "type") == "ByteLevel") return true;
  const json& pieces = member(processor, "single");
  return member(processor, "type") == "TemplateProcessing" && pieces.size() == 1 && pieces.front().contains("Sequence");
}

void check_plain(const json& file, std::string_view source) {
  if (const json& version = member(file, "version"); !version.is_null() && version != "1.0") {
    refuse("{} has version {}, and whelp reads version \"1.0\"", source, excerpt(version));
  }
  const json& model = member(file, "model");
  if (!is_unset(member(model, "merges"))) refuse_kind(source, "a BPE model with merges");
  if (member(model, "type") != "BPE") refuse_kind(source, "a model of type " + kind_of(model));
  for (const char* key : {"unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"}) {
    if (!is_unset(member(model, key))) refuse_kind(source, fmt::format("{} = {}", key, excerpt(member(model, key))));
  }
  if (!is_unset(member(file, "added_tokens"))) refuse_kind(source, "added tokens");
  if (const json& part = member(file, "normalizer"); !part.is_null()) {
    refuse_kind(source, "the normalizer " + kind_of(part));
  }
  if (const json& part = member(file, "post_processor"); !leaves_ids_alone(part)) {
    refuse_kind(source, "the post-processor " + kind_of(part));
  }
}

std::unique_ptr<Tokenizer> read_characters(const json& vocabulary, std::string_view source) {
  if (!vocabulary.is_object() || vocabulary.empty()) refuse("{} is damaged: it has no vocabulary", source);
  constexpr char32_t kUnassigned = ~char32_t{0};
  std::vector<char32_t> characters(vocabulary.size(), kUnassigned);
  for (const auto& item : vocabulary.items()) {
    const std::string& spelling = item.key();
    const json& id = item.value();
    if (spelling.empty() || first_character(spelling).length != spelling.size()) {
      refuse_kind(source, "the token " + quote(spelling));
    }
    if (!id.is_number_unsigned() || id.get<size_t>() >= characters.size() ||
        characters[id.get<size_t>()] != kUnassigned) {
      refuse("{} is damaged: token {} has the id {}, but each id from 0 to {} must occur once", source, quote(spelling),
             excerpt(id), characters.size() - 1);
    }
    characters[id.get<size_t>()] = first_character(spelling).code_point;
  }
  return std::make_unique<CharacterTokenizer>(characters);
}

}  // namespace

void save_tokenizer(const std::filesystem::path& folder, const Tokenizer& tokenizer) {
  write_json(folder / kTokenizerFile, tokenizer.tokenizer_json());
  // Without a class of its own, AutoTokenizer would go by config.json and rebuild GPT-2's around the vocabulary.
  write_json(folder / "tokenizer_config.json", {{"tokenizer_class", "PreTrainedTokenizerFast"},
                                                {"clean_up_tokenization_spaces", false},
                                                {"model_input_names", json::array({"input_ids", "attention_mask"})}});
}

std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder) {
  const json file = read_json_object(folder / kTokenizerFile);
  const std::string source = quote_path(folder / kTokenizerFile);
  check_plain(file, source);

  const json& vocabulary = member(member(file, "model"), "vocab");
  const json& pre_tokenizer = member(file, "pre_tokenizer");
  if (pre_tokenizer.is_null()) return read_characters(vocabulary, source);
  if (member(pre_tokenizer, "type") != "ByteLevel") refuse_kind(source, "the pre-tokenizer " + kind_of(pre_tokenizer));
  if (member(pre_tokenizer, "add_prefix_space") != false) refuse_kind(source, "add_prefix_space");

  std::unique_ptr<Tokenizer> bytes = byte_tokenizer();
  if (vocabulary != bytes->tokenizer_json()["model"]["vocab"]) {
    refuse_kind(source, "a byte-level vocabulary whose ids are not the bytes' values");
  }
  return bytes;
}

}  // namespace whelp
