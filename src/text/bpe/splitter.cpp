#include "text/bpe/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>
#include <optional>
#include <utility>

#include "core/error.h"
#include "io/messages.h"
#include "text/bpe/oniguruma.h"
#include "text/unicode/utf8.h"

namespace whelp::bpe {
namespace {

// For one match. The stack is address space until a match needs it.
constexpr uint32_t kMaxBacktracks = 10'000'000;
constexpr size_t kMaxStackBytes = size_t{64} << 20;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

template <typename T>
Owned<T> own(T* object, void (*free)(T*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, free};
}

PCRE2_SPTR bytes_of(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string cause_of(int error) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

/// Null if it fails, with the `error`.
Owned<pcre2_code> compile(const std::string& pattern, int& error) {
  const std::string whole = "(*LF)" + pattern;
  size_t offset = 0;
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_ALT_EXTENDED_CLASS;
  return {pcre2_compile(bytes_of(whole), whole.size(), kOptions, &error, &offset, nullptr), pcre2_code_free};
}

bool starts_with(std::string_view text, const pcre2_code& code) {
  const auto match = own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result = pcre2_match(&code, bytes_of(text), text.size(), 0, PCRE2_ANCHORED, match.get(), nullptr);
  if (result < PCRE2_ERROR_NOMATCH) fail("PCRE2 failed: {}", cause_of(result));
  return result >= 0;
}

}  // namespace

/// Of a TranslatedPattern. The last two are null if they are too large for PCRE2.
struct Splitter::Codes {
  Owned<pcre2_code> pattern;
  Owned<pcre2_code> neighbours;
  Owned<pcre2_code> openers;
};

class Splitter::Workspace {
 public:
  Workspace() {
    pcre2_jit_stack_assign(context_.get(), nullptr, stack_.get());
    pcre2_set_match_limit(context_.get(), kMaxBacktracks);
    pcre2_set_heap_limit(context_.get(), kMaxStackBytes >> 10);
  }

  /// The start and the end of the first match from `start` on.
  std::optional<std::pair<size_t, size_t>> find(const pcre2_code& code, std::string_view text, size_t start) {
    const int result =
        pcre2_match(&code, bytes_of(text), text.size(), start, PCRE2_NO_UTF_CHECK, match_.get(), context_.get());
    if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (result < 0) {
      refuse("the tokenizer's pattern backtracks too much ({}) on the text {}", cause_of(result),
             quote(text.substr(start), 40));
    }
    const size_t* offsets = pcre2_get_ovector_pointer(match_.get());
    return std::pair(offsets[0], offsets[1]);
  }

 private:
  Owned<pcre2_jit_stack> stack_{pcre2_jit_stack_create(32 << 10, kMaxStackBytes, nullptr), pcre2_jit_stack_free};
  Owned<pcre2_match_context> context_ = own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  Owned<pcre2_match_data> match_ = own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
};

Splitter::Splitter(std::string_view regex, Behavior behavior, bool inverted)
    : behavior_(behavior), inverted_(inverted) {
  const TranslatedPattern translated = translate_regex(regex);
  int error = 0;
  Owned<pcre2_code> pattern = compile(translated.pattern, error);
  if (!pattern) refuse("{}", cause_of(error));
  // Where the system forbids a JIT, pcre2_match interprets the pattern.
  pcre2_jit_compile(pattern.get(), PCRE2_JIT_COMPLETE);
  Codes codes{std::move(pattern), compile(translated.neighbours, error), compile(translated.openers, error)};
  codes_ = std::make_shared<const Codes>(std::move(codes));
}

std::shared_ptr<Splitter::Workspace> Splitter::new_workspace() { return std::make_shared<Workspace>(); }

bool Splitter::joins(bool is_match, bool follows_match) const {
  switch (behavior_) {
    case Behavior::kMergedWithPrevious: return is_match && !follows_match;
    case Behavior::kMergedWithNext: return follows_match && !is_match;
    case Behavior::kContiguous: return is_match == follows_match;
    default: return false;
  }
}

void Splitter::split(std::string_view text, Workspace& workspace,
                     const std::function<void(std::string_view)>& on_piece) const {
  // The piece that may still grow.
  size_t begin = 0;
  size_t end = 0;
  std::optional<bool> ends_in_match;
  const auto finish_piece = [&] {
    if (begin < end && !(behavior_ == Behavior::kRemoved && *ends_in_match)) on_piece(text.substr(begin, end - begin));
    begin = end;
  };
  const auto add = [&](size_t until, bool is_match) {
    if (ends_in_match && !joins(is_match, *ends_in_match)) finish_piece();
    end = until;
    ends_in_match = is_match;
  };

  for (size_t start = 0; const auto match = workspace.find(*codes_->pattern, text, start);) {
    // As in Oniguruma, an empty match does not count just after another match.
    if (ends_in_match && match->second == end) {
      if (start == text.size()) break;
      start += first_character(text.substr(start)).length;
      continue;
    }
    if (match->first > end) add(match->first, inverted_);
    add(match->second, !inverted_);
    start = end;
  }
  if (end < text.size()) add(text.size(), inverted_);
  finish_piece();
}

Splitter::Cut Splitter::cut_within(std::string_view pair, size_t second) const {
  const bool merges = behavior_ != Behavior::kIsolated && behavior_ != Behavior::kRemoved;
  if (merges || !codes_->neighbours || !codes_->openers || starts_with(pair, *codes_->neighbours)) return Cut::kUnsafe;
  return starts_with(pair.substr(second), *codes_->openers) ? Cut::kKeepsPieces : Cut::kKeepsMatches;
}

}  // namespace whelp::bpe
