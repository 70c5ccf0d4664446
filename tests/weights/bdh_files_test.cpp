#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "device/registry.h"
#include "io/json.h"
#include "models/passes.h"
#include "support/bad_input.h"
#include "support/models.h"
#include "support/on_every_target.h"
#include "support/temp_folder.h"
#include "weights/model_saving.h"
#include "weights/model_store.h"
#include "weights/packed_model.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// What PyTorch computes for the stored model on kText, with its three low-bit formats and without them.
constexpr double kLowBitLoss = 0.4081309;
constexpr double kFloatLoss = 0.4145264;
constexpr std::string_view kText = "the cat sat on é\n";

fs::path stored_folder() { return fs::path(__FILE__).parent_path() / "../stored/bdh-v1"; }
fs::path stored_file() { return fs::path(__FILE__).parent_path() / "../stored/packed-v1.safetensors"; }
fs::path latest_file() { return fs::path(__FILE__).parent_path() / "../stored/packed-v2.safetensors"; }

double loss_of(const fs::path& path, Runtime& runtime, std::optional<WeightForm> weights) {
  const ModelStore model(path);
  const std::vector<int32_t> ids = model.tokenizer().encode(kText).span().ids();
  const int64_t length = std::ssize(ids) - 1;
  std::vector<int32_t> positions(length);
  std::iota(positions.begin(), positions.end(), 0);
  const Plan plan(runtime.device(), evaluation_graph(model.architecture(), {.length = length}, weights));
  runtime.reserve({&plan, 1});
  model.load_weights(runtime);
  Executable executable = runtime.load(plan);
  executable.write(port::kTokens, std::span(ids).first(length));
  executable.write(port::kTargets, std::span(ids).last(length));
  executable.write<int32_t>(port::kPositions, positions);
  executable.run();
  return executable.read(port::kLoss).wait().values()[0] / static_cast<double>(length);
}

class StoredBdh : public testing::OnEveryTarget {};

TEST_P(StoredBdh, ThePackedFileScoresAsItsFolderDoes) {
  const auto loss = [&](const fs::path& path, std::optional<WeightForm> weights) {
    Runtime runtime(device());
    return loss_of(path, runtime, weights);
  };
  EXPECT_NEAR(loss(stored_folder(), std::nullopt), kLowBitLoss, 1e-3);
  EXPECT_NEAR(loss(stored_file(), WeightForm::trained), kLowBitLoss, 1e-3);
  EXPECT_EQ(loss(stored_file(), WeightForm::trained), loss(stored_folder(), WeightForm::trained));
}

WHELP_RUN_ON_EVERY_TARGET(StoredBdh);

/// A copy of the stored folder to tamper with.
class BdhFolder : public ::testing::Test {
 protected:
  BdhFolder() { fs::copy(stored_folder(), folder.path()); }

  void configure(const char* patch) {
    json config = read_json_object(stored_folder() / kConfigFile);
    config.merge_patch(json::parse(patch));
    folder.write(kConfigFile, config.dump());
  }

  TempFolder folder;
  std::unique_ptr<Device> device = open_device("reference");
  Runtime runtime{*device};
};

TEST_F(BdhFolder, KeepsItsLossInLowBitsAndInFloats) {
  EXPECT_FALSE(ModelStore(folder.path()).is_packed());
  EXPECT_NEAR(loss_of(folder.path(), runtime, WeightForm::trained), kLowBitLoss, 1e-5);
  configure(R"({"quantization": null})");
  Runtime without_codes(*device);
  EXPECT_NEAR(loss_of(folder.path(), without_codes, WeightForm::trained), kFloatLoss, 1e-5);
}

TEST_F(BdhFolder, SavingWhatWasLoadedGivesTheSameConfigAndTensors) {
  loss_of(folder.path(), runtime, std::nullopt);
  const ModelStore model(folder.path());
  save_model_folder(folder / "copy", model.architecture(), model.tokenizer(), runtime);
  EXPECT_EQ(read_file(folder / "copy" / kConfigFile), read_file(folder / kConfigFile));

  const SafetensorsFile original(folder / kWeightsFile);
  const SafetensorsFile copy(folder / "copy" / kWeightsFile);
  const std::map<std::string, Shape> shapes{{"embed.weight", {11, 6}},
                                            {"encoder", {2, 6, 10}},
                                            {"encoder_v", {2, 6, 10}},
                                            {"decoder", {20, 6}},
                                            {"lm_head", {6, 11}}};
  EXPECT_EQ(copy.entries().size(), shapes.size());
  for (const auto& [name, shape] : shapes) {
    EXPECT_EQ(copy.type(name), (TensorType{DType::f32, shape}));
    EXPECT_EQ(copy.read(name).bytes, original.read(name).bytes) << name;
  }
}

TEST_F(BdhFolder, RefusesAConfigByTheSettingAtFault) {
  for (const auto& [patch, part] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"format_version": 2, "novelty": 1})", "newer whelp"},
           {R"({"format_version": null})", "format_version"},
           {R"({"n_layer": null})", "n_layer"},
           {R"({"n_layer": "2"})", "n_layer"},
           {R"({"n_head": 0})", "heads"},
           {R"({"n_neuron": 11})", "even"},
           {R"({"n_neuron": 2000000000})", "neurons"},
           {R"({"n_neuron": 12})", "'encoder' is f32[2, 6, 10]"},
           {R"({"dropout": 1})", "dropout"},
           {R"({"rope_theta": 10000})", "'rope_theta'"},
           {R"({"quantization": "ternary"})", "quantization cannot be"},
           {R"({"quantization": {"lm_head": {"weights": "int8"}}})", "'lm_head'"},
           {R"({"quantization": {"decoder": {"group_size": 32}}})", "'group_size'"},
           {R"({"quantization": {"decoder": {"weights": "int4"}}})", "decoder.weights"},
           {R"({"quantization": {"decoder": {"weights": "float"}}})", "never rounded"},
           {R"({"quantization": {"decoder": {"inputs": 8}}})", "decoder.inputs"},
           {R"({"quantization": {"encoder": {"inputs": "unsigned"}}})", "cannot be unsigned"}}) {
    configure(patch);
    EXPECT_TRUE(refuses([&] { ModelStore{folder.path()}; }, {kConfigFile, part})) << patch;
  }
}

TEST_F(BdhFolder, DamageToTheConfigIsRefusedOrHarmless) {
  const std::string config = read_file(stored_folder() / kConfigFile);
  Random random(1);
  int refused = 0;
  for (int trial = 0; trial < 500; ++trial) {
    folder.write(kConfigFile, mutated(config, random));
    try {
      ASSERT_EQ(ModelStore(folder.path()).architecture().vocabulary(), 11);
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 400);
}

/// The parts of the stored file, to tamper with.
class PackedFile : public ::testing::Test {
 protected:
  ::testing::AssertionResult is_refused(const std::function<void()>& change, std::string_view part) {
    const SafetensorsFile file(latest_file());
    metadata = file.metadata();
    tensors.clear();
    for (const auto& [name, entry] : file.entries()) tensors[name] = file.read(name);
    change();
    std::vector<TensorToWrite> list;
    list.reserve(tensors.size());
    for (const auto& entry : tensors) list.push_back({entry.first, entry.second.type, [&] { return entry.second; }});
    write_safetensors(folder / "changed", list, metadata);
    return refuses([&] { ModelStore{folder / "changed"}; }, {"changed", part});
  }

  void patch(const char* key, const char* changes) {
    json value = json::parse(metadata[key]);
    value.merge_patch(json::parse(changes));
    metadata[key] = value.dump();
  }

  TempFolder folder;
  Metadata metadata;
  std::map<std::string, HostTensor> tensors;
};

TEST_F(PackedFile, PackingTheStoredFolderGivesTheStoredBytes) {
  ModelStore model(stored_folder());
  model.tokenizer().set_info(ModelStore(latest_file()).tokenizer().info());
  write_packed_model(folder / "packed", model.architecture(), model.tokenizer(),
                     [&](const Parameter& parameter) { return model.weight(parameter); });
  EXPECT_EQ(read_file(folder / "packed"), read_file(latest_file()));
  EXPECT_TRUE(ModelStore(folder / "packed").is_packed());
}

TEST_F(PackedFile, KeepsWhatTheFolderSaysOfItsTokenizer) {
  ModelStore model(stored_folder());
  const TokenizerInfo info{
      .roles = {.begin = 1, .ends = {3, 2}, .padding = 4, .unknown = 5, .first = {1, 6}, .last = {7}},
      .chat_template = "{{ é }}",
      .files = {{"generation_config.json", R"({"top_k": 2})"}}};
  model.tokenizer().set_info(info);
  write_packed_model(folder / "packed", model.architecture(), model.tokenizer(),
                     [&](const Parameter& parameter) { return model.weight(parameter); });
  const auto fields = [](const TokenizerInfo& own) {
    const auto& [begin, ends, padding, unknown, first, last] = own.roles;
    return std::tuple(begin, ends, padding, unknown, first, last, own.chat_template, own.files);
  };
  EXPECT_EQ(fields(ModelStore(folder / "packed").tokenizer().info()), fields(info));
}

TEST_F(PackedFile, WeightsThatAreNotFiniteAreNotPacked) {
  const ModelStore model(stored_folder());
  const auto diverged = [&](const Parameter& parameter) {
    HostTensor weight = model.weight(parameter);
    if (parameter.name == "encoder_v") weight.as<float>()[7] = NAN;
    return weight;
  };
  EXPECT_TRUE(refuses([&] { write_packed_model(folder / "packed", model.architecture(), model.tokenizer(), diverged); },
                      {"'encoder_v'", "not finite"}));
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST_F(PackedFile, ATernaryModelOf25MillionWeightsFitsInItsBudget) {
  const Quantization ternary{WeightFormat::ternary};
  const Bdh model({.encoder = ternary, .encoder_v = ternary, .decoder = ternary});
  EXPECT_EQ(count_elements(parameters_of(model)), 25'296'896);
  write_packed_model(folder / "packed", model, *byte_tokenizer(),
                     [](const Parameter& parameter) { return HostTensor::zeros({DType::f32, parameter.shape}); });
  EXPECT_LE(fs::file_size(folder / "packed"), 7'500'000);
  EXPECT_TRUE(ModelStore(folder / "packed").tokenizer().takes_any_bytes());
}

TEST_F(PackedFile, RefusesMetadataByName) {
  EXPECT_TRUE(is_refused([&] { metadata["version"] = "3"; }, "version '3'"));
  EXPECT_TRUE(is_refused([&] { metadata["format"] = "pt"; }, "not a packed model"));
  for (const char* key : {"version", "config", "tokenizer", "tokenizer_info", "crc32"}) {
    EXPECT_TRUE(is_refused([&] { metadata.erase(key); }, std::string("has no ") + key));
  }
  EXPECT_TRUE(is_refused([&] { patch("tokenizer_info", R"({"eos": [11]})"); }, "11 for a token's id"));
  EXPECT_TRUE(is_refused([&] { patch("tokenizer_info", R"({"chat_template": 1})"); }, "not text"));
  EXPECT_TRUE(is_refused([&] { patch("tokenizer_info", R"({"eos": [1]})"); }, "checksum"));
  EXPECT_TRUE(is_refused([&] { metadata["config"].pop_back(); }, "not valid JSON"));
  EXPECT_TRUE(is_refused([&] { patch("config", R"({"format_version": 2})"); }, "newer whelp"));
  EXPECT_TRUE(is_refused([&] { patch("config", R"({"n_layer": 3})"); }, "checksum"));
  EXPECT_TRUE(is_refused([&] { patch("config", R"({"quantization": null})"); }, "no tensor 'encoder'"));
  EXPECT_TRUE(is_refused([&] { patch("tokenizer", R"({"model": {"vocab": {"a": 3}}})"); }, "its tokenizer"));
  EXPECT_TRUE(is_refused([&] { patch("tokenizer", R"({"model": {"vocab": [1]}})"); }, "its tokenizer"));
}

TEST_F(PackedFile, RefusesTensorsByName) {
  const auto bytes = [&](const char* name) { return tensors[name].as<uint8_t>(); };
  EXPECT_TRUE(is_refused([&] { bytes("encoder.codes")[13] |= 0x0c; }, "row 3 of tensor 'encoder.codes' has the 2-bit"));
  EXPECT_TRUE(
      is_refused([&] { bytes("encoder_v.codes")[9] = 0x80; }, "row 1 of tensor 'encoder_v.codes' has the code"));
  EXPECT_TRUE(is_refused([&] { bytes("decoder.codes")[0] |= 0x40; }, "padding"));
  EXPECT_TRUE(is_refused([&] { bytes("decoder.codes")[0] ^= 1; }, "checksum"));
  for (const float scale : {0.0F, -1.0F, NAN, INFINITY}) {
    EXPECT_TRUE(is_refused([&] { tensors["encoder.scales"].as<float>()[1] = scale; }, "'encoder.scales' holds"));
  }
  EXPECT_TRUE(is_refused([&] { tensors["lm_head"].as<float>()[1] = NAN; }, "'lm_head' is not finite"));
  EXPECT_TRUE(is_refused([&] { tensors["encoder.codes"].type.shape = {2, 4, 10}; }, "calls for i8[2, 10, 4]"));
  EXPECT_TRUE(is_refused([&] { tensors.erase("decoder.scales"); }, "no tensor 'decoder.scales'"));
  EXPECT_TRUE(is_refused([&] { tensors["bias"] = tensors["lm_head"]; }, "'bias', for which its config has no place"));
}

TEST_F(PackedFile, DamageIsRefusedOrChangesNothing) {
  const std::unique_ptr<Device> device = open_device("reference");
  Runtime runtime(*device);
  const double loss = loss_of(stored_file(), runtime, WeightForm::trained);
  EXPECT_NEAR(loss, kLowBitLoss, 1e-5);

  const std::string bytes = read_file(stored_file());
  Random random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    try {
      ASSERT_EQ(loss_of(folder.write("damaged", mutated(bytes, random)), runtime, WeightForm::trained), loss);
    } catch (const InputError& error) {
      ASSERT_TRUE(mentions(error.what(), {"damaged'"}));
    }
  }
}

}  // namespace
}  // namespace whelp
