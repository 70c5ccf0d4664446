#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "models/families/shared/transformer.h"
#include "models/passes.h"
#include "support/bad_input.h"
#include "support/models.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr LlamaConfig kTiny{
    .vocabulary = 8, .context = 16, .layers = 2, .heads = 4, .key_heads = 2, .head_size = 4, .width = 16, .hidden = 24};

json patched(json config, std::string_view patch) {
  config.update(json::parse(patch));
  return config;
}

Architecture read_patched(std::string_view patch) {
  return read_architecture(patched(Llama(kTiny).config_json(), patch), "'config.json'");
}

/// With a value for each of the family's own settings that has no default.
Architecture small_one_of(const Family& family) {
  SettingValues run{{"layers", 2}, {"heads", 2}, {"width", 8}, {"context", 16}, {"dropout", 0.0}};
  for (const FamilySetting& own : family.settings) {
    run.emplace(own.name, own.initial == SettingValue(0) ? SettingValue(2) : own.initial);
  }
  return Architecture::from_scratch(family, 11, run);
}

TEST(EveryFamily, ReadsTheConfigThatItWrites) {
  for (const Family& family : families()) {
    SCOPED_TRACE(family.model_type);
    const Architecture model = small_one_of(family);
    const Architecture again = read_architecture(json::parse(model.config_json().dump()), "config");
    EXPECT_EQ(again.config_json(), model.config_json());
    EXPECT_EQ(again.checksum(), model.checksum());
    EXPECT_EQ(again.fixed_settings().at("width"), SettingValue(8));
  }
}

TEST(EveryFamily, SaysWhatARunMayChange) {
  for (const Family& family : families()) {
    SCOPED_TRACE(family.model_type);
    const Architecture model = small_one_of(family);
    const Architecture changed = model.with({{"dropout", 0.25}, {"context", 32}});
    EXPECT_EQ(changed.sizes().dropout, 0.25);
    EXPECT_EQ(changed.context(), 32);
    EXPECT_EQ(
        std::ranges::equal(parameters_of(changed), parameters_of(model), {}, &Parameter::shape, &Parameter::shape),
        family.context_may_grow);
    EXPECT_EQ(memory_of(model).is_all_state(), family.carries_state);
  }
}

TEST(EveryFamily, MarksItsEmbeddingAndItsHead) {
  for (const Family& family : families()) {
    const std::vector<Parameter> parameters = parameters_of(small_one_of(family));
    EXPECT_GE(std::ranges::count(parameters, true, &Parameter::is_embedding), 1) << family.model_type;
    EXPECT_EQ(std::ranges::count(parameters, true, &Parameter::is_head), 1) << family.model_type;
  }
}

TEST(EveryFamily, GivesEachParameterItsOwnNameInGguf) {
  for (const Family& family : families()) {
    const Architecture model = small_one_of(family);
    if (!model.has_gguf() || family.model_type == "bitnet") continue;  // which only says why it has no layout
    std::set<std::string> names;
    for (const Parameter& parameter : parameters_of(model)) {
      for (const GgufLayout::Module& tensor : model.gguf().tensors_for(parameter.name)) {
        EXPECT_TRUE(names.insert(tensor.name).second) << parameter.name;
      }
    }
  }
}

TEST(Families, HaveOneDefault) { EXPECT_EQ(std::ranges::count(families(), true, &Family::is_default), 1); }

TEST(Gpt2Config, RefusesSizesThatMakeNoModel) {
  EXPECT_TRUE(refuses([] { Gpt2({.heads = 5}); }, {"768", "multiple", "5"}));
  EXPECT_TRUE(refuses([] { Gpt2({.heads = 1}); }, {"at most 512", "768"}));
  EXPECT_TRUE(refuses([] { Gpt2({.context = 0}); }, {"context", "from 1 to"}));
  EXPECT_TRUE(refuses([] { Gpt2({.dropout = 1}); }, {"dropout"}));
}

TEST(Gpt2Config, WritesOneDropoutRateInThreePlaces) {
  const json config = Gpt2({.layers = 1, .dropout = 0.2F}).config_json();
  for (const char* key : {"resid_pdrop", "embd_pdrop", "attn_pdrop"}) EXPECT_EQ(config[key], 0.2) << key;
}

TEST(LlamaConfig, RoundTripsInEachFamily) {
  for (const char* patch : {R"({"attention_bias": true, "mlp_bias": true, "rope_theta": 5e5, "head_dim": 6})",
                            R"({"model_type": "qwen2"})", R"({"model_type": "qwen3", "tie_word_embeddings": false})",
                            R"({"rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,
                                "high_freq_factor": 4, "original_max_position_embeddings": 16}})"}) {
    const json written = read_patched(patch).config_json();
    EXPECT_EQ(patched(written, patch), written);
    EXPECT_EQ(read_architecture(written, "config").config_json(), written);
  }
}

TEST(LlamaConfig, FindsThetaInEitherPlace) {
  for (const char* patch :
       {R"({"rope_theta": 500, "rope_scaling": null})", R"({"rope_theta": 500, "rope_scaling": {"type": "default"}})",
        R"({"rope_parameters": {"rope_theta": 500, "rope_type": "default"}, "rope_scaling": null})"}) {
    const json written = read_patched(patch).config_json();
    EXPECT_EQ(written["rope_theta"], 500) << patch;
    EXPECT_FALSE(written.contains("rope_scaling"));
  }
}

TEST(LlamaConfig, RefusesTheKeyAtFault) {
  const std::vector<std::pair<const char*, std::string_view>> cases{
      {R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "dynamic"},
      {R"({"rope_parameters": {"rope_type": "yarn"}})", "yarn"},
      {R"({"rope_parameters": {"mrope_section": [1, 1]}})", "mrope_section"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "partial_rotary_factor"},
      {R"({"rope_scaling": {"rope_type": "llama3", "factor": 8}})", "low_freq_factor"},
      {R"({"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 5}})", "differ"},
      {R"({"rope_scaling": "llama3"})", "rope_"},
      {R"({"rope_theta": 0})", "rope_theta"},
      {R"({"rope_interleaved": true})", "rope_interleaved"},
      {R"({"hidden_act": "prelu"})", "hidden_act"},
      {R"({"sliding_window": 8})", "sliding_window"},
      {R"({"model_type": "qwen2", "use_sliding_window": true})", "use_sliding_window"},
      {R"({"model_type": "qwen3", "layer_types": ["full_attention", "sliding_attention"]})", "sliding_attention"},
      {R"({"model_type": 7})", "qwen3"},
      {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"num_attention_heads": 3, "num_key_value_heads": 2})", "multiple"},
      {R"({"num_attention_heads": 0, "head_dim": null})", "heads"},
      {R"({"head_dim": 5})", "even"},
      {R"({"attention_bias": 1})", "attention_bias"},
      {R"({"rms_norm_eps": 0})", "epsilon"}};
  for (const auto& [patch, cause] : cases) EXPECT_TRUE(refuses([&] { read_patched(patch); }, {"config.json", cause}));
  EXPECT_NO_THROW(read_patched(R"({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": false})"));
}

TEST(LlamaConfig, TakesTheMostLayers) {
  EXPECT_EQ(read_patched(R"({"model_type": "qwen3", "num_hidden_layers": 1024})").sizes().layers, 1024);
}

TEST(TransformerFamily, MayReadAKeyThatOthersRefuse) {
  const Family family = transformer_family("windowed", "Windowed", "", [](ConfigReader& file) {
    const TransformerConfig config = read_transformer(file, {});
    const int window = file.size("sliding_window", 4096);
    const auto block = [window](const nn::Scope& scope, const nn::Value& x, const TransformerConfig& own, int layer) {
      nn::AttentionOptions options = attention_options(own);
      if (layer == 0) options.window = window;
      return x + self_attention(scope / "self_attn", x, own, options);
    };
    return transformer_model(config, block, nullptr);
  });
  const Architecture model = Architecture::read(family, patched(kTiny.json(), R"({"sliding_window": 8})"), "config");
  EXPECT_EQ(memory_of(model).windows(), (std::set{8, kNoWindow}));
  EXPECT_EQ(model.config_json()["sliding_window"], 8);
  EXPECT_FALSE(model.has_gguf());
}

}  // namespace
}  // namespace whelp
