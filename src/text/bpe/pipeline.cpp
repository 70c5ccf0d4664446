#include "text/bpe/pipeline.h"

#include <algorithm>

#include "text/bpe/unicode.h"
#include "text/bpe/words.h"
#include "text/unicode/utf8.h"

namespace whelp::bpe {

/// One call of encode. In each stage, `opens` says that a passage starts the request's text.
class Pipeline::Run {
 public:
  Run(const Pipeline& pipeline, const Request& request, Merger::Workspace& workspace, Encoding& encoding)
      : pipeline_(pipeline), request_(request), workspace_(workspace), encoding_(encoding) {}

  void encode() {
    split(pipeline_.raw_tokens_, {request_.text}, [&](const Passage& raw, bool opens) { normalize(raw, opens); });
  }

 private:
  void emit(int32_t id, const Passage& passage, size_t at) {
    encoding_.ids.push_back(id);
    if (request_.locates) encoding_.offsets.push_back(passage.origin(at));
  }

  [[nodiscard]] bool is_literal(size_t first, size_t last) const {
    const auto literal = std::ranges::upper_bound(request_.literals, first, {}, &std::pair<size_t, size_t>::second);
    return literal != request_.literals.end() && literal->first <= last;
  }

  template <typename OnText>
  void split(const AddedTokens& tokens, const Passage& passage, const OnText& on_text) {
    const auto permit = [&](int32_t id, size_t begin, size_t end) {
      return request_.special_tokens && (std::ranges::binary_search(request_.ordinary_tokens, id) ||
                                         !is_literal(passage.origin(begin), passage.origin(end - 1)));
    };
    tokens.split(passage.text, permit, [&](const AddedTokens::Piece& piece) {
      if (piece.token != nullptr) {
        emit(piece.token->id, passage, piece.begin);
      } else {
        on_text(passage.part(piece.begin, piece.end), piece.begin == 0);
      }
    });
  }

  void normalize(const Passage& raw, bool opens) {
    const NormalizerSpec& spec = pipeline_.normalizer_;
    const bool prepends = spec.prepends && !(opens && request_.continues);
    split(pipeline_.normalized_tokens_,
          normalizer_.apply(raw, {prepends ? kMetaspace : "", spec.nfc, spec.marks_spaces}),
          [&](const Passage& normalized, bool first) { pre_tokenize(normalized, opens && first); });
  }

  void pre_tokenize(const Passage& normalized, bool opens) {
    const PreTokenizerSpec& spec = pipeline_.pre_tokenizer_;
    const bool wants_space =
        opens ? spec.prefix != Prefix::kNever && !request_.continues : spec.prefix == Prefix::kAlways;
    const bool has_space = normalized.text.starts_with(' ') || normalized.text.starts_with(pipeline_.space_);
    const Passage passage = pre_tokenizer_.apply(
        normalized, {.prefix = wants_space && !has_space ? pipeline_.space_ : "", .marks_spaces = spec.marks_spaces});

    for (std::string_view rest = passage.text; !rest.empty();) {
      const size_t length = first_digit_piece(rest, spec.digits);
      split_piece(passage, rest.substr(0, length), pipeline_.splitters_);
      rest.remove_prefix(length);
    }
  }

  /// `piece` lies in the passage's text.
  void split_piece(const Passage& passage, std::string_view piece, std::span<const Splitter> splitters) {
    if (!splitters.empty()) {
      if (!matching_) matching_ = Splitter::new_workspace();
      return splitters[0].split(piece, *matching_,
                                [&](std::string_view part) { split_piece(passage, part, splitters.subspan(1)); });
    }
    while (!piece.empty()) {
      const std::string_view word = piece.substr(0, pipeline_.word_length(piece));
      const size_t at = word.data() - passage.text.data();
      for (const auto [id, start] : pipeline_.merger_.tokenize(word, workspace_)) emit(id, passage, at + start);
      piece.remove_prefix(word.size());
    }
  }

  const Pipeline& pipeline_;
  const Request& request_;
  Merger::Workspace& workspace_;
  Encoding& encoding_;
  Rewriter normalizer_{request_.locates};
  Rewriter pre_tokenizer_{request_.locates};
  std::shared_ptr<Splitter::Workspace> matching_;
};

Pipeline::Pipeline(const Spec& spec)
    : normalizer_(spec.normalizer),
      pre_tokenizer_(spec.pre_tokenizer),
      splitters_(spec.splitters),
      space_(spec.marks_spaces() ? kMetaspace : " "),
      raw_tokens_(spec, false),
      normalized_tokens_(spec, true),
      merger_(spec) {}

void Pipeline::encode(const Request& request, Merger::Workspace& workspace, Encoding& encoding) const {
  Run(*this, request, workspace, encoding).encode();
}

size_t Pipeline::word_length(std::string_view text) const {
  const Pattern pattern = pre_tokenizer_.pattern;
  if (pattern != Pattern::kNone && pattern != Pattern::kSpaces) return first_word(text, pattern);
  // With no pattern the text is one word, but it falls apart where no merge reaches, and the parts can be remembered.
  for (size_t at = text.find(space_, 1); at != std::string_view::npos; at = text.find(space_, at + 1)) {
    const std::string_view word = text.substr(0, at);
    if (pattern == Pattern::kSpaces || merger_.splits_before_space(word.substr(last_character_start(word)))) return at;
  }
  return text.size();
}

bool Pipeline::ends_word(std::string_view pair, size_t second) const {
  const Pattern pattern = pre_tokenizer_.pattern;
  const bool scanners_split =
      always_splits(first_character(pair).code_point, first_character(pair.substr(second)).code_point);
  // A splitter has to see the two characters as they are here.
  if (!splitters_.empty() && (!scanners_split || normalizer_.marks_spaces)) return false;
  for (const Splitter& splitter : splitters_) {
    const Splitter::Cut cut = splitter.cut_within(pair, second);
    if (cut != Splitter::Cut::kKeepsMatches) return cut == Splitter::Cut::kKeepsPieces;
  }
  if (pattern != Pattern::kNone && pattern != Pattern::kSpaces) return scanners_split;
  return pair[second] == ' ' && (pattern == Pattern::kSpaces || merger_.splits_before_space(pair.substr(0, second)));
}

bool Pipeline::is_cut(std::string_view text, size_t at) const {
  const std::string_view last = text.substr(0, at).substr(last_character_start(text.substr(0, at)));
  const Character before = first_character(last);
  const Character after = first_character(text.substr(at));
  if (before.length != last.size() || after.length == 0 || category(before.code_point) == Category::kSpace)
    return false;

  if (!ends_word(text.substr(at - last.size(), last.size() + after.length), last.size())) return false;
  if (normalizer_.nfc) {
    const Character next =
        at + after.length < text.size() ? first_character(text.substr(at + after.length)) : Character{};
    if (next.length == 0) return false;
    if (!is_settled(before.code_point) || !is_settled(after.code_point) || !is_settled(next.code_point)) return false;
  }
  return !raw_tokens_.touches(last.back(), text[at]) &&
         !normalized_tokens_.touches(last.back(), normalizer_.marks_spaces ? kMetaspace.front() : text[at]);
}

size_t Pipeline::last_cut(std::string_view text, size_t floor, size_t ceiling) const {
  for (size_t at = ceiling; at > floor; --at) {
    if (at < text.size() && is_cut(text, at)) return at;
  }
  return floor;
}

}  // namespace whelp::bpe
