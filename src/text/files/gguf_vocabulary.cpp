#include "text/files/gguf_vocabulary.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "core/error.h"
#include "io/ascii.h"
#include "io/json.h"
#include "io/messages.h"
#include "text/bpe/byte_level.h"
#include "text/bpe/gguf_names.h"
#include "text/files/tokenizer_json.h"
#include "text/files/tokenizer_settings.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr size_t kLongestToken = 1024;

/// Any other key of a tokenizer must be false, or name a token.
constexpr auto kUnderstoodKeys = std::to_array<std::string_view>(
    {"ggml.add_bos_token", "ggml.add_eos_token", "ggml.add_space_prefix", "ggml.clean_spaces", "ggml.merges",
     "ggml.model", "ggml.normalizer.nfc", "ggml.pre", "ggml.scores", "ggml.suppress_tokens", "ggml.token_type",
     "ggml.token_type_count", "ggml.tokens", "huggingface.json"});

/// Its converter keeps only one EOS token, so llama.cpp knows Phi's and Gemma's others by name too. Not all programs
/// that read GGUF do, which is why they are not among those that a writer may leave out.
constexpr auto kOtherKnownEnds =
    std::to_array<std::string_view>({"<|end|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"});

/// RWKV's vocabularies write bytes as Python does.
std::string unescaped(std::string_view text) {
  std::string bytes;
  for (; !text.empty(); text.remove_prefix(1)) {
    auto byte = static_cast<uint8_t>(text.front());
    if (text.starts_with("\\x") && text.size() >= 4) {
      std::from_chars(&text[2], &text[2] + 2, byte, 16);
      text.remove_prefix(3);
    }
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

json generation_config(const GgufFile& file) {
  json config;
  for (const auto& [key, own] : {std::pair{"temperature", "temp"},
                                 {"top_k", "top_k"},
                                 {"top_p", "top_p"},
                                 {"min_p", "min_p"},
                                 {"repetition_penalty", "penalty_repeat"}}) {
    if (json value = file.setting(fmt::format("general.sampling.{}", own)); !value.is_null()) config[key] = value;
  }
  if (json ids = file.setting("tokenizer.ggml.suppress_tokens"); !ids.is_null()) config["suppress_tokens"] = ids;
  if (config.is_null()) return config;
  config["do_sample"] = member(config, "temperature") != 0;
  if (config["do_sample"] == false) config.erase("temperature");
  return config;
}

/// Gives the tokenizer.json that a file stands for, but with its vocabulary and merges apart, for which JSON is slow.
class VocabularyReader {
 public:
  explicit VocabularyReader(const GgufFile& file)
      : file_(file), style_(file.text("tokenizer.ggml.model").value_or("")) {}

  std::unique_ptr<Tokenizer> read() && {
    refuse_the_unknown();
    read_tokens();
    if (style_ == "gpt2") {
      read_byte_level();
    } else if (style_ == "llama" || style_ == "gemma4") {
      read_sentence_piece();
    } else if (style_ != "rwkv" || std::ranges::any_of(model_.tokens, is_several_characters)) {
      refuse("{}: tokenizer.ggml.model is {}, but whelp reads only gpt2, llama, gemma4, and rwkv of single characters",
             file_.name(), quote(style_));
    }
    TokenizerInfo info{read_roles(), read_template()};
    if (const json config = generation_config(file_); !config.is_null())
      info.files[kGenerationConfigFile] = config.dump();
    json_["added_tokens"] = added_tokens();
    json_["model"] = {{"type", "BPE"},
                      {"unk_token", model_.unknown ? json(model_.tokens[*model_.unknown]) : json()},
                      {"fuse_unk", model_.fuse_unknown},
                      {"byte_fallback", model_.byte_fallback},
                      {"ignore_merges", model_.ignore_merges}};
    std::unique_ptr<Tokenizer> tokenizer =
        make_tokenizer(bpe::read_spec(json_, file_.name(), std::move(model_)), json_);
    tokenizer->set_info(std::move(info));
    return tokenizer;
  }

 private:
  static bool is_several_characters(std::string_view token) {
    return !token.empty() && first_character(token).length != token.size();
  }

  template <typename... Args>
  [[noreturn]] void damaged(fmt::format_string<Args...> cause, Args&&... args) const {
    refuse("{} is damaged: {}", file_.name(), fmt::format(cause, std::forward<Args>(args)...));
  }

  /// Negative if there is none.
  [[nodiscard]] int32_t id_of(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? -1 : found->second;
  }

  void refuse_the_unknown() const {
    constexpr std::string_view kStart = "tokenizer.";
    if (style_.empty()) refuse("{} has no tokenizer", file_.name());
    for (const auto& [key, value] : file_.values()) {
      if (!key.starts_with(kStart) || key.ends_with("_token_id") || key.starts_with("tokenizer.chat_template"))
        continue;
      if (std::ranges::count(kUnderstoodKeys, key.substr(kStart.size())) > 0) continue;
      if (value.kind == GgufKind::flag && file_.flag(key) == false) continue;
      refuse("{} sets {}, which whelp cannot follow", file_.name(), quote(key));
    }
  }

  void read_tokens() {
    std::vector<std::string_view> tokens = file_.texts("tokenizer.ggml.tokens");
    std::vector<double> types = file_.numbers("tokenizer.ggml.token_type");
    if (types.empty()) types.assign(tokens.size(), 1);
    if (types.size() != tokens.size()) damaged("it has {} tokens, but types for {}", tokens.size(), types.size());
    for (const double type : types) {
      if (type < 1 || type > kGgufTokenKinds.size()) damaged("token {} has the type {}", kinds_.size(), type);
      kinds_.push_back(kGgufTokenKinds[static_cast<size_t>(type) - 1]);
    }
    // These only fill the embedding's spare rows, and the gaps between ids.
    const auto is_filler = [&](size_t id) { return tokens[id].starts_with(fmt::format("[PAD{}]", id)); };
    while (!tokens.empty() && is_filler(tokens.size() - 1)) {
      tokens.pop_back();
      kinds_.pop_back();
    }
    if (tokens.empty()) damaged("it has no tokens");

    model_.tokens.reserve(tokens.size());
    ids_.reserve(tokens.size());
    for (int32_t id = 0; id < std::ssize(tokens); ++id) {
      if (kinds_[id] == TokenKind::kUnused && is_filler(id)) tokens[id] = {};
      if (tokens[id].size() > kLongestToken) damaged("token {} has over {} bytes", id, kLongestToken);
      const std::string& token =
          model_.tokens.emplace_back(style_ == "rwkv" ? unescaped(tokens[id]) : std::string(tokens[id]));
      if (find_invalid_utf8(token)) damaged("token {} is {}, which is not UTF-8", id, quote(token));
      if (token.empty()) {
        kinds_[id] = TokenKind::kUnused;
      } else if (!ids_.emplace(token, id).second) {
        damaged("two tokens are spelled {}", quote(token));
      }
    }
  }

  void read_merges() {
    std::string joined;
    for (const std::string_view merge : file_.texts("tokenizer.ggml.merges")) {
      const std::string_view left = merge.substr(0, merge.find(' ', 1));
      const std::string_view right = merge.substr(std::min(left.size() + 1, merge.size()));
      const bpe::ModelSpec::Merge ids{id_of(left), id_of(right), id_of(joined.assign(left).append(right))};
      if (std::min({ids.left, ids.right, ids.merged}) < 0) damaged("the merge {} is not of its tokens", quote(merge));
      model_.merges.push_back(ids);
    }
  }

  /// SentencePiece joins the two neighbours that spell the token with the highest score, so every split of a token is a
  /// merge. Among equal scores it goes from the left, which the longest left side imitates.
  void merge_by_scores() {
    const std::vector<double> scores = file_.numbers("tokenizer.ggml.scores");
    if (scores.size() < kinds_.size()) damaged("it has {} tokens, but scores for {}", kinds_.size(), scores.size());
    for (int32_t id = 0; id < std::ssize(kinds_); ++id) {
      if (kinds_[id] != TokenKind::kNormal && kinds_[id] != TokenKind::kAdded) continue;
      const std::string_view token = model_.tokens[id];
      for (size_t cut = first_character(token).length; cut < token.size();
           cut += first_character(token.substr(cut)).length) {
        const int32_t left = id_of(token.substr(0, cut));
        const int32_t right = left < 0 ? -1 : id_of(token.substr(cut));
        if (right >= 0) model_.merges.push_back({left, right, id});
      }
    }
    std::ranges::stable_sort(model_.merges, std::greater{}, [&](const bpe::ModelSpec::Merge& merge) {
      return std::tuple(scores[merge.merged], model_.tokens[merge.left].size(), model_.tokens[merge.right].size());
    });
  }

  void read_byte_level() {
    const std::string_view name = file_.text("tokenizer.ggml.pre").value_or("default");
    const std::optional<bpe::GgufSplitting> splitting = bpe::gguf_splitting(name);
    if (!splitting) {
      refuse("{}: tokenizer.ggml.pre is {}, and whelp does not know how that splits text", file_.name(), quote(name));
    }
    if (file_.flag("tokenizer.ggml.normalizer.nfc") == true) json_["normalizer"] = {{"type", "NFC"}};
    json_["pre_tokenizer"] = splitting->pre_tokenizer;
    json_["decoder"] = bpe::byte_level_splitting();
    model_.ignore_merges = begins_by_default_ = splitting->ignore_merges;
    read_merges();
  }

  void read_sentence_piece() {
    const auto replace = [](std::string_view from, std::string_view to) {
      return json{{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
    };
    json normalizers = json::array();
    json decoders = json::array({replace(bpe::kMetaspace, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
    if (file_.flag("tokenizer.ggml.normalizer.nfc") == true) normalizers.push_back({{"type", "NFC"}});
    if (file_.flag("tokenizer.ggml.add_space_prefix").value_or(style_ == "llama")) {
      normalizers.push_back({{"type", "Prepend"}, {"prepend", bpe::kMetaspace}});
      decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
    }
    normalizers.push_back(replace(" ", bpe::kMetaspace));
    json_["normalizer"] = {{"type", "Sequence"}, {"normalizers", normalizers}};
    json_["decoder"] = {{"type", "Sequence"}, {"decoders", decoders}};
    model_.byte_fallback = model_.fuse_unknown = begins_by_default_ = true;
    model_.unknown = role("tokenizer.ggml.unknown_token_id", "<unk>");
    style_ == "llama" ? merge_by_scores() : read_merges();
  }

  /// Converters often keep a larger model's ids, and whelp's own files name the byte 0xFF for want of an EOS token.
  [[nodiscard]] std::optional<int32_t> role(std::string_view key, std::string_view usual = {}) const {
    const json stated = file_.setting(key);
    const int64_t id = stated.is_number_integer() ? stated.get<int64_t>() : id_of(style_ == "llama" ? usual : "");
    if (id < 0 || id >= std::ssize(kinds_) || model_.tokens[id].empty()) return std::nullopt;
    if (model_.tokens[id] == (style_ == "gpt2" ? spell_bytes("\xff") : "<0xFF>")) return std::nullopt;
    return static_cast<int32_t>(id);
  }

  TokenRoles read_roles() {
    TokenRoles roles{.begin = role("tokenizer.ggml.bos_token_id", "<s>"),
                     .padding = role("tokenizer.ggml.padding_token_id"),
                     .unknown = role("tokenizer.ggml.unknown_token_id", "<unk>")};
    const auto add_end = [&](int32_t id) {
      if (id >= 0 && std::ranges::count(roles.ends, id) == 0) roles.ends.push_back(id);
    };
    for (const char* key : kGgufEndKeys) add_end(role(key, roles.ends.empty() ? "</s>" : "").value_or(-1));
    const auto add_by_name = [&](std::string_view token) {
      add_end(id_of(token));
      if (id_of(token) >= 0) kinds_[id_of(token)] = TokenKind::kSpecial;
    };
    std::ranges::for_each(kGgufKnownEnds, add_by_name);
    std::ranges::for_each(kOtherKnownEnds, add_by_name);

    bpe::AddedToken first;
    bpe::AddedToken last;
    if (roles.begin && file_.flag("tokenizer.ggml.add_bos_token").value_or(begins_by_default_)) {
      roles.first = {*roles.begin};
      first = {model_.tokens[*roles.begin], *roles.begin};
    }
    if (!roles.ends.empty() && file_.flag("tokenizer.ggml.add_eos_token") == true) {
      roles.last = {roles.ends.front()};
      last = {model_.tokens[roles.ends.front()], roles.ends.front()};
    }
    if (!roles.first.empty() || !roles.last.empty()) {
      json_["post_processor"] =
          framing_json(roles.first.empty() ? nullptr : &first, roles.last.empty() ? nullptr : &last);
    }
    return roles;
  }

  [[nodiscard]] json added_tokens() const {
    const std::string name = lower_case(file_.text("general.name").value_or(""));
    const bool is_phi3 = name.find("phi3") != std::string::npos || name.find("phi-3") != std::string::npos;
    json added = json::array();
    for (size_t id = 0; id < kinds_.size(); ++id) {
      const TokenKind kind = kinds_[id];
      if (kind != TokenKind::kSpecial && kind != TokenKind::kAdded && kind != TokenKind::kUnknown) continue;
      added.push_back({{"id", id},
                       {"content", model_.tokens[id]},
                       {"special", kind != TokenKind::kAdded},
                       {"normalized", false},
                       {"single_word", false},
                       {"lstrip", false},
                       {"rstrip", is_phi3 && std::ranges::count(kPlainInPhi3, model_.tokens[id]) == 0}});
    }
    return added;
  }

  [[nodiscard]] std::optional<std::string> read_template() const {
    const std::optional<std::string_view> usual = file_.text("tokenizer.chat_template");
    const std::optional<std::string_view> tool_use = file_.text("tokenizer.chat_template.tool_use");
    if (!usual) return std::nullopt;
    return tool_use ? with_tool_use(*usual, *tool_use) : std::string(*usual);
  }

  const GgufFile& file_;
  /// tokenizer.ggml.model
  std::string_view style_;
  json json_{{"version", "1.0"},
             {"normalizer", nullptr},
             {"pre_tokenizer", nullptr},
             {"post_processor", nullptr},
             {"decoder", nullptr}};
  bpe::ModelSpec model_;
  std::vector<TokenKind> kinds_;
  /// The keys point into model_.
  std::unordered_map<std::string_view, int32_t> ids_;
  bool begins_by_default_ = false;
};

}  // namespace

std::unique_ptr<Tokenizer> read_gguf_tokenizer(const GgufFile& file) { return VocabularyReader(file).read(); }

}  // namespace whelp
