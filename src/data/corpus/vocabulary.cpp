#include "data/corpus/vocabulary.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/mentions.h"
#include "data/rows/rows.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

void read_texts(const Corpus& corpus, const std::function<void(std::string_view)>& on_text) {
  Notes unheard;
  if (corpus.kind() == Corpus::Kind::kTokens) {
    refuse("{} holds tokens, and no text to take a vocabulary from; give a {} whose tokenizer wrote them",
           corpus.inputs()[0].name, option("model"));
  }
  if (corpus.kind() == Corpus::Kind::kText) {
    corpus.read_text([&](const Input& /*input*/, std::string_view text) { on_text(text); }, unheard);
    return;
  }
  bool is_empty = true;
  const auto take = [&](const Record& record) {
    Row row;
    try {
      row = parse_row(record.json, corpus.options().rows);
    } catch (const InputError& error) {
      refuse("{}: {}", record.place(), error);
    }
    if (row.kind != Row::Kind::kChat) on_text(row.prompt + row.text + '\n');
    for (const ChatMessage& message : row.messages) on_text(message.role + '\n' + message.content + '\n');
    is_empty = false;
  };
  corpus.read_records(take, unheard);
  if (is_empty) refuse("there are no rows in {}; {}", corpus.name(), accepted_rows());
}

/// Every n-th part of a text of unknown length: n doubles whenever there are too many.
class Sample {
 public:
  explicit Sample(size_t max_bytes) : part_bytes_(std::max<size_t>(max_bytes / kMaxParts, 8)) {}

  void add(std::string_view text) {
    while (!text.empty()) {
      size_t count = std::min(text.size(), part_bytes_ - open_.size());
      while (count < text.size() && continues_character(text[count])) ++count;
      open_.append(text.substr(0, count));
      text.remove_prefix(count);
      if (open_.size() >= part_bytes_) close_part();
    }
  }

  [[nodiscard]] std::string text() && {
    std::string all;
    for (std::string& part : parts_) all += std::exchange(part, {});
    return std::move(all) + open_;
  }

 private:
  static constexpr size_t kMaxParts = 1024;

  void close_part() {
    if (seen_++ % stride_ == 0) parts_.push_back(open_);
    open_.clear();
    if (parts_.size() < kMaxParts) return;
    for (size_t i = 1; i < kMaxParts / 2; ++i) parts_[i] = std::move(parts_[2 * i]);
    parts_.resize(kMaxParts / 2);
    stride_ *= 2;
  }

  size_t part_bytes_;
  std::vector<std::string> parts_;
  std::string open_;
  size_t seen_ = 0;
  size_t stride_ = 1;
};

}  // namespace

std::unique_ptr<Tokenizer> characters_of(std::span<const Corpus* const> corpora) {
  constexpr size_t kCodePoints = 0x110000;
  std::vector<uint8_t> seen(kCodePoints);
  std::string characters;
  const auto take = [&](std::string_view text) {
    while (!text.empty()) {
      const auto first = static_cast<unsigned char>(text[0]);
      const auto [code_point, length] = first < 0x80 ? Character{first, 1} : first_character(text);
      if (length == 0) throw UnknownText(text, 0);
      if (std::exchange(seen[code_point], 1) == 0) characters.append(text.substr(0, length));
      text.remove_prefix(length);
    }
  };
  for (const Corpus* corpus : corpora) read_texts(*corpus, take);
  return character_tokenizer(std::array<std::string_view, 1>{characters});
}

std::unique_ptr<Tokenizer> learn_from(const Corpus& corpus, int64_t size, size_t sample_bytes) {
  Sample sample(sample_bytes);
  read_texts(corpus, [&](std::string_view text) { sample.add(text); });
  const std::string text = std::move(sample).text();
  return learn_tokenizer(std::array<std::string_view, 1>{text}, size);
}

}  // namespace whelp
