#include "train/settings.h"

#include <cmath>

#include "models/weights.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"
#include "train/settings_file.h"
#include "train/settings_table.h"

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
  EXPECT_TRUE(refuses([] { preset_settings("gpt3"); }, {"'gpt3'", "gpt2-tiny"}));
}

TEST(Presets, BecomeAStep) {
  const Settings settings = preset_settings("gpt2-char", {{"grad-accum", 3}, {"clip", 2}, {"decay_vectors", true}});
  EXPECT_EQ(settings.dropout, 0.2);
  EXPECT_DOUBLE_EQ(settings.min_lr, 1e-4);
  const StepConfig config = make_step_config(settings, DType::bf16);
  EXPECT_EQ(config.micro_batch.sequences, 64);
  EXPECT_EQ(config.micro_batch.length, 256);
  EXPECT_EQ(config.micro_batch.precision, DType::bf16);
  EXPECT_EQ(config.micro_batches, 3);
  EXPECT_EQ(config.max_norm, 2);
  EXPECT_EQ(config.optimizer.beta2, 0.99);
  EXPECT_TRUE(config.optimizer.decay_vectors);
}

TEST(Settings, DefaultsAreInTheirOwnRanges) {
  const SettingValues defaults = values_of(preset_settings("gpt2-tiny"));
  EXPECT_EQ(check_settings(defaults), defaults);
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
  EXPECT_TRUE(refuses(parsing("version = 2\nnovelty = 1"), {"version 2", "newer"}));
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
