#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "device/runtime.h"
#include "models/architecture.h"

// A few tokens' rows of the embedding and the head can train by themselves, as with PEFT's trainable_token_indices.
// They are a small matrix, which a constant selector with a 1 at (token, row) adds to the table wherever that is read.
// So their gradient and their optimizer's state are small too. A frozen table holds zeros in their place.

namespace whelp {

/// The name of a table's trainable rows is its module's, followed by this.
constexpr std::string_view kTokenRows = ".token_adapter.trainable_tokens_delta";

/// The names of the output head, and of the table of tokens, in a GPT-2 or a Llama.
constexpr const char* kHead = "lm_head.weight";
bool is_embedding(std::string_view name);

inline bool is_token_rows(const Parameter& parameter) { return parameter.name.ends_with(kTokenRows); }
/// Whether it is the embedding of a GPT-2 or a Llama, or a head that is not tied to that.
bool is_token_table(const Parameter& parameter);
/// The trainable rows of so many tokens.
Parameter token_rows_of(const Parameter& table, int64_t count);

struct TokenRows {
  /// What they add to the result of `embedding`.
  [[nodiscard]] Value embeddings(Value tokens) const;
  /// What they add to the result of `output_head`.
  [[nodiscard]] Value logits(Value hidden, bool upcast = false) const;

  /// [tokens, width] and [the table's rows, tokens], padded with zeros.
  Value rows, selector;
};

/// Gives each token table of a graph that ends in its logits the trainable rows of so many tokens.
void add_token_rows(const Scope& root, int64_t count);
void write_token_selector(Runtime& runtime, int64_t vocabulary, std::span<const int32_t> tokens);

/// A model whose weights all train, and some of whose tokens have trainable rows on top. It is saved as its base, with
/// those added to the tables.
class WithTokenRows final : public Architecture {
 public:
  WithTokenRows(std::shared_ptr<const Architecture> base, std::vector<int32_t> tokens)
      : base_(std::move(base)), tokens_(std::move(tokens)) {}

  [[nodiscard]] const Architecture& base() const { return *base_; }
  [[nodiscard]] const std::vector<int32_t>& tokens() const { return tokens_; }
  [[nodiscard]] int64_t vocabulary() const override { return base_->vocabulary(); }
  [[nodiscard]] int64_t context() const override { return base_->context(); }
  [[nodiscard]] Value logits(const Scope& root, Value tokens) const override;
  [[nodiscard]] nlohmann::json config_json() const override;

 private:
  std::shared_ptr<const Architecture> base_;
  std::vector<int32_t> tokens_;
};

}  // namespace whelp
