#pragma once

#include <array>
#include <bitset>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/bpe/spec.h"

namespace whelp::bpe {

constexpr size_t kLongestWord = size_t{1} << 26;

/// The byte that a token such as "<0x0A>" stands for.
std::optional<uint8_t> fallback_byte(std::string_view spelling);

/// Turns one word into tokens, in O(n log n).
class Merger {
 public:
  explicit Merger(const Spec& spec);

  struct Token {
    int32_t id;
    /// In bytes of the word.
    uint32_t start;
  };

  /// One thread's memory, which also remembers short words.
  class Workspace {
   public:
    /// A long word has left it with some 30 bytes for each of its own, which are not worth keeping.
    [[nodiscard]] bool is_overgrown() const { return symbols_.capacity() > cache_.size(); }

   private:
    friend class Merger;

    struct Symbol {
      Token token;
      int32_t previous;
      int32_t next;
    };
    struct alignas(64) Remembered {
      static constexpr size_t kBytes = 27;
      static constexpr size_t kTokens = 7;

      uint8_t length;
      std::array<char, kBytes> word;
      uint8_t count;
      std::array<uint8_t, kTokens> starts;
      std::array<int32_t, kTokens> ids;
    };
    static constexpr int kCacheBits = 16;

    std::vector<Remembered> cache_ = std::vector<Remembered>(size_t{1} << kCacheBits);
    std::vector<Token> tokens_;
    std::vector<Symbol> symbols_;
    /// Each is a merge's rank above the index of its left symbol.
    std::vector<uint64_t> queue_;
  };

  /// Of valid UTF-8 that is not empty. The result lasts until the workspace is used again.
  std::span<const Token> tokenize(std::string_view word, Workspace& workspace) const;

  /// Whether a word can be split between this character and a space (or "▁") with no change to its tokens.
  [[nodiscard]] bool splits_before_space(std::string_view character) const;

  /// See Tokenizer::lost_bytes.
  [[nodiscard]] int64_t lost_bytes(std::string_view text) const;

 private:
  struct Slot {
    uint64_t pair = kNoPair;
    uint32_t rank = 0;
    int32_t merged = 0;
  };
  static constexpr uint64_t kNoPair = ~uint64_t{0};

  void index_tokens(const ModelSpec& model);
  void index_merges(const ModelSpec& model, std::string_view space);
  /// Where a pair is, or else the free slot that would take it.
  [[nodiscard]] size_t slot_of(int32_t left, int32_t right) const;
  /// Of a byte in a byte-level vocabulary, else of a character; −1 if there is none.
  [[nodiscard]] int32_t id_of(std::string_view unit) const;
  void spell(std::string_view word, std::vector<Token>& tokens) const;
  void merge(Workspace& workspace) const;

  bool byte_level_;
  bool ignore_merges_;
  bool fuse_unknown_;
  int32_t unknown_;
  /// By byte; −1 where there is none.
  std::array<int32_t, 256> single_bytes_{};
  std::array<int32_t, 256> fallback_bytes_{};
  /// Characters of several bytes and, to ignore merges, every other token.
  std::unordered_map<std::string, int32_t> longer_tokens_;
  /// An open hash table whose size is a power of two.
  std::vector<Slot> merges_;
  /// The last bytes of the tokens that merge with a space after them.
  std::bitset<256> joins_space_;
};

}  // namespace whelp::bpe
