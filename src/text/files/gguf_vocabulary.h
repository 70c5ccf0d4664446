#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "io/gguf_file.h"
#include "text/tokenizer.h"

namespace whelp {

/// tokenizer.ggml.token_type counts from 1 in this order.
constexpr std::array kGgufTokenKinds{TokenKind::kNormal, TokenKind::kUnknown, TokenKind::kSpecial,
                                     TokenKind::kAdded,  TokenKind::kUnused,  TokenKind::kByte};

constexpr std::array kGgufEndKeys{"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                  "tokenizer.ggml.eom_token_id"};
/// llama.cpp stops at these whatever the file says.
constexpr std::array<std::string_view, 5> kGgufKnownEnds{"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>",
                                                         "<|eom_id|>"};
/// llama.cpp has no key for rstrip. In a model that is named after Phi-3, it gives it to all added tokens but these.
constexpr std::array<std::string_view, 3> kPlainInPhi3{"<unk>", "<s>", "<|endoftext|>"};

/// It splits text as llama.cpp does, and has the file's EOS tokens, chat template and sampling settings.
std::unique_ptr<Tokenizer> read_gguf_tokenizer(const GgufFile& file);

}  // namespace whelp
