#include "text/bpe/merger.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "core/error.h"
#include "io/messages.h"
#include "text/bpe/byte_level.h"
#include "text/unicode/utf8.h"

namespace whelp::bpe {
namespace {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

uint64_t pair_of(uint32_t high, uint32_t low) { return uint64_t{high} << 32U | low; }

uint64_t hash_of(std::string_view word) {
  uint64_t hash = 0;
  for (const char byte : word) hash = std::rotl(hash, 7) ^ static_cast<uint8_t>(byte);
  return hash * kGoldenRatio;
}

}  // namespace

std::optional<uint8_t> fallback_byte(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || spelling.back() != '>') return std::nullopt;
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  const size_t high = kDigits.find(spelling[3]);
  const size_t low = kDigits.find(spelling[4]);
  if (high == std::string_view::npos || low == std::string_view::npos) return std::nullopt;
  return static_cast<uint8_t>(16 * high + low);
}

Merger::Merger(const Spec& spec)
    : byte_level_(spec.pre_tokenizer.byte_level),
      ignore_merges_(spec.model.ignore_merges),
      fuse_unknown_(spec.model.fuse_unknown),
      unknown_(spec.model.unknown.value_or(-1)) {
  index_tokens(spec.model);
  index_merges(spec.model, spec.marks_spaces() ? kMetaspace : " ");
}

void Merger::index_tokens(const ModelSpec& model) {
  single_bytes_.fill(-1);
  fallback_bytes_.fill(-1);
  for (int32_t id = 0; id < std::ssize(model.tokens); ++id) {
    std::string text = byte_level_ ? spelled_bytes(model.tokens[id]).value_or("") : model.tokens[id];
    if (text.empty()) continue;
    if (const auto byte = fallback_byte(text); byte && model.byte_fallback) fallback_bytes_[*byte] = id;
    if (text.size() == 1) {
      single_bytes_[static_cast<uint8_t>(text[0])] = id;
    } else if (ignore_merges_ || (!byte_level_ && first_character(text).length == text.size())) {
      longer_tokens_.emplace(std::move(text), id);
    }
  }
}

void Merger::index_merges(const ModelSpec& model, std::string_view space) {
  const std::string spelled_space = byte_level_ ? spell_bytes(space) : std::string(space);
  merges_.resize(std::bit_ceil(2 * model.merges.size() + 1));
  for (uint32_t rank = 0; rank < model.merges.size(); ++rank) {
    const auto [left, right, merged] = model.merges[rank];
    merges_[slot_of(left, right)] = {pair_of(left, right), rank, merged};
    if (!model.tokens[right].starts_with(spelled_space)) continue;
    const std::string text = byte_level_ ? spelled_bytes(model.tokens[left]).value_or("") : model.tokens[left];
    if (!text.empty()) joins_space_.set(static_cast<uint8_t>(text.back()));
  }
  if (ignore_merges_ || id_of(space) < 0) joins_space_.set();
}

bool Merger::splits_before_space(std::string_view character) const {
  if (byte_level_) character.remove_prefix(character.size() - 1);
  return !joins_space_[static_cast<uint8_t>(character.back())] && id_of(character) >= 0;
}

int64_t Merger::lost_bytes(std::string_view text) const {
  if (byte_level_) return std::ranges::count_if(text, [&](uint8_t byte) { return single_bytes_[byte] < 0; });
  const auto falls_back = [&](uint8_t byte) { return fallback_bytes_[byte] >= 0; };
  int64_t lost = 0;
  while (!text.empty()) {
    const std::string_view character = text.substr(0, std::max<size_t>(first_character(text).length, 1));
    text.remove_prefix(character.size());
    if (std::ranges::all_of(character, falls_back) || id_of(character) >= 0) continue;
    if (character != " " || id_of(kMetaspace) < 0) lost += std::ssize(character);
  }
  return lost;
}

size_t Merger::slot_of(int32_t left, int32_t right) const {
  const uint64_t pair = pair_of(left, right);
  const size_t mask = merges_.size() - 1;
  size_t slot = ((pair ^ pair >> 15U) * kGoldenRatio >> 32U) & mask;
  while (merges_[slot].pair != pair && merges_[slot].pair != kNoPair) slot = (slot + 1) & mask;
  return slot;
}

int32_t Merger::id_of(std::string_view unit) const {
  if (unit.size() == 1) return single_bytes_[static_cast<uint8_t>(unit[0])];
  const auto found = longer_tokens_.find(std::string(unit));
  return found == longer_tokens_.end() ? -1 : found->second;
}

/// As in Hugging Face, an unknown token waits for the next known character, and with no such token there is nothing.
void Merger::spell(std::string_view word, std::vector<Token>& tokens) const {
  std::optional<uint32_t> unknown_start;
  const auto flush_unknown = [&] {
    if (unknown_start) tokens.push_back({unknown_, std::max(*unknown_start, tokens.empty() ? 0 : tokens.back().start)});
    unknown_start.reset();
  };
  const auto fallback = [&](char byte) { return fallback_bytes_[static_cast<uint8_t>(byte)]; };
  for (uint32_t at = 0; at < word.size();) {
    const std::string_view unit = word.substr(at, byte_level_ ? 1 : first_character(word.substr(at)).length);
    if (const int32_t id = id_of(unit); id >= 0) {
      flush_unknown();
      tokens.push_back({id, at});
    } else if (std::ranges::all_of(unit, [&](char byte) { return fallback(byte) >= 0; })) {
      for (uint32_t i = 0; i < unit.size(); ++i) tokens.push_back({fallback(unit[i]), at + i});
    } else if (unknown_ >= 0 && !(unknown_start && fuse_unknown_)) {
      flush_unknown();
      unknown_start = at;
    }
    at += unit.size();
  }
  flush_unknown();
}

void Merger::merge(Workspace& workspace) const {
  auto& tokens = workspace.tokens_;
  auto& symbols = workspace.symbols_;
  auto& queue = workspace.queue_;
  const auto count = static_cast<int32_t>(tokens.size());
  symbols.clear();
  for (int32_t i = 0; i < count; ++i) symbols.push_back({tokens[i], i - 1, i + 1});

  // A symbol that has merged into the one before it has no next one either.
  const auto merge_at = [&](int32_t left) -> const Slot* {
    if (left < 0 || symbols[left].next == count) return nullptr;
    const Slot& slot = merges_[slot_of(symbols[left].token.id, symbols[symbols[left].next].token.id)];
    return slot.pair == kNoPair ? nullptr : &slot;
  };
  const auto offer = [&](int32_t left) {
    if (const Slot* slot = merge_at(left)) {
      queue.push_back(pair_of(slot->rank, left));
      std::ranges::push_heap(queue, std::greater{});
    }
  };
  for (int32_t i = 0; i < count; ++i) offer(i);
  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater{});
    const uint64_t best = queue.back();
    queue.pop_back();
    const auto left = static_cast<int32_t>(best);
    const Slot* slot = merge_at(left);
    if (slot == nullptr || pair_of(slot->rank, left) != best) continue;
    Workspace::Symbol& symbol = symbols[left];
    symbol.token.id = slot->merged;
    symbol.next = std::exchange(symbols[symbol.next].next, count);
    if (symbol.next < count) symbols[symbol.next].previous = left;
    offer(symbol.previous);
    offer(left);
  }
  tokens.clear();
  for (int32_t i = 0; i < count; i = symbols[i].next) tokens.push_back(symbols[i].token);
}

std::span<const Merger::Token> Merger::tokenize(std::string_view word, Workspace& workspace) const {
  using Remembered = Workspace::Remembered;
  std::vector<Token>& tokens = workspace.tokens_;
  tokens.clear();
  Remembered* entry = nullptr;
  if (word.size() <= Remembered::kBytes) {
    entry = &workspace.cache_[hash_of(word) >> (64 - Workspace::kCacheBits)];
    if (std::string_view(entry->word.data(), entry->length) == word) {
      for (size_t i = 0; i < entry->count; ++i) tokens.push_back({entry->ids[i], entry->starts[i]});
      return tokens;
    }
  } else if (word.size() > kLongestWord) {
    refuse("the text has a word of more than {} bytes, which starts {}; break it with spaces", kLongestWord,
           quote(word, 20));
  }

  if (const int32_t whole = ignore_merges_ ? id_of(word) : -1; whole >= 0) {
    tokens.push_back({whole, 0});
  } else {
    spell(word, tokens);
    merge(workspace);
  }

  if (entry != nullptr && tokens.size() <= Remembered::kTokens) {
    entry->length = word.copy(entry->word.data(), word.size());
    entry->count = tokens.size();
    for (size_t i = 0; i < tokens.size(); ++i) {
      entry->ids[i] = tokens[i].id;
      entry->starts[i] = tokens[i].start;
    }
  }
  return tokens;
}

}  // namespace whelp::bpe
