#include "train/records/checkpoint.h"

#include <cmath>

#include "device/registry.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"
#include "train/config/architecture_settings.h"
#include "train/config/settings.h"
#include "train/step/step.h"
#include "weights/weights.h"

namespace whelp {
namespace {

/// A tiny model on the reference device, whose vocabulary is padded there.
struct Student {
  explicit Student(uint64_t seed, int64_t width = 4) : model(make_architecture({.width = width, .context = 3}, 5)) {
    runtime.reserve(plans);
    initialize_weights(runtime, parameters, seed);
  }

  double step() {
    const Batch batch{3, {1, 2, 3}, {0, 1, 2}, {2, 3, 4}, {3, 3, 3}};
    return TrainingStep(runtime, plans, config).run(batch, 0.1F, Random(0)).wait().loss;
  }
  void save(const std::filesystem::path& path, const RunState& state = {}) const {
    write_checkpoint(path, state, runtime, parameters);
  }

  std::unique_ptr<Device> device = open_device("reference");
  std::shared_ptr<const Architecture> model;
  StepConfig config{.micro_batch = {1, 3}};
  std::vector<Parameter> parameters = parameters_of(*model);
  std::vector<Plan> plans = plan_step(*device, *model, config);
  Runtime runtime{*device};
};

TEST(Checkpoint, CarriesTrainingOnToTheBit) {
  const TempFolder folder;
  Student first(1);
  first.step();
  first.step();
  first.save(folder / "middle");
  Student second(2);
  Checkpoint(folder / "middle").restore(second.runtime, second.parameters);

  for (int i = 0; i < 2; ++i) EXPECT_EQ(first.step(), second.step());
  first.save(folder / "first");
  second.save(folder / "second");
  EXPECT_EQ(read_file(folder / "first"), read_file(folder / "second"));
  EXPECT_NE(read_file(folder / "first"), read_file(folder / "middle"));
}

TEST(Checkpoint, KeepsTheRunsState) {
  const TempFolder folder;
  const KernelPicks picks{{"matmul 4x4 \"H100\"", "algorithm 7"}};
  Student(1).save(folder / "c", {9, 8, 0.1 + 0.2, 1.5, 7, kNoLoss, 3, 4, 2, 5, 64, 6, "abc", "a chip", picks});
  const RunState state = Checkpoint(folder / "c").state();
  EXPECT_EQ(state.step, 9);
  EXPECT_EQ(state.validated_step, 8);
  EXPECT_EQ(state.loss_chunk, 64);
  EXPECT_EQ(state.train_loss, 0.1 + 0.2);
  EXPECT_EQ(state.loss_sum, 1.5);
  EXPECT_EQ(state.loss_count, 7);
  EXPECT_TRUE(std::isnan(state.best_loss));
  EXPECT_EQ(state.validations_since_best, 3);
  EXPECT_EQ(state.skipped_in_a_row, 4);
  EXPECT_EQ(state.custom_steps, 2);
  EXPECT_EQ(state.micro_batch, 5);
  EXPECT_EQ(state.ranks, 6);
  EXPECT_EQ(state.fingerprint, "abc");
  EXPECT_EQ(state.platform, "a chip");
  EXPECT_EQ(state.picks, picks);
}

TEST(Checkpoint, RefusesOtherFiles) {
  const TempFolder folder;
  const auto open = [&] { Checkpoint{folder / "c"}; };
  write_safetensors(folder / "c", {});
  EXPECT_TRUE(refuses(open, {"not a checkpoint"}));
  write_safetensors(folder / "c", {}, {{"whelp_checkpoint", "3"}});
  EXPECT_TRUE(refuses<NewerCheckpoint>(open, {"version 3"}));
  Student(1).save(folder / "c", {.step = -1});
  EXPECT_TRUE(refuses(open, {"damaged", "step"}));

  Student(1, 8).save(folder / "c");
  Student narrow(1);
  EXPECT_TRUE(refuses([&] { Checkpoint(folder / "c").restore(narrow.runtime, narrow.parameters); }, {"another model"}));
}

TEST(Checkpoint, FindsAFlippedBitInAnyByte) {
  const TempFolder folder;
  Student(1, 1).save(folder / "whole");
  const std::string whole = read_file(folder / "whole");
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string bytes = whole;
    bytes[at] = static_cast<char>(bytes[at] ^ (1 << at % 8));
    const std::filesystem::path path = folder.write("flipped", bytes);
    ASSERT_TRUE(refuses([&] { Checkpoint{path}; }, {"flipped'"})) << at;
  }
}

TEST(Checkpoint, DamageGivesRefusalsAlone) {
  const TempFolder folder;
  Student student(1);
  student.save(folder / "whole");
  const std::string whole = read_file(folder / "whole");
  Random random(3);
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    const std::filesystem::path path = folder.write("damaged", mutated(whole, random));
    const auto restore = [&] { Checkpoint(path).restore(student.runtime, student.parameters); };
    refused += static_cast<int>(static_cast<bool>(refuses(restore, {"damaged'"})));
  }
  EXPECT_GT(refused, 150);
}

}  // namespace
}  // namespace whelp
