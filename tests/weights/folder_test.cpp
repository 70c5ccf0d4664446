#include <nlohmann/json.hpp>
#include <numeric>

#include "device/registry.h"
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
using Tensors = std::map<std::string, HostTensor>;

/// What transformers computes for the stored model on kText.
constexpr double kStoredLoss = 0.5148724;
constexpr std::string_view kText = "the cat sat on é\n";

fs::path stored_model() { return fs::path(__FILE__).parent_path() / "../stored/model-v1"; }

/// A copy of the stored model to tamper with.
class FolderTest : public ::testing::Test {
 protected:
  FolderTest() { fs::copy(stored_model(), folder.path()); }

  double loss() {
    const ModelStore model(folder.path());
    const std::vector<int32_t> ids = model.tokenizer().encode(kText).span().ids();
    const int64_t length = std::ssize(ids) - 1;
    std::vector<int32_t> positions(length);
    std::iota(positions.begin(), positions.end(), 0);
    Executable executable = runtime.load(Plan(*device, evaluation_graph(model.architecture(), {.length = length})));
    model.load_weights(runtime);
    executable.write(port::kTokens, std::span(ids).first(length));
    executable.write(port::kTargets, std::span(ids).last(length));
    executable.write<int32_t>(port::kPositions, positions);
    executable.run();
    return executable.read(port::kLoss).wait().values()[0] / static_cast<double>(length);
  }

  static Tensors stored_tensors() {
    const SafetensorsFile file(stored_model() / kWeightsFile);
    Tensors tensors;
    for (const auto& [name, entry] : file.entries()) tensors[name] = file.read(name);
    return tensors;
  }

  void write(const Tensors& tensors) {
    std::vector<TensorToWrite> list;
    for (const auto& entry : tensors) list.push_back({entry.first, entry.second.type, [&] { return entry.second; }});
    write_safetensors(folder / kWeightsFile, list);
  }

  void configure(const char* patch) {
    nlohmann::json config = read_json_object(stored_model() / kConfigFile);
    config.update(nlohmann::json::parse(patch));
    folder.write(kConfigFile, config.dump());
  }

  ::testing::AssertionResult is_refused(std::initializer_list<std::string_view> parts) {
    return refuses([&] { ModelStore{folder.path()}; }, parts);
  }

  TempFolder folder;
  std::unique_ptr<Device> device = open_device("reference");
  Runtime runtime{*device};
};

TEST_F(FolderTest, TheStoredModelKeepsItsLoss) { EXPECT_NEAR(loss(), kStoredLoss, 1e-5); }

// Adapters hold it, and would be refused if it ever changed. zlib gives this for the tensors in the model's order.
TEST_F(FolderTest, TheStoredModelKeepsItsFingerprint) {
  EXPECT_EQ(ModelStore(folder.path()).base_fingerprint(), "4485945d");
}

TEST_F(FolderTest, SavingWhatWasLoadedGivesTheSameFiles) {
  loss();
  const ModelStore model(folder.path());
  save_model_folder(folder / "new/copy", model.architecture(), model.tokenizer(), runtime, {model.metadata()});
  for (const char* name : {kConfigFile, kWeightsFile, "tokenizer.json", "tokenizer_config.json"}) {
    EXPECT_EQ(read_file(folder / "new/copy" / name), read_file(folder / name)) << name;
  }
  save_model_folder(folder.path(), model.architecture(), model.tokenizer(), runtime, {.metadata = {{"step", "3"}}});
  EXPECT_EQ(ModelStore(folder.path()).metadata(), (Metadata{{"format", "pt"}, {"step", "3"}}));
}

TEST_F(FolderTest, TakesBareKeysMasksAndEitherNameOfTheEmbedding) {
  Tensors bare{{"h.0.attn.bias", HostTensor::zeros({DType::f32, {1, 1, 16, 16}})}};
  for (const auto& [name, tensor] : stored_tensors()) bare[name.substr(name.find('.') + 1)] = tensor;
  bare["lm_head.weight"] = bare.at("wte.weight");
  write(bare);
  EXPECT_NEAR(loss(), kStoredLoss, 1e-5);
  bare.erase("wte.weight");
  write(bare);
  EXPECT_NEAR(loss(), kStoredLoss, 1e-5);
}

TEST_F(FolderTest, TakesBf16) {
  Tensors tensors = stored_tensors();
  for (auto& [name, tensor] : tensors) tensor = tensor.to(DType::bf16);
  write(tensors);
  const double narrow = loss();
  for (auto& [name, tensor] : tensors) tensor = tensor.to(DType::f32);
  write(tensors);
  EXPECT_EQ(narrow, loss());
}

TEST_F(FolderTest, NamesTensorsThatDoNotFit) {
  Tensors tensors = stored_tensors();
  tensors["lm_head.weight"] = HostTensor::zeros(tensors.at("transformer.wte.weight").type);
  write(tensors);
  EXPECT_TRUE(is_refused({"lm_head.weight differs"}));
  tensors["a.stray"] = HostTensor::zeros({DType::f32, {1}});
  write(tensors);
  EXPECT_TRUE(is_refused({"'a.stray'", "no place"}));
  tensors["transformer.ln_f.bias"] = HostTensor::zeros({DType::f32, {9}});
  write(tensors);
  EXPECT_TRUE(is_refused({"'transformer.ln_f.bias' is f32[9]", "f32[8]"}));
  tensors.erase("transformer.ln_f.bias");
  write(tensors);
  EXPECT_TRUE(is_refused({"no tensor 'transformer.ln_f.bias'"}));
}

TEST_F(FolderTest, RefusesAConfigByTheSettingAtFault) {
  const std::vector<std::pair<const char*, std::string_view>> cases{
      {R"({"model_type": "bert"})", "bert"},
      {R"({"activation_function": "novel"})", "activation_function"},
      {R"({"scale_attn_by_inverse_layer_idx": true})", "scale_attn_by_inverse_layer_idx"},
      {R"({"scale_attn_weights": false})", "scale_attn_weights"},
      {R"({"tie_word_embeddings": false})", "tie_word_embeddings"},
      {R"({"n_inner": 7})", "n_inner"},
      {R"({"hidden_size": 16})", "hidden_size"},
      {R"({"attn_pdrop": 1.5})", "attn_pdrop"},
      {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"n_layer": "2"})", "n_layer"},
      {R"({"n_layer": 1e12})", "n_layer"},
      {R"({"n_layer": 2000000000})", "layers"},
      {R"({"n_head": 0})", "heads"},
      {R"({"n_layer": 1024, "n_embd": 65536, "n_head": 256, "vocab_size": 2000000})", "wte.weight"}};
  for (const auto& [patch, cause] : cases) {
    configure(patch);
    EXPECT_TRUE(is_refused({"config.json", cause}));
  }
  configure(R"({"n_inner": null, "use_cache": false, "pruned_heads": {}, "dtype": "float32"})");
  EXPECT_NEAR(loss(), kStoredLoss, 1e-5);
}

TEST_F(FolderTest, TakesUnequalDropoutRatesWithANotice) {
  configure(R"({"attn_pdrop": 0.5})");
  std::string notices;
  const ModelStore model(folder.path(), {[&](std::string_view line) { notices += line; }});
  EXPECT_TRUE(mentions(notices, {"attn_pdrop is 0.5", "resid_pdrop"}));
  EXPECT_NEAR(loss(), kStoredLoss, 1e-5);
}

TEST_F(FolderTest, DamageToTheConfigIsRefusedOrHarmless) {
  const std::string whole = read_json_object(folder / kConfigFile).dump();
  Random random(7);
  for (int round = 0; round < 1000; ++round) {
    folder.write(kConfigFile, mutated(whole, random));
    try {
      ASSERT_EQ(ModelStore(folder.path()).architecture().context(), 16);
    } catch (const InputError& error) {
      ASSERT_TRUE(mentions(error.what(), {"config.json"}));
    }
  }
}

TEST_F(FolderTest, SaysWhatAFolderLacks) {
  save_tokenizer(folder.path(), *byte_tokenizer());
  EXPECT_TRUE(is_refused({"tokenizer has 256 tokens"}));
  fs::remove(folder / "tokenizer.json");
  EXPECT_TRUE(is_refused({"tokenizer.json", "No such file"}));
  fs::remove(folder / kWeightsFile);
  EXPECT_TRUE(is_refused({"no model.safetensors"}));
  folder.write("pytorch_model.bin", "");
  EXPECT_TRUE(is_refused({"pickle"}));
  EXPECT_TRUE(refuses([&] { ModelStore{folder / "absent"}; }, {"absent", "No such file"}));
  EXPECT_TRUE(refuses([&] { ModelStore{folder / kConfigFile}; }, {"not a safetensors file", "a model is a folder"}));
}

}  // namespace
}  // namespace whelp
