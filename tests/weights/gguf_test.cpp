#include <gtest/gtest.h>

#include <algorithm>

#include "support/bad_input.h"
#include "support/gguf_reader.h"
#include "support/models.h"
#include "support/temp_folder.h"
#include "weights/gguf_model.h"
#include "weights/gguf_tokenizer.h"

namespace whelp {
namespace {

using Numbers = std::vector<double>;
using Floats = std::vector<float>;
using Texts = std::vector<std::string>;
using enum TokenKind;

/// Each weight is the number of its row.
HostTensor row_numbers(const Parameter& parameter) {
  HostTensor weight = HostTensor::zeros({DType::f32, parameter.shape});
  const int64_t length = weight.type.elements() / parameter.shape[0];
  for (int64_t row = 0; row < parameter.shape[0]; ++row) {
    std::ranges::fill(weight.as<float>().subspan(row * length, length), static_cast<float>(row));
  }
  return weight;
}

LlamaConfig small_llama(LlamaConfig::Family family = LlamaConfig::Family::llama) {
  return {.family = family,
          .vocabulary = 258,
          .context = 16,
          .layers = 1,
          .heads = 8,
          .key_heads = 2,
          .head_size = 4,
          .width = 32,
          .hidden = 40,
          .attention_bias = family == LlamaConfig::Family::llama};
}

Vocabulary pieces() {
  return {.style = Vocabulary::Style::kSentencePiece,
          .family = "default",
          .prefix_space = true,
          .tokens = {"<unk>", "<s>", "</s>", "<0xFF>", "a", "b", "aba", "ab", "ba", "", "[PAD9]"},
          .kinds = {kUnknown, kSpecial, kSpecial, kByte, kNormal, kNormal, kNormal, kNormal, kNormal, kUnused, kAdded},
          .merges = {{5, 4}, {7, 4}, {4, 5}, {4, 8}}};
}

class GgufModel : public testing::Test {
 protected:
  GgufReader exported(const Architecture& model, const Mix* mix = nullptr) {
    write_gguf_model(folder_ / "a", model, *byte_tokenizer(), row_numbers,
                     mix != nullptr ? block_types(model, *mix) : BlockTypes{}, mix, on_notice_);
    return GgufReader(folder_ / "a");
  }

  GgufReader exported(const Vocabulary& vocabulary, const TokenizerInfo& info = {}) {
    GgufMetadata metadata;
    add_gguf_tokenizer(metadata, vocabulary, info, std::ssize(vocabulary.tokens) + 1, on_notice_);
    write_gguf(folder_ / "a", metadata, {});
    return GgufReader(folder_ / "a");
  }

  std::string notices;

 private:
  TempFolder folder_;
  NoticeCallback on_notice_ = [this](std::string_view notice) { notices += notice; };
};

TEST_F(GgufModel, TransposesGpt2sSquareMatrices) {
  const GgufReader file = exported(Gpt2({.vocabulary = 256, .context = 8, .layers = 1, .heads = 1, .width = 8}));
  const Floats& square = file.tensors.at("blk.0.attn_output.weight").values;
  EXPECT_EQ(Floats(square.begin(), square.begin() + 9), (Floats{0, 1, 2, 3, 4, 5, 6, 7, 0}));
  EXPECT_EQ(file.tensors.at("blk.0.ffn_up.weight").sizes, (Shape{8, 32}));
  EXPECT_EQ(file.tensors.at("position_embd.weight").values[1], 0);
  EXPECT_EQ(file.tensors.at("position_embd.weight").type, 0);
  EXPECT_EQ(file.tensors.size(), 16);
  EXPECT_EQ(file.numbers.at("tokenizer.ggml.eos_token_id"), Numbers{255});
}

TEST_F(GgufModel, InterleavesQueriesAndKeysOnlyForLlama) {
  const Floats plain{0, 1, 2, 3, 4, 5, 6, 7};
  const GgufReader llama = exported(Llama(small_llama()));
  EXPECT_EQ(llama.tensors.at("blk.0.attn_k.bias").values, (Floats{0, 2, 1, 3, 4, 6, 5, 7}));
  EXPECT_EQ(llama.tensors.at("blk.0.attn_q.weight").values[size_t{29} * 32], 30);
  EXPECT_EQ(llama.tensors.at("blk.0.attn_v.bias").values, plain);
  EXPECT_FALSE(llama.tensors.contains("output.weight"));
  EXPECT_EQ(exported(Llama(small_llama(LlamaConfig::Family::qwen2))).tensors.at("blk.0.attn_k.bias").values, plain);
}

TEST_F(GgufModel, GivesLlama3ScalingAsDivisors) {
  LlamaConfig config = small_llama();
  config.rope_scaling = Llama3Scaling{.factor = 8, .original_context = 64};
  EXPECT_EQ(exported(Llama(config)).tensors.at("rope_freqs.weight").values, (Floats{1, 8}));
  config.family = LlamaConfig::Family::qwen2;
  config.attention_bias = false;
  EXPECT_TRUE(refuses([&] { exported(Llama(config)); }, {"qwen2", "RoPE scaling", "hf"}));
}

TEST_F(GgufModel, AddsAModulesOffset) {
  Family family = *find_family("llama");
  family.read = [read = family.read](ConfigReader& file) {
    ModelSpec spec = read(file);
    spec.gguf = [plain = spec.gguf] {
      GgufLayout layout = plain();
      layout.modules.at("model.norm").offset = 1;
      return layout;
    };
    return spec;
  };
  const GgufReader file = exported(Architecture::read(family, small_llama().json(), "config"));
  EXPECT_EQ(file.tensors.at("output_norm.weight").values[3], 4);
  EXPECT_EQ(file.tensors.at("blk.0.ffn_norm.weight").values[3], 3);
}

TEST_F(GgufModel, LeavesRaggedRowsInF16AndVectorsInF32) {
  const GgufReader file = exported(Llama(small_llama()), find_mix("q8_0"));
  EXPECT_EQ(file.tensors.at("blk.0.ffn_up.weight").type, 8);
  EXPECT_EQ(file.tensors.at("blk.0.ffn_down.weight").type, 1);
  EXPECT_EQ(file.tensors.at("blk.0.ffn_norm.weight").type, 0);
  EXPECT_EQ(file.numbers.at("general.file_type"), Numbers{7});
  EXPECT_TRUE(mentions(notices, {"1 tensor in f16"}));
}

TEST_F(GgufModel, ScoresPiecesByTheirFirstMergeAndNamesTheGaps) {
  const GgufReader file = exported(pieces(), {{.begin = 1, .ends = {2}, .first = {1}}, "{{ x }}"});
  EXPECT_EQ(file.numbers.at("tokenizer.ggml.scores"), (Numbers{-4, -4, -4, -4, -4, -4, -1, -2, 0, -4, -4, -4}));
  EXPECT_EQ(file.numbers.at("tokenizer.ggml.token_type"), (Numbers{2, 3, 3, 6, 1, 1, 1, 1, 1, 5, 4, 5}));
  const Texts& tokens = file.texts.at("tokenizer.ggml.tokens");
  EXPECT_EQ(Texts(tokens.begin() + 9, tokens.end()), (Texts{"[PAD9]_", "[PAD9]", "[PAD11]"}));
  EXPECT_EQ(file.numbers.at("tokenizer.ggml.add_bos_token"), Numbers{1});
  EXPECT_EQ(file.texts.at("tokenizer.chat_template"), Texts{"{{ x }}"});
}

TEST_F(GgufModel, KeepsThreeEndTokensBesideThoseThatLlamaCppKnows) {
  Vocabulary vocabulary = pieces();
  vocabulary.tokens[10] = "<|im_end|>";
  const GgufReader file = exported(vocabulary, {{.ends = {2, 10, 1, 0, 4}}});
  EXPECT_EQ(file.numbers.at("tokenizer.ggml.eos_token_id"), Numbers{2});
  EXPECT_EQ(file.numbers.at("tokenizer.ggml.eot_token_id"), Numbers{1});
  EXPECT_EQ(file.numbers.at("tokenizer.ggml.eom_token_id"), Numbers{0});
  EXPECT_TRUE(mentions(notices, {"will not stop at 'a'"}));
}

TEST_F(GgufModel, RefusesTokenizersThatLlamaCppWouldNotFollow) {
  const auto changed = [&](auto change) {
    return [this, change] {
      Vocabulary vocabulary = pieces();
      change(vocabulary);
      exported(vocabulary);
    };
  };
  EXPECT_TRUE(refuses(changed([](Vocabulary& v) { v.family.clear(); }), {"other tokens", R"(format = "hf")"}));
  EXPECT_TRUE(refuses([&] { exported(Vocabulary{.tokens = {"a", "aa"}, .kinds = {kNormal, kNormal}}); }, {"other"}));
  EXPECT_TRUE(refuses(changed([](Vocabulary& v) { v.tokens[10] = "ab"; }), {"two tokens", "'ab'"}));
  EXPECT_TRUE(refuses(changed([](Vocabulary& v) { v.tokens[3] = "<0x00>"; }), {"eos_token"}));
  EXPECT_TRUE(refuses(changed([](Vocabulary& v) { v.style = Vocabulary::Style::kByteLevel; }), {"a space"}));
  EXPECT_TRUE(refuses([&] { exported(pieces(), {{.ends = {2}, .first = {1, 1}}}); }, {"one token before"}));
  EXPECT_TRUE(refuses([&] { exported(pieces(), {{.ends = {2}, .last = {1}}}); }, {"EOS token after"}));
}

}  // namespace
}  // namespace whelp
