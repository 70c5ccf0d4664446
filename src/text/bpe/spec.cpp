#include "text/bpe/spec.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <unordered_set>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "text/bpe/oniguruma.h"

namespace whelp::bpe {
namespace {

using nlohmann::json;

/// How many ids a vocabulary may leave out.
constexpr size_t kMostGaps = 1 << 16;

bool is(const json& value, std::string_view text) {
  return value.is_string() && value.get_ref<const std::string&>() == text;
}
bool has_type(const json& part, std::string_view type) { return is(member(part, "type"), type); }

bool replaces(const json& step, std::string_view from, std::string_view to) {
  return has_type(step, "Replace") && is(member(member(step, "pattern"), "String"), from) &&
         is(member(step, "content"), to);
}

class SpecReader {
 public:
  explicit SpecReader(std::string_view source) : source_(source) {}

  Spec read(const json& file, std::optional<ModelSpec> model = {}) && {
    if (const json& version = member(file, "version"); !version.is_null() && !is(version, "1.0")) {
      refuse("{} has version {}, and whelp reads version \"1.0\"", source_, excerpt(version));
    }
    if (model) {
      take_model(std::move(*model), member(file, "added_tokens"));
    } else {
      read_model(member(file, "model"));
    }
    read_added_tokens(member(file, "added_tokens"));
    for (const json& step : steps(member(file, "normalizer"), "normalizers")) read_normalizer(step);
    const json pre_tokenizers = steps(member(file, "pre_tokenizer"), "pretokenizers");
    if (pre_tokenizers.size() > kMostPreTokenizers)
      unsupported(fmt::format("over {} pre-tokenizers", kMostPreTokenizers));
    for (size_t i = 0; i < pre_tokenizers.size(); ++i) {
      read_pre_tokenizer(pre_tokenizers[i], i == 0, i + 1 < pre_tokenizers.size() ? pre_tokenizers[i + 1] : json());
    }
    check_combination();
    for (const json& step : steps(member(file, "post_processor"), "processors")) read_post_processor(step);
    read_decoder(member(file, "decoder"));
    return std::move(spec_);
  }

 private:
  [[noreturn]] void unsupported(std::string_view what) const {
    refuse("{} has {}, which whelp does not support; it reads BPE as GPT-2, SmolLM2, Llama 2 and 3 and Qwen use it",
           source_, what);
  }
  [[noreturn]] void unsupported(std::string_view role, const json& part) const {
    if (!part.contains("type")) unsupported(fmt::format("the {} {}", role, excerpt(part)));
    json settings = part;
    settings.erase("type");
    const json& details = settings.contains("pattern") ? member(settings, "pattern") : settings;
    unsupported(fmt::format("the {} {}{}", role, excerpt(member(part, "type")),
                            settings.empty() ? "" : " with " + excerpt(details)));
  }
  template <typename... Args>
  [[noreturn]] void damaged(fmt::format_string<Args...> cause, Args&&... args) const {
    refuse("{} is damaged: {}; get the file again", source_, fmt::format(cause, std::forward<Args>(args)...));
  }

  [[nodiscard]] bool flag(const json& part, std::string_view key, bool otherwise = false) const {
    const json& value = member(part, key);
    if (!value.is_null() && !value.is_boolean()) damaged("{} is {}, not true or false", key, excerpt(value));
    return value.is_null() ? otherwise : value.get<bool>();
  }

  [[nodiscard]] json steps(const json& part, std::string_view key) const {
    if (!has_type(part, "Sequence")) return part.is_null() ? json::array() : json::array({part});
    if (!member(part, key).is_array()) damaged("a Sequence has no list of {}", key);
    return member(part, key);
  }

  void read_model(const json& model) {
    // The oldest files do not name the type.
    if (model.contains("type") ? !has_type(model, "BPE") : !model.contains("merges")) {
      unsupported("a model of type " + excerpt(member(model, "type")));
    }
    for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      const json& value = member(model, key);
      if (!value.is_null() && !is(value, "") && value != 0) unsupported(fmt::format("{} = {}", key, excerpt(value)));
    }
    read_vocabulary(member(model, "vocab"));
    const json& merges = member(model, "merges");
    if (!merges.is_array()) damaged("it has no list of merges");
    for (const json& merge : merges) read_merge(merge);
    if (const json& unknown = member(model, "unk_token"); !unknown.is_null()) {
      const auto found = unknown.is_string() ? ids_.find(unknown.get_ref<const std::string&>()) : ids_.end();
      if (found == ids_.end()) damaged("its unk_token {} is not in the vocabulary", excerpt(unknown));
      spec_.model.unknown = found->second;
    }
    spec_.model.fuse_unknown = flag(model, "fuse_unk");
    spec_.model.byte_fallback = flag(model, "byte_fallback");
    spec_.model.ignore_merges = flag(model, "ignore_merges");
  }

  void take_model(ModelSpec model, const json& added) {
    spec_.model = std::move(model);
    for (const json& token : added) {
      const int32_t id = token.at("id");
      ids_.emplace(spec_.model.tokens.at(id), id);
    }
  }

  void read_vocabulary(const json& vocabulary) {
    if (!vocabulary.is_object() || vocabulary.empty()) damaged("it has no vocabulary");
    std::vector<std::string>& tokens = spec_.model.tokens;
    ids_.reserve(vocabulary.size());
    for (const auto& [spelling, value] : vocabulary.get_ref<const json::object_t&>()) {
      if (spelling.empty()) damaged("token {} is empty", excerpt(value));
      const size_t id = value.is_number_unsigned() ? value.get<size_t>() : SIZE_MAX;
      if (id >= vocabulary.size() + kMostGaps || (id < tokens.size() && !tokens[id].empty())) {
        damaged("token {} has the id {}, but ids count from 0 and each must occur once", quote(spelling),
                excerpt(value));
      }
      if (id >= tokens.size()) tokens.resize(id + 1);
      tokens[id] = spelling;
      ids_.emplace(spelling, static_cast<int32_t>(id));
    }
  }

  void read_merge(const json& merge) {
    const size_t number = spec_.model.merges.size() + 1;
    std::string_view left;
    std::string_view right;
    if (merge.is_string()) {
      const std::string_view both = merge.get_ref<const std::string&>();
      left = both.substr(0, both.find(' '));
      if (std::ranges::count(both, ' ') == 1) right = both.substr(left.size() + 1);
    } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
      left = merge[0].get_ref<const std::string&>();
      right = merge[1].get_ref<const std::string&>();
    }
    if (left.empty() || right.empty()) damaged("merge {} is {}, not two tokens", number, excerpt(merge));
    const auto id_of = [&](std::string_view token) {
      const auto found = ids_.find(token);
      if (found == ids_.end()) damaged("merge {} needs {}, which is not in the vocabulary", number, quote(token));
      return found->second;
    };
    spec_.model.merges.push_back({id_of(left), id_of(right), id_of(std::string(left).append(right))});
  }

  void read_added_tokens(const json& list) {
    if (!list.is_null() && !list.is_array()) damaged("added_tokens is not a list");
    std::unordered_set<std::string_view> seen;
    // Hugging Face numbers new tokens in order, whatever the file says.
    auto next = static_cast<int32_t>(ids_.size());
    for (const json& entry : list) {
      if (!member(entry, "content").is_string()) damaged("the added token {} has no content", excerpt(entry));
      const auto& content = member(entry, "content").get_ref<const std::string&>();
      if (content.empty() || content.size() > kLongestAddedToken) {
        unsupported(fmt::format("an added token of {} bytes, not 1 to {}", content.size(), kLongestAddedToken));
      }
      if (!seen.insert(content).second) damaged("the token {} is added twice", quote(content));
      const auto known = ids_.find(content);
      const int32_t id = known == ids_.end() ? next : known->second;
      if (entry.contains("id") && member(entry, "id") != id) {
        damaged("the added token {} has the id {}, but its place gives it {}", quote(content),
                excerpt(member(entry, "id")), id);
      }
      if (known == ids_.end() && id < std::ssize(spec_.model.tokens) && !spec_.model.tokens[id].empty()) {
        damaged("the added token {} has the id of {}", quote(content), quote(spec_.model.tokens[id]));
      }
      next = std::max(next, id + 1);
      const bool special = flag(entry, "special");
      spec_.added.push_back({content, id, special, flag(entry, "normalized", !special), flag(entry, "single_word"),
                             flag(entry, "lstrip"), flag(entry, "rstrip")});
    }
    size_ = std::max<size_t>(next, spec_.model.tokens.size());
  }

  void read_normalizer(const json& step) {
    NormalizerSpec& normalizer = spec_.normalizer;
    if (has_type(step, "NFC")) {
      normalizer.nfc = true;
    } else if (has_type(step, "Prepend") && is(member(step, "prepend"), kMetaspace) && !normalizer.prepends) {
      normalizer.prepends = true;
    } else if (replaces(step, " ", kMetaspace)) {
      normalizer.marks_spaces = true;
    } else {
      unsupported("normalizer", step);
    }
  }

  [[nodiscard]] Prefix metaspace_prefix(const json& step, std::string_view role) const {
    if (!is(member(step, "replacement"), kMetaspace)) unsupported(role, step);
    const json& scheme = member(step, "prepend_scheme");
    if (!flag(step, "add_prefix_space", true) || is(scheme, "never")) return Prefix::kNever;
    if (is(scheme, "first")) return Prefix::kFirst;
    if (!scheme.is_null() && !is(scheme, "always")) unsupported(role, step);
    return Prefix::kAlways;
  }

  /// Takes Metaspace alone, or any number of Digits and Split with at most one ByteLevel after them.
  void read_pre_tokenizer(const json& step, bool first, const json& next) {
    PreTokenizerSpec& pre = spec_.pre_tokenizer;
    if (pre.byte_level || pre.marks_spaces) unsupported("further pre-tokenizer", step);
    if (first && has_type(step, "Metaspace")) {
      pre = {.marks_spaces = true,
             .prefix = metaspace_prefix(step, "pre-tokenizer"),
             .pattern = flag(step, "split", true) ? Pattern::kSpaces : Pattern::kNone};
    } else if (first && has_type(step, "Digits")) {
      pre.digits = flag(step, "individual_digits") ? Digits::kEach : Digits::kRuns;
    } else if (has_type(step, "Digits")) {
      spec_.splitters.emplace_back(flag(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)",
                                   Splitter::Behavior::kIsolated);
    } else if (has_type(step, "Split")) {
      read_split(step, has_type(next, "ByteLevel") && !flag(next, "use_regex", true));
    } else if (has_type(step, "ByteLevel") && (first || !flag(step, "add_prefix_space", true))) {
      pre.byte_level = true;
      if (flag(step, "add_prefix_space", true)) pre.prefix = Prefix::kAlways;
      if (flag(step, "use_regex", true)) pre.pattern = Pattern::kGpt2;
    } else {
      unsupported(first ? "pre-tokenizer" : "further pre-tokenizer", step);
    }
  }

  void read_split(const json& step, bool ends_words) {
    constexpr std::array<std::string_view, 5> kBehaviors{"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext",
                                                         "Contiguous"};
    const auto* const name =
        std::ranges::find_if(kBehaviors, [&](auto each) { return is(member(step, "behavior"), each); });
    const json& text = member(member(step, "pattern"), "String");
    const json& regex = member(member(step, "pattern"), "Regex");
    if (name == kBehaviors.end() || text.is_string() == regex.is_string()) unsupported("pre-tokenizer", step);
    const auto behavior = static_cast<Splitter::Behavior>(name - kBehaviors.begin());
    const bool inverted = flag(step, "invert");

    // The known patterns leave no text between their matches.
    const bool keeps_matches =
        behavior == Splitter::Behavior::kIsolated || (behavior == Splitter::Behavior::kRemoved && inverted);
    if (ends_words && keeps_matches && (is(regex, kLlama3Pattern) || is(regex, kQwen2Pattern))) {
      spec_.pre_tokenizer.pattern = is(regex, kLlama3Pattern) ? Pattern::kLlama3 : Pattern::kQwen2;
      return;
    }
    if (ends_words && keeps_matches && regex.is_string()) spec_.word_pattern = regex.get<std::string>();
    // Gemma splits at spaces when its normalizer has left none.
    if (is(text, " ") && spec_.normalizer.marks_spaces && !inverted) return;
    try {
      spec_.splitters.emplace_back(text.is_string() ? escape_regex(text.get<std::string>()) : regex.get<std::string>(),
                                   behavior, inverted);
    } catch (const InputError& error) {
      refuse("{} splits text by the pattern {}, which whelp does not support: {}", source_,
             excerpt(text.is_string() ? text : regex), error);
    }
  }

  void check_combination() const {
    const PreTokenizerSpec& pre = spec_.pre_tokenizer;
    if (pre.byte_level) {
      if (spec_.model.byte_fallback) unsupported("byte_fallback in a ByteLevel tokenizer");
      if (spec_.normalizer.prepends || spec_.marks_spaces()) unsupported("Prepend or Replace before ByteLevel");
    }
    if (spec_.normalizer.prepends && !spec_.normalizer.marks_spaces) unsupported("Prepend with no Replace");
  }

  void read_post_processor(const json& step) {
    if (has_type(step, "ByteLevel")) return;  // it only trims offsets
    const json& pieces = member(step, "single");
    if (!has_type(step, "TemplateProcessing") || !pieces.is_array() || !spec_.first.empty() || !spec_.last.empty()) {
      unsupported("post-processor", step);
    }
    int texts = 0;
    for (const json& piece : pieces) {
      if (piece.contains("Sequence")) {
        ++texts;
        continue;
      }
      const json& name = member(member(piece, "SpecialToken"), "id");
      const json& token = member(member(step, "special_tokens"), name.is_string() ? name.get<std::string>() : "");
      const json& ids = member(token, "ids");
      if (!ids.is_array()) damaged("the post-processor has no ids for {}", excerpt(piece));
      std::vector<int32_t>& side = texts == 0 ? spec_.first : spec_.last;
      for (const json& id : ids) {
        if (!id.is_number_unsigned() || id.get<size_t>() >= size_) {
          damaged("the post-processor adds the id {}, which is not in the vocabulary", excerpt(id));
        }
        side.push_back(id.get<int32_t>());
      }
      if (side.size() > kMostFramingTokens) unsupported("a post-processor that adds over 64 tokens on one side");
    }
    if (texts != 1) unsupported("post-processor", step);
  }

  /// Decoding undoes what encoding did, so a decoder is only checked for steps that do something else.
  void read_decoder(const json& decoder) {
    bool fused = false;
    for (const json& step : steps(decoder, "decoders")) {
      if (has_type(step, "Fuse")) {
        fused = true;
      } else if (has_type(step, "Metaspace") && spec_.marks_spaces()) {
        spec_.drops_first_space = metaspace_prefix(step, "decoder") != Prefix::kNever;
      } else if (has_type(step, "Strip") && fused && is(member(step, "content"), " ") && member(step, "start") == 1 &&
                 member(step, "stop") == 0) {
        spec_.drops_first_space = true;
      } else if (spec_.pre_tokenizer.byte_level
                     ? !has_type(step, "ByteLevel")
                     : !has_type(step, "ByteFallback") && !(spec_.marks_spaces() && replaces(step, kMetaspace, " "))) {
        unsupported("decoder", step);
      }
    }
  }

  static constexpr size_t kMostFramingTokens = 64;
  static constexpr size_t kMostPreTokenizers = 16;

  std::string_view source_;
  Spec spec_;
  /// The model's vocabulary; the keys point into the file.
  std::unordered_map<std::string_view, int32_t> ids_;
  /// With the added tokens.
  size_t size_ = 0;
};

}  // namespace

Spec read_spec(const json& file, std::string_view source) { return SpecReader(source).read(file); }

Spec read_spec(const json& file, std::string_view source, ModelSpec model) {
  return SpecReader(source).read(file, std::move(model));
}

json byte_level_splitting(std::string_view regex) {
  json level{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", regex.empty()}};
  if (regex.empty()) return level;
  const json split{{"type", "Split"}, {"pattern", {{"Regex", regex}}}, {"behavior", "Isolated"}, {"invert", false}};
  return {{"type", "Sequence"}, {"pretokenizers", json::array({split, level})}};
}

json byte_level_json(json vocabulary, json merges, Pattern pattern) {
  const bool qwen = pattern == Pattern::kQwen2;
  json decoder = byte_level_splitting();
  decoder["use_regex"] = !qwen;
  return {{"version", "1.0"},
          {"added_tokens", json::array()},
          {"normalizer", qwen ? json{{"type", "NFC"}} : json()},
          {"pre_tokenizer", byte_level_splitting(qwen ? kQwen2Pattern : "")},
          {"post_processor", nullptr},
          {"decoder", decoder},
          {"model", {{"type", "BPE"}, {"vocab", std::move(vocabulary)}, {"merges", std::move(merges)}}}};
}

}  // namespace whelp::bpe
