#include "train/config/settings.h"

#include <cmath>

#include "support/bad_input.h"
#include "support/temp_folder.h"
#include "train/config/architecture_settings.h"
#include "train/config/lora_settings.h"
#include "train/config/optimizer_settings.h"
#include "train/config/resolve.h"
#include "train/config/settings_file.h"
#include "train/config/settings_table.h"
#include "train/run/fine_tuning.h"
#include "train/step/step.h"
#include "weights/weights.h"

namespace whelp {
namespace {

using namespace std::string_literals;

auto parsing(std::string toml) {
  return [toml = std::move(toml)] { parse_settings(toml, "'x.toml'"); };
}

TEST(Presets, HaveTheirPublishedSizes) {
  const auto parameters = [](std::string_view name) {
    return count_elements(parameters_of(*make_architecture(preset_settings(name), preset_vocabulary(name))));
  };
  EXPECT_EQ(parameters("gpt2-tiny"), 809'856);
  EXPECT_EQ(parameters("gpt2-char"), 10'770'816);
  EXPECT_EQ(parameters("gpt2-124m"), 124'439'808);
  EXPECT_EQ(parameters("llama-tiny"), 861'440);
  EXPECT_EQ(parameters("llama-char"), 3'230'208);
  EXPECT_EQ(parameters("smollm2-135m"), 134'515'008);
  EXPECT_EQ(parameters("bdh-tiny"), 425'984);
  EXPECT_EQ(parameters("bdh-25m"), 25'296'896);
  EXPECT_TRUE(refuses([] { preset_settings("gpt3"); }, {"'gpt3'", "gpt2-tiny"}));
}

TEST(Presets, BecomeAStep) {
  const Settings settings = preset_settings("gpt2-char", {{"grad-accum", 3}, {"clip", 2}, {"decay_vectors", true}});
  EXPECT_EQ(settings.dropout, 0.2);
  EXPECT_DOUBLE_EQ(settings.min_lr, 1e-4);
  const StepConfig config = make_step_config(settings, {DType::bf16});
  EXPECT_EQ(config.micro_batch.sequences, 64);
  EXPECT_EQ(config.micro_batch.length, 256);
  EXPECT_EQ(config.micro_batch.precision, DType::bf16);
  EXPECT_EQ(config.micro_batches, 3);
  EXPECT_EQ(config.settings.clip, 2);
  EXPECT_EQ(std::get<AdamWRule>(config.rule).beta2, 0.99);
  EXPECT_TRUE(config.settings.decay_vectors);
}

TEST(Settings, AreEachDeclaredOnceAndForOptimizersThatExist) {
  for (const Setting& setting : settings_table()) {
    EXPECT_EQ(find_setting(setting.name), &setting) << setting.name;
    for (const auto& [optimizer, value] : setting.optimizers) {
      EXPECT_TRUE(optimizer_choice(optimizer).defaults.contains(std::string(setting.name))) << setting.name;
    }
  }
}

TEST(Settings, DefaultsAreInTheirOwnRanges) {
  for (const OptimizerChoice& optimizer : optimizer_choices()) {
    EXPECT_EQ(check_settings(optimizer.defaults), optimizer.defaults);
    const SettingValues values = values_of(preset_settings("gpt2-tiny", {{"optimizer", std::string(optimizer.name)}}));
    EXPECT_EQ(check_settings(values), values);
    EXPECT_EQ(values_of(settings_from(values)), values);
  }
}

template <typename Rule>
Rule rule_of(const std::string& optimizer, SettingValues values) {
  values["optimizer"] = optimizer;
  return std::get<Rule>(make_step_config(preset_settings("gpt2-124m", values), {}).rule);
}

TEST(Optimizers, TakeTheirOptions) {
  const auto adamw = rule_of<AdamWRule>("adamw", {{"beta1", 0.5}, {"epsilon", 0.25}, {"raw_epsilon", true}});
  EXPECT_EQ(std::tuple(adamw.beta1, adamw.beta2, adamw.epsilon, adamw.raw_epsilon), std::tuple(0.5, 0.95, 0.25, true));
  const auto sgd = rule_of<SgdRule>("sgd", {{"momentum", 0.5}, {"dampening", 0.25}});
  EXPECT_EQ(std::tuple(sgd.momentum, sgd.dampening, sgd.nesterov), std::tuple(0.5, 0.25, false));
  EXPECT_TRUE(rule_of<SgdRule>("sgd", {{"nesterov", true}}).nesterov);
  EXPECT_EQ(rule_of<AdagradRule>("adagrad", {}).epsilon, 1e-10);
  const auto lamb = rule_of<LambRule>("lamb", {{"beta1", 0.5}});
  EXPECT_EQ(std::tuple(lamb.beta1, lamb.beta2, lamb.epsilon), std::tuple(0.5, 0.95, 1e-6));
  const auto muon = rule_of<MuonRule>("muon", {{"lr", 0.5}, {"adamw_lr", 0.125}, {"ns_steps", 3}, {"nesterov", false}});
  EXPECT_EQ(std::tuple(muon.momentum, muon.nesterov, muon.iterations, muon.adamw_rate_factor, muon.adamw.beta2),
            std::tuple(0.95, false, 3, 0.25, 0.95));
}

TEST(Optimizers, InheritFromAPresetOnlyWhatSuitsThem) {
  const SettingValues preset{{"lr", 0.5},    {"min_lr", 0.25}, {"weight_decay", 2.0},
                             {"beta2", 0.5}, {"epsilon", 1.0}, {"warmup", 7}};
  EXPECT_EQ(preset_for(optimizer_choice("adamw"), preset), preset);
  EXPECT_EQ(preset_for(optimizer_choice("adagrad"), preset), (SettingValues{{"warmup", 7}}));
  EXPECT_EQ(preset_for(optimizer_choice("lamb"), preset), (SettingValues{{"beta2", 0.5}, {"warmup", 7}}));
  EXPECT_EQ(preset_for(optimizer_choice("muon"), preset),
            (SettingValues{{"adamw_lr", 0.5}, {"beta2", 0.5}, {"warmup", 7}}));

  const Settings sgd = preset_settings("gpt2-124m", {{"optimizer", "sgd"s}});
  EXPECT_EQ(sgd.lr, std::get<double>(optimizer_choice("sgd").defaults.at("lr")));
  EXPECT_EQ(sgd.min_lr, sgd.lr / 10);
  EXPECT_EQ(sgd.weight_decay, 0);
}

TEST(Settings, SetTheLossScaling) {
  const Settings settings = preset_settings("gpt2-tiny", {{"loss_scale", 8}, {"loss_scale_interval", 3}});
  const LossScaling scaling = loss_scaling(settings);
  EXPECT_EQ(std::tuple(scaling.initial_scale, scaling.growth_interval, scaling.backoff), std::tuple(8.0, 3, 0.5));
}

TEST(Settings, StepsAndEpochsDisplaceEachOther) {
  EXPECT_EQ(overlay({{"steps", 5}, {"seed", 2}}, {{"epochs", 1.5}}), (SettingValues{{"epochs", 1.5}, {"seed", 2}}));
  EXPECT_EQ(overlay({{"epochs", 1.5}}, {{"steps", 5}}), (SettingValues{{"steps", 5}}));
}

TEST(Settings, RefuseContradictions) {
  const auto with = [](const SettingValues& values) { return [values] { preset_settings("gpt2-tiny", values); }; };
  EXPECT_TRUE(refuses(with({{"min_lr", 0.5}}), {"min_lr (0.5)", "lr (0.001)"}));
  EXPECT_TRUE(refuses(with({{"batch_size", 1 << 20}, {"grad_accum", 1 << 16}}), {"tokens a step"}));
  EXPECT_TRUE(refuses(with({{"val", std::nan("")}}), {"val must be"}));
  EXPECT_TRUE(refuses(with({{"sample_prompt", "\xff"s}}), {"sample_prompt", "UTF-8"}));
  EXPECT_TRUE(refuses(with({{"momentum", 0.5}}), {"adamw has no momentum", "\"sgd\" or muon"}));
  EXPECT_TRUE(refuses(with({{"optimizer", "sgd"s}, {"nesterov", true}, {"momentum", 0}}), {"nesterov needs"}));
}

TEST(LlamaSettings, DeriveWhatIsNotSetAndRefuseWhatMakesNoModel) {
  const Settings wide = preset_settings("llama-tiny", {{"width", 576}, {"heads", 9}});
  EXPECT_EQ(wide.family.at("key_heads"), SettingValue(9));
  EXPECT_EQ(wide.family.at("hidden"), SettingValue(1536));
  EXPECT_EQ(values_of(settings_from(check_settings(values_of(wide)))), values_of(wide));

  const auto with = [](const SettingValues& values) { return [values] { preset_settings("llama-tiny", values); }; };
  EXPECT_TRUE(refuses(with({{"key_heads", 3}}), {"heads (4)", "key_heads (3)"}));
  EXPECT_TRUE(refuses(with({{"width", 12}}), {"even", "not 3"}));
  EXPECT_TRUE(refuses(with({{"neurons", 8}}), {"neurons is for BDH", "is a Llama"}));
  EXPECT_TRUE(refuses([] { preset_settings("gpt2-tiny", {{"hidden", 8}}); }, {"hidden is for Llama", "llama-tiny"}));
}

TEST(Settings, NameATokenizer) {
  EXPECT_EQ(preset_settings("llama-tiny", {{"tokenizer", "bpe:257"s}}).tokenizer, "bpe:257");
  for (const std::string name : {"word", "bpe", "bpe:", "bpe:256", "bpe:300k", "bpe:99999999999999999999"}) {
    EXPECT_TRUE(refuses([&] { preset_settings("llama-tiny", {{"tokenizer", name}}); }, {"bpe:N", "257"})) << name;
  }
}

TEST(LoraSettings, ChooseModulesByTheEndsOfTheirNames) {
  const auto model = make_architecture(preset_settings("gpt2-tiny", {{"layers", 2}}), 65);
  const auto config = [&](const std::string& modules) {
    return lora_config(settings_from(check_settings({{"model", "/m"s}, {"lora", 4}, {"lora_modules", modules}})),
                       *model);
  };
  using Modules = std::set<std::string>;
  EXPECT_EQ(config("c_proj").modules.size(), 4);
  EXPECT_EQ(config("c_proj").scale, 2);
  EXPECT_EQ(config("1.mlp.c_proj, transformer.h.0.attn.c_attn").modules,
            (Modules{"transformer.h.0.attn.c_attn", "transformer.h.1.mlp.c_proj"}));
  EXPECT_TRUE(config("all-linear").modules.empty());
  EXPECT_TRUE(refuses([&] { config("c_fc,proj"); }, {"'proj'", "c_attn, c_fc, c_proj"}));
}

TEST(LoraSettings, NeedATrainedTransformer) {
  EXPECT_TRUE(refuses([] { preset_settings("llama-tiny", {{"lora", 4}}); }, {"random weights", "`model`"}));
  EXPECT_TRUE(refuses([] { preset_settings("bdh-tiny", {{"lora", 4}, {"model", "/m"s}}); }, {"is a BDH"}));
  EXPECT_TRUE(refuses([] { preset_settings("llama-tiny", {{"lora_alpha", 4}}); }, {"lora_alpha", "lora = RANK"}));
}

TEST(Tuning, LowersTheRateWithTheWidthButNotForLora) {
  const auto tuned = [](const SettingValues& values) {
    return tuning_settings(check_settings(overlay({{"model", "/m"s}}, values)));
  };
  EXPECT_EQ(tuned({{"width", 576}}).lr, 3e-5);
  EXPECT_EQ(tuned({{"width", 2048}}).lr, 1e-5);
  EXPECT_EQ(tuned({{"width", 8}}).lr, 1e-3);
  EXPECT_EQ(tuned({{"width", 2048}, {"lora", 8}}).lr, 5e-4);
  EXPECT_EQ(tuned({{"width", 576}, {"lr", 0.5}}).min_lr, 0.05);
  const Settings muon = tuned({{"width", 500}, {"optimizer", "muon"s}});
  EXPECT_EQ(std::tuple(muon.lr, muon.adamw_lr, muon.weight_decay), std::tuple(8e-4, 4e-5, 0.0));
}

Architecture bdh_with(const SettingValues& values) {
  return *make_architecture(preset_settings("bdh-tiny", values), 256);
}

auto format_in(const Architecture& model, std::string_view matrix) {
  const std::vector<Parameter> parameters = parameters_of(model);
  const Quantization& own = std::ranges::find(parameters, matrix, &Parameter::name)->quantization;
  return std::tuple(own.weights, own.inputs.qmax, own.master_gradient);
}

TEST(BdhSettings, ChooseEachMatrixItsFormats) {
  const SettingValues formats{{"quant", "ternary"s},
                              {"quant_encoder_v", "float"s},
                              {"quant_decoder", "int8"s},
                              {"quant_activations", "unsigned"s}};
  const Architecture mixed = bdh_with(overlay(formats, {{"master_gradient", true}}));
  EXPECT_EQ(format_in(mixed, "encoder"), std::tuple(WeightFormat::ternary, 127, true));
  EXPECT_EQ(format_in(mixed, "encoder_v"), std::tuple(WeightFormat::floats, 127, false));
  EXPECT_EQ(format_in(mixed, "decoder"), std::tuple(WeightFormat::int8, 255, true));
  EXPECT_EQ(format_in(bdh_with({{"quant", "binary"s}, {"quant_activations", "int4"s}}), "encoder_v"),
            std::tuple(WeightFormat::binary, 7, false));
  const SettingValues dropout{{"dropout", 0.1}};
  EXPECT_EQ(mixed.inherited_settings({}), overlay(formats, dropout));
  EXPECT_EQ(mixed.inherited_settings({{"quant", "int8"s}}), dropout);
  EXPECT_EQ(bdh_with({}).inherited_settings({}), dropout);

  for (const SettingValues& given : {SettingValues{}, formats, SettingValues{{"carry_state", true}}}) {
    const SettingValues values = values_of(preset_settings("bdh-25m", given));
    EXPECT_EQ(values_of(settings_from(check_settings(values))), values);
  }
}

TEST(BdhSettings, CutTheContextIntoChunks) {
  const auto cut = [](int64_t context) {
    const Settings settings = preset_settings("bdh-tiny", {{"carry_state", true}, {"context", context}});
    const StepConfig config = make_step_config(settings, {});
    return std::pair(config.chunks, config.micro_batch.length);
  };
  using Cut = std::pair<int64_t, int64_t>;
  EXPECT_EQ(cut(4096), Cut(16, 256));
  EXPECT_EQ(cut(1000), Cut(4, 250));
  EXPECT_EQ(cut(101), Cut(1, 101));
  EXPECT_TRUE(refuses([&] { cut(1009); }, {"1009", "`chunk`", "768"}));
}

TEST(SettingsFile, RefusesByNameAndLine) {
  EXPECT_TRUE(refuses(parsing("\nstepz = 1"), {"'x.toml', line 2", "'stepz'"}));
  EXPECT_TRUE(refuses(parsing("steps = '10'"), {"line 1", "steps must be a whole number", "'10'"}));
  EXPECT_TRUE(refuses(parsing("steps = 10.0"), {"steps must be a whole number", "not 10.0"}));
  EXPECT_TRUE(refuses(parsing("lr = nan"), {"lr must be", "nan"}));
  EXPECT_TRUE(refuses(parsing("clip = inf"), {"clip must be", "inf"}));
  EXPECT_TRUE(refuses(parsing("raw = 1"), {"raw must be true or false"}));
  EXPECT_TRUE(refuses(parsing("schedule = 'step'"), {"constant or cosine or linear"}));
  EXPECT_TRUE(refuses(parsing("min_lr = 0\nmin-lr = 0"), {"min_lr is set twice"}));
  EXPECT_TRUE(refuses(parsing("[optimizer]\nlr = 1"), {"'optimizer' is a table"}));
  EXPECT_TRUE(refuses(parsing("[run]\nfingerprint = 'a'\nlr = 1"), {"above the first table"}));
  EXPECT_TRUE(refuses(parsing("data = [1]"), {"list of paths"}));
  EXPECT_TRUE(refuses(parsing("lr = 1\nlr 2"), {"line 2", "not TOML"}));
  EXPECT_TRUE(refuses(parsing("version = 3\nnovelty = 1"), {"version 3", "newer"}));
}

TEST(SettingsFile, RefusesDeepNesting) {
  std::string dotted = "a";
  for (int i = 0; i < 200'000; ++i) dotted += ".a";
  EXPECT_TRUE(refuses(parsing(dotted + " = 1"), {"dots"}));
  EXPECT_TRUE(refuses(parsing("data = " + std::string(200'000, '[')), {"not TOML"}));
}

TEST(SettingsFile, PathsStartFromItsFolder) {
  const TempFolder folder;
  const SettingsFile file = read_settings_file(folder.write("a.toml", "data = ['t.txt', '/u', '-']\nval = 'v.txt'"));
  EXPECT_EQ(file.data, (std::vector<std::filesystem::path>{folder / "t.txt", "/u", "-"}));
  EXPECT_EQ(settings_from(file.values).val, folder / "v.txt");
  const auto model = [&] {
    return settings_from(read_settings_file(folder.write("c.toml", "model = 'a/b'")).values).model;
  };
  EXPECT_EQ(model(), "a/b");  // a name on the hub
  std::filesystem::create_directories(folder / "a/b");
  EXPECT_EQ(model(), folder / "a/b");
  EXPECT_EQ(settings_from(read_settings_file(folder.write("b.toml", "val = 0.25")).values).val, "0.25");
}

TEST(SettingsFile, ReadsBackWhatItWrote) {
  Random random(1);
  for (int round = 0; round < 100; ++round) {
    std::string prompt = "é";
    while (random.below(20) > 0) prompt += static_cast<char>(random.below(128));
    const SettingValues odd{{"sample_prompt", prompt},
                            {"lr", std::exp(-80 + 160 * random.uniform())},
                            {"seed", static_cast<int64_t>(random.bits() >> 1)}};
    const SettingsFile file{values_of(preset_settings("gpt2-char", odd)), {"/a \"b\"\n/c"}, "f"};
    const SettingsFile back = parse_settings(format_settings(file), "'x'");
    EXPECT_EQ(back.values, file.values);
    EXPECT_EQ(back.data, file.data);
    EXPECT_EQ(back.fingerprint, "f");
  }
}

TEST(SettingsFile, ReadsBackTheModulesOfADeepModel) {
  std::string modules;
  for (int index = 0; index < 300; ++index) modules += "model.layers." + std::to_string(index) + ".mlp.up_proj,";
  const SettingsFile file{{{"lora_modules", modules}}, {}, "f"};
  EXPECT_EQ(parse_settings(format_settings(file), "'x'").values, file.values);
}

TEST(LoraModules, MustNameAMatrix) {
  Settings settings = preset_settings("gpt2-tiny");
  const auto model = make_architecture(settings, 10);
  settings.lora = 1;
  settings.lora_modules = "0.attn.c_attn, h.1.mlp.c_fc";
  EXPECT_EQ(lora_config(settings, *model).modules,
            (std::set<std::string>{"transformer.h.0.attn.c_attn", "transformer.h.1.mlp.c_fc"}));
  settings.lora_modules = " ,";
  EXPECT_TRUE(refuses([&] { lora_config(settings, *model); }, {"names no matrix", "c_attn"}));
}

TEST(SettingsFile, DamageGivesRefusalsAlone) {
  const std::string whole = format_settings({values_of(preset_settings("gpt2-tiny")), {"/a"}, "f"});
  Random random(2);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    refused += static_cast<int>(static_cast<bool>(refuses(parsing(mutated(whole, random)), {"'x.toml'"})));
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace whelp
