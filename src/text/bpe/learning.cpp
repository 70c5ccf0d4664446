#include <algorithm>
#include <nlohmann/json.hpp>
#include <queue>
#include <unordered_map>

#include "core/error.h"
#include "text/bpe/bpe_tokenizer.h"
#include "text/bpe/byte_level.h"
#include "text/bpe/words.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

using nlohmann::json;
using WordCounts = std::unordered_map<std::string_view, int64_t>;

constexpr std::string_view kEndOfText = "<|endoftext|>";
constexpr size_t kLongestToken = 128;
/// Bounds the memory on a large corpus, whose rarest words are then left out.
constexpr size_t kMostWords = size_t{1} << 22;
constexpr size_t kMostSymbols = size_t{1} << 23;
/// Of a longer word, only the start is looked at.
constexpr size_t kLongestStudiedWord = 4096;

void count_words(std::string_view text, WordCounts& counts) {
  if (const auto invalid = find_invalid_utf8(text)) throw UnknownText(text, *invalid);
  while (!text.empty()) {
    std::string_view document = text.substr(0, text.find(kEndOfText));
    text.remove_prefix(std::min(text.size(), document.size() + kEndOfText.size()));
    while (!document.empty()) {
      const size_t length = bpe::first_word(document, bpe::Pattern::kGpt2);
      if (length > 1) ++counts[document.substr(0, std::min(length, kLongestStudiedWord))];
      document.remove_prefix(length);
      if (counts.size() < kMostWords) continue;
      for (int64_t rare = 1; counts.size() > kMostWords / 2; rare *= 2) {
        std::erase_if(counts, [rare](const auto& word) { return word.second <= rare; });
      }
    }
  }
}

/// Merges the commonest pair again and again, and touches only the places where that pair is.
class Learner {
 public:
  explicit Learner(const WordCounts& counts) {
    for (int byte = 0; byte < kByteValues; ++byte) id_for(std::string(1, static_cast<char>(byte)));
    std::vector<std::pair<int64_t, std::string_view>> words;
    words.reserve(counts.size());
    for (const auto& [word, count] : counts) words.emplace_back(count, word);
    std::ranges::sort(words, std::greater{});
    for (const auto& [count, word] : words) {
      if (symbols_.size() + word.size() > kMostSymbols) break;
      for (size_t i = 0; i < word.size(); ++i) {
        const auto at = static_cast<int32_t>(symbols_.size());
        symbols_.push_back(
            {count, static_cast<uint8_t>(word[i]), i > 0 ? at - 1 : -1, i + 1 < word.size() ? at + 1 : -1});
        if (i > 0) add_pair(at - 1);
      }
    }
  }

  json learn(int64_t size) && {
    json merges = json::array();
    while (std::ssize(tokens_) < size) {
      const std::optional<Pair> pair = commonest();
      if (!pair) break;
      const std::string left = tokens_[*pair >> 32U];
      const std::string right = tokens_[static_cast<uint32_t>(*pair)];
      if (left.size() + right.size() > kLongestToken) continue;
      merges.push_back(spell_bytes(left) + ' ' + spell_bytes(right));
      merge(*pair, id_for(left + right));
    }
    json vocabulary = json::object();
    for (size_t id = 0; id < tokens_.size(); ++id) vocabulary[spell_bytes(tokens_[id])] = id;
    vocabulary[kEndOfText] = tokens_.size();
    return byte_level_json(std::move(vocabulary), std::move(merges), bpe::Pattern::kGpt2);
  }

 private:
  /// The left id above the right one.
  using Pair = uint64_t;

  struct Symbol {
    /// How often its word occurs.
    int64_t weight;
    int32_t id;
    int32_t previous;
    int32_t next;
  };
  struct Occurrences {
    int64_t count = 0;
    /// Of left symbols; some may have changed since.
    std::vector<int32_t> places;
    bool grown = false;
  };

  int32_t id_for(const std::string& token) {
    const auto [entry, is_new] = ids_.emplace(token, static_cast<int32_t>(tokens_.size()));
    if (is_new) tokens_.push_back(token);
    return entry->second;
  }

  [[nodiscard]] bool has_pair(int32_t at) const { return at >= 0 && symbols_[at].next >= 0; }
  [[nodiscard]] Pair pair_at(int32_t at) const {
    return static_cast<Pair>(symbols_[at].id) << 32U | static_cast<Pair>(symbols_[symbols_[at].next].id);
  }

  void add_pair(int32_t at) {
    if (!has_pair(at)) return;
    Occurrences& found = pairs_[pair_at(at)];
    found.count += symbols_[at].weight;
    found.places.push_back(at);
    if (!std::exchange(found.grown, true)) grown_.push_back(pair_at(at));
  }

  void remove_pair(int32_t at) {
    if (has_pair(at)) pairs_[pair_at(at)].count -= symbols_[at].weight;
  }

  void enqueue(Pair pair, int64_t count) {
    if (count >= 2) queue_.emplace(count, ~pair);  // of equals, the lowest ids come first
  }

  std::optional<Pair> commonest() {
    for (const Pair pair : std::exchange(grown_, {})) {
      pairs_[pair].grown = false;
      enqueue(pair, pairs_[pair].count);
    }
    while (!queue_.empty()) {
      const int64_t count = queue_.top().first;
      const Pair pair = ~queue_.top().second;
      queue_.pop();
      if (pairs_[pair].count == count) return pair;
      enqueue(pair, pairs_[pair].count);
    }
    return std::nullopt;
  }

  void merge(Pair pair, int32_t merged) {
    std::vector<int32_t> places = std::exchange(pairs_[pair].places, {});
    std::ranges::sort(places);
    for (const int32_t at : places) {
      if (!has_pair(at) || pair_at(at) != pair) continue;
      Symbol& left = symbols_[at];
      for (const int32_t place : {left.previous, at, left.next}) remove_pair(place);
      left.id = merged;
      left.next = std::exchange(symbols_[left.next].next, -1);
      if (left.next >= 0) symbols_[left.next].previous = at;
      add_pair(left.previous);
      add_pair(at);
    }
  }

  std::vector<std::string> tokens_;
  std::unordered_map<std::string, int32_t> ids_;
  std::vector<Symbol> symbols_;
  std::unordered_map<Pair, Occurrences> pairs_;
  std::vector<Pair> grown_;
  /// A count here may be too high, never too low.
  std::priority_queue<std::pair<int64_t, Pair>> queue_;
};

WordCounts count_words(std::span<const std::string_view> texts) {
  WordCounts counts;
  for (const std::string_view text : texts) count_words(text, counts);
  return counts;
}

}  // namespace

std::unique_ptr<Tokenizer> learn_tokenizer(std::span<const std::string_view> texts, int64_t size) {
  if (size < kMinLearnedTokens || size > kMaxLearnedTokens) {
    refuse("a learned vocabulary has from {} to {} tokens, not {}", kMinLearnedTokens, kMaxLearnedTokens, size);
  }
  if (std::ranges::all_of(texts, [](std::string_view text) { return text.empty(); }))
    refuse("there is no text to take a vocabulary from");
  Learner learner(count_words(texts));
  json file = std::move(learner).learn(size - 1);
  const auto end = file["model"]["vocab"][kEndOfText].get<int32_t>();
  file["added_tokens"].push_back({{"id", end},
                                  {"content", kEndOfText},
                                  {"special", true},
                                  {"normalized", false},
                                  {"single_word", false},
                                  {"lstrip", false},
                                  {"rstrip", false}});
  auto tokenizer = std::make_unique<bpe::BpeTokenizer>(bpe::read_spec(file, "the learned vocabulary"), file.dump());
  tokenizer->set_info({.roles = {.begin = end, .ends = {end}}});
  return tokenizer;
}

}  // namespace whelp
