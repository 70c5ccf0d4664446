#include "whelp/train.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "core/random.h"
#include "io/files.h"
#include "io/json.h"
#include "support/bad_input.h"
#include "support/models.h"
#include "support/temp_folder.h"
#include "text/bpe/simple_tokenizers.h"
#include "weights/model_saving.h"
#include "whelp/model.h"

namespace whelp {
namespace {

using namespace std::string_literals;

TrainOptions tiny_run(const TempFolder& folder, const std::string& name, int steps) {
  std::string text;
  for (int i = 0; i < 20; ++i) text += "abcde\n";
  return {.data = {folder.write("text.txt", text)},
          .out = folder / name,
          .settings = {{"device", "reference"s},
                       {"layers", 1},
                       {"heads", 1},
                       {"width", 8},
                       {"context", 4},
                       {"batch-size", 4},
                       {"steps", steps},
                       {"lr", 0.03},
                       {"warmup", 0},
                       {"eval_every", 3},
                       {"sample_every", 4},
                       {"sample_tokens", 2}}};
}

TEST(Train, GivesAModelThatGenerates) {
  const TempFolder folder;
  const TrainResult result = train(tiny_run(folder, "run", 60));
  EXPECT_EQ(result.steps, 60);
  EXPECT_LT(result.best_val_loss, 0.2);
  Model model(folder / "run", {.device = "reference"});
  EXPECT_EQ(model.generate({.prompt = "ab", .max_tokens = 7, .temperature = 0}).text, "cde\nabc");
}

TEST(Train, TellsOfEventsInOrder) {
  const TempFolder folder;
  std::string events;
  train(tiny_run(folder, "run", 5),
        {.on_start = [&](const TrainPlan& plan) { events += "start" + std::to_string(plan.steps); },
         .on_step = [&](const TrainProgress& progress) { events += " " + std::to_string(progress.step); },
         .on_validation = [&](const Validation&) { events += "v"; },
         .on_sample = [&](int64_t, std::string_view) { events += "s"; }});
  EXPECT_EQ(events, "start5 1 2 3v 4s 5vs");
}

TEST(Train, ResumesExactlyWhereverItWasStopped) {
  const TempFolder folder;
  const auto options_for = [&](const std::string& name) {
    TrainOptions options = tiny_run(folder, name, 5);
    options.settings["dropout"] = 0.2;
    options.resume = true;
    return options;
  };
  int polls = 0;
  const auto ignore_sample = [](int64_t, std::string_view) {};
  const TrainResult whole =
      train(options_for("whole"), {.on_sample = ignore_sample, .should_stop = [&] { return ++polls < 0; }});

  for (int stop_at = 0; stop_at < polls; ++stop_at) {
    const TrainOptions options = options_for(std::to_string(stop_at));
    int asked = 0;
    const TrainResult first =
        train(options, {.on_sample = ignore_sample, .should_stop = [&] { return asked++ == stop_at; }});
    EXPECT_TRUE(first.interrupted || first.steps == 5);
    const TrainResult second = train(options);
    EXPECT_FALSE(second.interrupted);
    EXPECT_EQ(second.train_loss, whole.train_loss);
    for (const char* file : {"model.safetensors", "checkpoints/step-00000005.safetensors", "loss.svg"}) {
      EXPECT_EQ(read_file(options.out / file), read_file(folder / "whole" / file))
          << file << ", stopped at " << stop_at;
    }
  }
}

TEST(Train, ValidationFindsItsModelInTheFolder) {
  const TempFolder folder;
  TrainOptions options = tiny_run(folder, "run", 12);
  options.settings["keep"] = "last"s;
  std::vector<std::string> saved_steps;
  train(options, {.on_validation = [&](const Validation&) {
          saved_steps.push_back(SafetensorsFile(folder / "run/model.safetensors").metadata().at("step"));
        }});
  EXPECT_EQ(saved_steps, (std::vector{"3"s, "6"s, "9"s, "12"s}));
}

std::string notices_of(const TrainOptions& options) {
  std::string notices;
  train(options, {.on_notice = [&](std::string_view text) { notices += text; }});
  return notices;
}

/// A run that tunes a tiny Llama, which it saves as `base`.
TrainOptions tuning_run(const TempFolder& folder, DType stored) {
  const Llama model({.vocabulary = 8,
                     .context = 32,
                     .layers = 1,
                     .heads = 2,
                     .key_heads = 1,
                     .head_size = 8,
                     .width = 32,
                     .hidden = 16});
  const auto tokenizer = character_tokenizer(std::array<std::string_view, 1>{"abcde\n"});
  const auto drawn = [](const Parameter& parameter) {
    HostTensor weight = HostTensor::zeros({DType::f32, parameter.shape});
    Random(1).fork(parameter.name).fill_normal(weight.as<float>(), parameter.init.mean, 0.1F);
    return weight;
  };
  save_model_folder(folder / "base", model, *tokenizer, drawn, {.dtype = stored});
  TrainOptions options = tiny_run(folder, "full", 3);
  for (const char* size : {"layers", "heads", "width"}) options.settings.erase(size);
  options.settings["model"] = (folder / "base").string();
  options.settings["keep"] = "last"s;
  return options;
}

/// Writes a file again, with each tensor in the type that `dtype_of` gives for its name.
void rewrite(const std::filesystem::path& path, const std::function<DType(const std::string&)>& dtype_of,
             const std::string& dropped_key = {}) {
  const SafetensorsFile file(path);
  std::vector<TensorToWrite> tensors;
  for (const auto& [name, entry] : file.entries()) {
    if (name == kChecksumTensor) continue;
    const DType dtype = dtype_of(name);
    tensors.push_back({name, {dtype, entry.shape}, [&file, name, dtype] { return file.view(name).to(dtype); }});
  }
  Metadata metadata = file.metadata();
  metadata.erase(dropped_key);
  write_safetensors(path, tensors, metadata, nullptr, file.matches_checksum() ? Checksum::kAppended : Checksum::kNone);
}

TEST(Train, SavesATunedModelInItsBasesTypeAndAnAdapterInF32) {
  const auto expect_type = [](const std::filesystem::path& path, DType dtype) {
    const SafetensorsFile file(path);
    for (const auto& [name, entry] : file.entries()) EXPECT_EQ(file.type(name).dtype, dtype) << path << name;
  };

  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (const std::string precision : {"f32", "bf16"}) {
      const TempFolder folder;
      TrainOptions options = tuning_run(folder, dtype);
      options.settings["precision"] = precision;
      options.resume = true;
      const DType saved = precision == "f32" ? DType::f32 : dtype;
      for (const int steps : {3, 5}) {
        options.settings["steps"] = steps;
        train(options);
        expect_type(folder / "full/model.safetensors", saved);
        EXPECT_EQ(described_dtype(read_json_object(folder / "full/config.json")), saved);
      }
      // It is the checkpoint's master weight, rounded once.
      const std::string name = "model.layers.0.self_attn.k_proj.weight";
      const SafetensorsFile checkpoint(folder / "full/checkpoints/step-00000005.safetensors");
      EXPECT_EQ(SafetensorsFile(folder / "full/model.safetensors").read(name).bytes,
                checkpoint.read("model." + name).to(saved).bytes);

      options.out = folder / "adapter";
      options.settings["lora"] = 2;
      train(options);
      expect_type(folder / "adapter/adapter_model.safetensors", DType::f32);
    }
  }
}

TEST(Train, KeepsABaseOfMixedTypesInF32) {
  const TempFolder folder;
  TrainOptions options = tuning_run(folder, DType::f32);
  rewrite(folder / "base/model.safetensors",
          [](const std::string& name) { return name.ends_with("k_proj.weight") ? DType::f32 : DType::bf16; });
  train(options);
  EXPECT_EQ(described_dtype(read_json_object(folder / "full/config.json")), DType::f32);
}

TEST(Train, SaysWhenAResumedRunsHeadTakesOtherChunks) {
  const TempFolder folder;
  TrainOptions options = tuning_run(folder, DType::f32);
  options.data = {folder.write("rows.jsonl", R"({"text": "abcde"})")};
  train(options);
  options.resume = true;
  EXPECT_FALSE(mentions(notices_of(options), {"bits will differ"}));
  // As it was written before there were chunks.
  rewrite(folder / "full/checkpoints/step-00000003.safetensors", [](const auto&) { return DType::f32; }, "loss_chunk");
  EXPECT_TRUE(mentions(notices_of(options), {"bits will differ", "chunks of"}));
}

}  // namespace
}  // namespace whelp
