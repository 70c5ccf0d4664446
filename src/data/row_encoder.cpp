#include "data/row_encoder.h"

#include <algorithm>

#include "core/error.h"
#include "text/chat_encoding.h"

namespace whelp {
namespace {

/// The first token that reaches past this byte. One that holds both a prompt's end and an answer's start is scored.
int64_t first_token_after(const Encoding& encoding, size_t byte, size_t text_bytes) {
  const auto& offsets = encoding.offsets;
  auto next = std::ranges::lower_bound(offsets, byte);
  if (next != offsets.begin() && (next == offsets.end() ? text_bytes : *next) > byte) --next;
  return next - offsets.begin();
}

}  // namespace

RowEncoder::RowEncoder(const Tokenizer& tokenizer, bool special_tokens)
    : tokenizer_(tokenizer), special_tokens_(special_tokens) {
  if (tokenizer.roles().ends.empty()) {
    no_template_ =
        "a chat needs a token that ends each turn, and this tokenizer has none; give --tokenizer bpe:N, or a "
        "pretrained --model";
    return;
  }
  try {
    template_ = chat_template_of(tokenizer);
  } catch (const InputError& error) {
    no_template_ = error.what();
  }
}

EncodedRow RowEncoder::encode(const Row& row) const {
  EncodedRow encoded = row.kind == Row::Kind::kChat ? encode_chat(row) : encode_text(row);
  // Nothing predicts a first token.
  if (!encoded.answers.empty() && encoded.answers.back() < 2) encoded.answers.clear();
  return encoded;
}

EncodedRow RowEncoder::encode_text(const Row& row) const {
  if (row.text.empty()) return {};
  const TokenRoles& roles = tokenizer_.roles();
  std::string text = row.prompt + row.text;
  if (roles.ends.empty() && text.back() != '\n') text += '\n';

  const EncodeOptions options{.special_tokens = special_tokens_, .threads = 1};
  EncodedRow encoded{roles.first};
  std::vector<int32_t> ids;
  int64_t answer = 0;
  if (row.kind == Row::Kind::kDocument) {
    ids = tokenizer_.encode(text, options).span().ids();
  } else {
    const TextSpan span{text};
    Encoding encoding = tokenizer_.encode_spans({&span, 1}, options);
    answer = first_token_after(encoding, row.prompt.size(), text.size());
    ids = std::move(encoding.ids);
  }
  // A text may spell its own first and last token.
  if (!ids.empty() && encoded.ids == std::vector{ids.front()}) encoded.ids.clear();
  if (row.kind == Row::Kind::kCompletion) answer = std::max<int64_t>(answer + std::ssize(encoded.ids), 1);
  encoded.ids.insert(encoded.ids.end(), ids.begin(), ids.end());
  if (!roles.ends.empty() && (ids.empty() || std::ranges::count(roles.ends, ids.back()) == 0)) {
    encoded.ids.push_back(roles.ends.front());
  }
  if (answer < std::ssize(encoded.ids)) encoded.answers = {answer, std::ssize(encoded.ids)};
  return encoded;
}

EncodedRow RowEncoder::encode_chat(const Row& row) const {
  if (!template_) refuse("{}", no_template_);
  const auto is_answer = [](const ChatMessage& message) {
    return message.role == "assistant" && !(message.content.empty() && message.extra_json.empty());
  };
  if (std::ranges::none_of(row.messages, is_answer)) return {};
  const RenderedChat chat =
      template_->render(row.messages, {.find_answers = true, .variables_json = row.variables_json});
  Encoding encoding = encode_rendered(chat, tokenizer_);

  EncodedRow encoded{.is_chat = true};
  for (size_t i = row.given_answers; i < chat.answers.size(); ++i) {
    const int64_t begin = std::max(first_token_after(encoding, chat.answers[i].begin, chat.text.size()),
                                   encoded.answers.empty() ? 1 : encoded.answers.back());
    const int64_t end = std::ranges::lower_bound(encoding.offsets, chat.answers[i].end) - encoding.offsets.begin();
    if (begin < end) encoded.answers.insert(encoded.answers.end(), {begin, end});
  }
  encoded.ids = std::move(encoding.ids);
  return encoded;
}

}  // namespace whelp
