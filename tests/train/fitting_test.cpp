#include "train/run/memory_fitting.h"

#include <fmt/format.h>

#include "models/lora.h"
#include "models/loss.h"
#include "support/bad_input.h"
#include "support/models.h"
#include "support/paper_device.h"
#include "weights/gguf_mix.h"

namespace whelp::testing {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

constexpr LlamaConfig kQwen3Small{.family = LlamaConfig::Family::qwen3,
                                  .vocabulary = 151936,
                                  .context = 40960,
                                  .layers = 28,
                                  .heads = 16,
                                  .key_heads = 8,
                                  .head_size = 128,
                                  .width = 1024,
                                  .hidden = 3072,
                                  .tied = true};

constexpr LlamaConfig larger_qwen3(int64_t width, int64_t hidden, bool tied) {
  LlamaConfig sizes = kQwen3Small;
  sizes.layers = 36;
  sizes.heads = 32;
  sizes.width = width;
  sizes.hidden = hidden;
  sizes.tied = tied;
  return sizes;
}
constexpr LlamaConfig kFourBillion = larger_qwen3(2560, 9728, true);
constexpr LlamaConfig kEightBillion = larger_qwen3(4096, 12288, false);

/// A run on packed chats that is only planned.
struct Problem {
  Problem(const LlamaConfig& sizes, bool lora, int64_t sequences, int64_t length)
      : model(std::make_shared<Llama>(sizes)) {
    if (lora) model = std::make_shared<Architecture>(model->with_lora({.rank = 16}));
    settings.batch_size = sequences;
    settings.context = length;
    settings.sample_every = 0;
    config.micro_batch = {.sequences = sequences,
                          .length = length,
                          .precision = DType::bf16,
                          .packed = true,
                          .loss_chunk = usual_chunk_tokens(sequences * length, sizes.vocabulary, DType::bf16, true)};
  }

  RunPlans fit(const MemoryLimits& limits) {
    notices.clear();
    return fit_to_memory(device, *model, settings, config, limits, [&](std::string_view text) { notices += text; });
  }
  RunPlans freely() { return {device, *model, settings, config}; }
  [[nodiscard]] double seconds(const RunPlans& plans) const {
    return static_cast<double>(plans.config().micro_batches) * plans.pass_seconds(device.info().rates);
  }

  PaperDevice device;
  std::shared_ptr<const Architecture> model;
  Settings settings;
  StepConfig config;
  std::string notices;
};

TEST(Fitting, KeepsTheLimitsAndLosesNoSpeedToMoreMemory) {
  for (uint64_t seed = 0; seed < 25; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    LlamaConfig sizes = kQwen3Small;
    sizes.vocabulary = 512;
    sizes.layers = static_cast<int>(2 + random.below(7));
    sizes.width = 256 << random.below(4);
    sizes.hidden = sizes.width * (2 + random.below(3));
    const bool lora = random.below(2) == 0;
    const int64_t sequences = 1 + random.below(12);
    Problem problem(sizes, lora, sequences, 512 << random.below(5));
    const int64_t host_bytes = random.below(2) * kGiB;
    const int64_t free_bytes = problem.freely().memory().total;

    std::optional<double> with_less;
    for (int64_t bytes = free_bytes / 16; bytes < 2 * free_bytes; bytes += bytes / 3) {
      try {
        const RunPlans plans = problem.fit({bytes, host_bytes});
        EXPECT_LE(plans.memory().total, bytes);
        EXPECT_LE(plans.memory().offloaded, host_bytes);
        EXPECT_GE(plans.sequences() * plans.config().micro_batches, sequences);
        EXPECT_EQ(problem.notices.empty(), bytes >= free_bytes);
        // It chooses by interpolation, which may misjudge a near tie.
        EXPECT_LE(problem.seconds(plans), 1.01 * with_less.value_or(INFINITY)) << bytes;
        with_less = problem.seconds(plans);
      } catch (const InputError& error) {
        EXPECT_FALSE(with_less) << error.what();
      }
    }
    EXPECT_TRUE(with_less);
  }
}

TEST(Fitting, FitsPublishedModelsOnSmallCards) {
  for (const auto& [sizes, sequences, length, gibibytes] :
       {std::tuple{kFourBillion, 8, 2048, 16}, {kQwen3Small, 8, 2048, 6}, {kQwen3Small, 1, 32768, 12}}) {
    Problem problem(sizes, true, sequences, length);
    const RunPlans plans = problem.fit({gibibytes * kGiB, 4 * kGiB});
    EXPECT_LE(plans.memory().total, gibibytes * kGiB);
    EXPECT_GT(problem.seconds(problem.freely()) / problem.seconds(plans), 0.75);
  }
}

TEST(Fitting, FitsQloraOnALaptopsCard) {
  for (const auto& [sizes, bytes] : {std::pair{kEightBillion, 13 * kGiB / 2}, {kFourBillion, 7 * kGiB / 2}}) {
    Problem problem(sizes, true, 8, 2048);
    problem.settings.model = "./trained";
    problem.settings.sample_every = 100;
    EXPECT_TRUE(refuses([&, limit = bytes] { problem.fit({limit, 4 * kGiB}); }, {"q4_k_m"}));
    const BlockTypes types = block_types(*problem.model, *find_mix("q4_k_m"));
    problem.model = std::make_shared<Architecture>(problem.model->with_blocks(types));
    EXPECT_LE(problem.fit({bytes, 4 * kGiB}).memory().total, bytes);
  }
}

TEST(Fitting, OffloadsOnlyWhatTheHostHasRoomFor) {
  Problem problem(kQwen3Small, true, 1, 32768);
  EXPECT_GT(problem.fit({5 * kGiB, 4 * kGiB}).memory().offloaded, 0);
  EXPECT_TRUE(mentions(problem.notices, {"blocks are computed twice", "offloaded to the host"}));
  EXPECT_TRUE(refuses([&] { problem.fit({4 * kGiB, 0}); }, {"4.00 GiB"}));
}

TEST(Fitting, GivesUpTheLogitsRoomBeforeItRefuses) {
  Problem problem(kQwen3Small, true, 1, 2048);
  problem.config.checkpointing = {GradientCheckpointing::kAllBlocks};
  const int64_t usual_chunk = std::exchange(problem.config.micro_batch.loss_chunk, 16);
  const int64_t least = problem.freely().memory().total;
  problem.config.checkpointing = {};
  problem.config.micro_batch.loss_chunk = usual_chunk;
  EXPECT_LE(problem.fit({least, 0}).memory().total, least);
  EXPECT_TRUE(mentions(problem.notices, {"the output head takes at most"}));
  EXPECT_TRUE(refuses([&] { problem.fit({least - 1, 0}); }, {"GiB"}));
}

TEST(Fitting, AResumedRunRecomputesBeforeItRoundsOtherwise) {
  Problem problem(kQwen3Small, true, 8, 2048);
  EXPECT_LT(problem.fit({12 * kGiB, 0}).sequences(), 8);
  const RunPlans resumed = problem.fit({.device_bytes = 12 * kGiB, .keeps_rounding = true});
  EXPECT_EQ(resumed.sequences(), 8);
  EXPECT_EQ(resumed.config().micro_batch.loss_chunk, problem.config.micro_batch.loss_chunk);
  EXPECT_GT(resumed.recomputed_blocks(), 0);
}

}  // namespace
}  // namespace whelp::testing
