#include <nlohmann/json.hpp>

#include "io/json.h"
#include "models/passes.h"
#include "support/bad_input.h"
#include "support/models.h"
#include "support/temp_folder.h"
#include "weights/model_saving.h"
#include "weights/model_store.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Tensors = std::map<std::string, HostTensor>;

constexpr LlamaConfig kTiny{
    .vocabulary = 8, .context = 32, .layers = 2, .heads = 2, .key_heads = 1, .head_size = 4, .width = 8, .hidden = 12};

json patched(json config, std::string_view patch) {
  config.update(json::parse(patch));
  return config;
}

HostTensor drawn(const Parameter& parameter) {
  HostTensor tensor = HostTensor::zeros({DType::f32, parameter.shape});
  Random(1).fork(parameter.name).fill_normal(tensor.as<float>(), 0, 1);
  return tensor;
}

Tensors read_tensors(const fs::path& path) {
  const SafetensorsFile file(path);
  Tensors tensors;
  for (const auto& [name, entry] : file.entries()) tensors[name] = file.read(name);
  return tensors;
}

void write_tensors(const fs::path& path, const Tensors& tensors) {
  std::vector<TensorToWrite> list;
  for (const auto& entry : tensors) list.push_back({entry.first, entry.second.type, [&] { return entry.second; }});
  write_safetensors(path, list);
}

/// A tiny Llama in "base", and an adapter for it in "adapter".
class PretrainedTest : public ::testing::Test {
 protected:
  PretrainedTest() {
    save_model_folder(base, *model, *tokenizer, drawn);
    save_model_folder(adapter, model->with_lora({.rank = 3, .scale = 2}), *tokenizer, drawn, {.base = base.string()});
  }

  void expect_the_weights() const {
    const ModelStore opened(base);
    for (const Parameter& parameter : parameters_of(*model)) {
      EXPECT_EQ(opened.weight(parameter).bytes, drawn(parameter).bytes) << parameter.name;
    }
  }

  /// Gives the index.
  json shard() const {  // NOLINT(*-nodiscard)
    std::map<std::string, Tensors> shards;
    json index;
    for (const auto& [name, tensor] : read_tensors(base / kWeightsFile)) {
      const std::string file = name.starts_with("model.layers.1") ? "two.safetensors" : "one.safetensors";
      shards[file][name] = tensor;
      index["weight_map"][name] = file;
    }
    for (const auto& [file, tensors] : shards) write_tensors(base / file, tensors);
    fs::remove(base / kWeightsFile);
    write_json(base / kShardIndexFile, index);
    return index;
  }

  static ::testing::AssertionResult is_refused(const fs::path& path, std::initializer_list<std::string_view> parts) {
    return refuses([&] { ModelStore{path}; }, parts);
  }

  /// Any other exception fails the test.
  void mutate(const fs::path& file, int rounds) const {
    const std::string whole = read_file(file);
    Random random(3);
    int refused = 0;
    for (int round = 0; round < rounds; ++round) {
      folder.write(file, mutated(whole, random));
      try {
        const ModelStore opened(file.parent_path());
        for (const Parameter& parameter : parameters_of(opened.architecture().base())) {
          ASSERT_EQ(opened.merged_weight(parameter).type.shape, parameter.shape);
        }
      } catch (const InputError&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, rounds / 2);
    folder.write(file, whole);
  }

  TempFolder folder;
  fs::path base = folder / "base";
  fs::path adapter = folder / "adapter";
  std::shared_ptr<const Llama> model = std::make_shared<Llama>(kTiny);
  std::unique_ptr<Tokenizer> tokenizer = character_tokenizer(std::array<std::string_view, 1>{"abcdef"});
};

TEST_F(PretrainedTest, TakesBareKeysBuffersAndEitherNameOfTheEmbedding) {
  Tensors bare{{"layers.0.self_attn.rotary_emb.inv_freq", HostTensor::zeros({DType::f32, {2}})}};
  for (const auto& [name, tensor] : read_tensors(base / kWeightsFile)) bare[name.substr(name.find('.') + 1)] = tensor;
  bare["lm_head.weight"] = bare.at("embed_tokens.weight");
  write_tensors(base / kWeightsFile, bare);
  expect_the_weights();
  bare.erase("embed_tokens.weight");
  write_tensors(base / kWeightsFile, bare);
  expect_the_weights();
  write_json(base / kConfigFile, patched(model->config_json(), R"({"tie_word_embeddings": false})"));
  EXPECT_TRUE(is_refused(base, {"no embedding"}));
}

TEST_F(PretrainedTest, ReadsOnlyIndexedShardsAndNamesABadOne) {
  shard();
  folder.write("base/stray.safetensors", "not read");
  expect_the_weights();
  const std::string whole = read_file(base / "two.safetensors");
  const std::vector<std::pair<std::string, std::string_view>> cases{
      {whole.substr(0, whole.size() - 1), "truncated"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"},
      {"\x80\x02}q", "pickle"},
      {read_file(base / "one.safetensors"), "lacks it"}};
  for (const auto& [contents, cause] : cases) {
    folder.write("base/two.safetensors", contents);
    EXPECT_TRUE(is_refused(base, {"two.safetensors", cause}));
  }
  fs::remove(base / "two.safetensors");
  EXPECT_TRUE(is_refused(base, {"'two.safetensors', which is missing"}));
  fs::rename(base / kShardIndexFile, base / "pytorch_model.bin.index.json");
  EXPECT_TRUE(is_refused(base, {"pickle"}));
}

TEST_F(PretrainedTest, AShardCannotLieOutsideItsFolder) {
  json index = shard();
  for (const json& name :
       {json("../base/one.safetensors"), json((base / "one.safetensors").string()), json(".."), json(""), json(1)}) {
    index["weight_map"]["model.norm.weight"] = name;
    write_json(base / kShardIndexFile, index);
    EXPECT_TRUE(is_refused(base, {kShardIndexFile, "not the name of a file in its folder"}));
  }
}

TEST_F(PretrainedTest, SavesTheIdsThatTransformersStopsAt) {
  EXPECT_FALSE(fs::exists(base / "generation_config.json"));
  tokenizer->set_info({.roles = {.begin = 1, .ends = {4, 2}, .padding = 4},
                       .files = {{"generation_config.json", R"({"top_k": 20, "eos_token_id": 2})"}}});
  save_model_folder(base, *model, *tokenizer, drawn);
  const char* ids = R"({"bos_token_id": 1, "eos_token_id": [4, 2], "pad_token_id": 4})";
  EXPECT_EQ(read_json_object(base / kConfigFile), patched(model->config_json(), ids));
  EXPECT_EQ(read_json_object(base / "generation_config.json"), patched({{"top_k", 20}}, ids));
  EXPECT_EQ(ModelStore(base).tokenizer().roles().ends, (std::vector{4, 2}));
}

TEST_F(PretrainedTest, AnAdapterRoundTripsAndMerges) {
  EXPECT_FALSE(fs::exists(adapter / kWeightsFile) || fs::exists(adapter / kConfigFile));
  const json config = read_json_object(adapter / kAdapterConfigFile);
  EXPECT_EQ(config["lora_alpha"], 6);
  EXPECT_EQ(config["target_modules"].size(), 7);

  fs::remove(adapter / "tokenizer.json");
  const ModelStore opened(adapter);
  EXPECT_EQ(opened.base_name(), fs::canonical(base));
  EXPECT_EQ(opened.architecture().lora()->modules.size(), 14);
  const std::string module = "model.layers.1.mlp.up_proj";
  const Parameter matrix{.name = module + ".weight", .shape = {12, 8}, .hidden = HiddenLayout::outputs_by_inputs};
  const std::vector<double> a = drawn({module + ".lora_A.weight", {3, 8}}).values();
  const std::vector<double> b = drawn({module + ".lora_B.weight", {12, 3}}).values();
  const std::vector<double> merged = opened.merged_weight(matrix).values();
  std::vector<double> expected = drawn(matrix).values();
  for (size_t i = 0; i < expected.size(); ++i) {
    for (size_t k = 0; k < 3; ++k) expected[i] += 2 * b[i / 8 * 3 + k] * a[k * 8 + i % 8];
    EXPECT_NEAR(merged[i], expected[i], 1e-5);
  }
}

TEST_F(PretrainedTest, AnAdapterSpellsOutSomeModulesAndItsBasesRevision) {
  const json config =
      adapter_config_json(model->with_lora({.modules = {"model.layers.1.mlp.up_proj"}}), "org/name@v2", adapter);
  EXPECT_EQ(config["target_modules"], json::array({"model.layers.1.mlp.up_proj"}));
  EXPECT_EQ(config["base_model_name_or_path"], "org/name");
  EXPECT_EQ(config["revision"], "v2");
}

TEST_F(PretrainedTest, RefusesAnAdapterByTheSettingAtFault) {
  const json config = read_json_object(adapter / kAdapterConfigFile);
  const auto based_on = [](const fs::path& path) { return json{{"base_model_name_or_path", path.string()}}.dump(); };
  const std::vector<std::pair<std::string, std::string_view>> cases{
      {R"({"use_dora": true})", "use_dora"},
      {R"({"modules_to_save": ["lm_head"]})", "modules_to_save"},
      {R"({"bias": "all"})", "bias"},
      {R"({"rank_pattern": {"q_proj": 2}})", "rank_pattern"},
      {R"({"alpha_pattern": {"q_proj": 2}})", "alpha_pattern"},
      {R"({"init_lora_weights": "pissa"})", "pissa"},
      {R"({"a_new_variant": true})", "a_new_variant"},
      {R"({"peft_type": "IA3"})", "IA3"},
      {R"({"task_type": "SEQ_CLS"})", "SEQ_CLS"},
      {R"({"target_modules": ["q_proj"]})", "down_proj"},
      {R"({"trainable_token_indices": [1]})", "lacks those rows"},
      {R"({"r": 4})", "f32[4, 8]"},
      {R"({"r": 0})", "r must be"},
      {R"({"lora_alpha": 1e300})", "lora_alpha"},
      {R"({"base_model_name_or_path": null})", "base_model_name_or_path"},
      {based_on(folder / "moved"), "moved"},
      {based_on(adapter), "an adapter too"}};
  for (const auto& [patch, cause] : cases) {
    write_json(adapter / kAdapterConfigFile, patched(config, patch));
    EXPECT_TRUE(is_refused(adapter, {kAdapterConfigFile, cause}));
  }
}

TEST_F(PretrainedTest, RefusesTrainableTokensThatDoNotFitTheirRows) {
  save_model_folder(adapter, model->with_lora({.rank = 3}).with_trainable_tokens({4, 1}), *tokenizer, drawn,
                    {.base = base.string()});
  EXPECT_NO_THROW(ModelStore{adapter});
  const json config = read_json_object(adapter / kAdapterConfigFile);
  const std::vector<std::pair<std::string, std::string_view>> cases{
      {"[1, 1]", "each once"},     {"[1, -2]", "-2"},    {"[1, 2.5]", "2.5"}, {"[1, 1e99]", "must hold ids"},
      {"[1, 9999]", "ids end at"}, {"[1]", "calls for"}, {"null", "no list"}, {R"("1, 4")", "no list"}};
  for (const auto& [list, cause] : cases) {
    json changed = config;
    changed["trainable_token_indices"]["model.embed_tokens"] = json::parse(list);
    write_json(adapter / kAdapterConfigFile, changed);
    EXPECT_TRUE(is_refused(adapter, {cause})) << list;
  }
}

TEST_F(PretrainedTest, RefusesAnAdaptersTensorsByName) {
  Tensors tensors = read_tensors(adapter / kAdapterWeightsFile);
  const HostTensor any = tensors.extract(tensors.begin()).mapped();
  write_tensors(adapter / kAdapterWeightsFile, tensors);
  EXPECT_TRUE(is_refused(adapter, {"no tensor", "layers.0.mlp.down_proj.lora_A"}));
  write_tensors(adapter / kAdapterWeightsFile, {{"base_model.model.model.layers.2.mlp.up_proj.lora_A.weight", any}});
  EXPECT_TRUE(is_refused(adapter, {"does not fit", "layers.2"}));
  write_tensors(adapter / kAdapterWeightsFile, {{"base_model.model.lm_head.weight", any}});
  EXPECT_TRUE(is_refused(adapter, {"lm_head.weight"}));
  fs::rename(adapter / kAdapterWeightsFile, adapter / "adapter_model.bin");
  EXPECT_TRUE(is_refused(adapter, {"pickle"}));
}

TEST_F(PretrainedTest, DamageIsRefusedOrHarmless) {
  // Beside the weights that it was trained on, an adapter's damaged name for them is never looked up on the hub.
  const Metadata trained_on{{kBaseFingerprintKey, ModelStore(base).base_fingerprint()}};
  save_model_folder(adapter, model->with_lora({.rank = 3}).with_trainable_tokens({4, 1}), *tokenizer, drawn,
                    {trained_on, base.string()});
  fs::copy(base, adapter, fs::copy_options::skip_existing | fs::copy_options::recursive);
  mutate(adapter / kAdapterConfigFile, 500);
  mutate(adapter / kAdapterWeightsFile, 300);
  mutate(base / kConfigFile, 500);
  shard();
  mutate(base / kShardIndexFile, 500);
}

TEST(HubNotices, TellOfEachTenthOfALargeFile) {
  std::vector<std::string> notices;
  const HubCallbacks callbacks = hub_notices([&](std::string_view line) { notices.emplace_back(line); });
  callbacks.on_progress({"config.json", 100, 100});
  for (int64_t mib = 0; mib <= 100; ++mib) callbacks.on_progress({"model.safetensors", mib << 20, 100 << 20});
  ASSERT_EQ(notices.size(), 11);
  EXPECT_EQ(notices[3], "downloading 'model.safetensors': 30 of 100 MiB");
}

}  // namespace
}  // namespace whelp
