#include "api/inference.h"

#include <gtest/gtest.h>

#include <future>

#include "support/bad_input.h"
#include "support/models.h"
#include "weights/weights.h"

namespace whelp {
namespace {

struct Rig {
  explicit Rig(const ModelOptions& options)
      : inference(chosen, model, *tokenizer, options, [this](Runtime& runtime) {
          std::vector<Parameter> parameters = parameters_of(model);
          for (Parameter& parameter : parameters) parameter.init.deviation = 0.4F;
          initialize_weights(runtime, parameters, 1);
        }) {}

  Generation generate(const GenerateOptions& options) {
    Session session = inference.start(options);
    while (session.next()) {
    }
    return session.so_far();
  }

  ChosenDevice chosen = open_device({.device = "cpu", .precision = "f32", .threads = 1}, {});
  Gpt2 model{{.vocabulary = 256, .context = 5000, .layers = 1, .heads = 2, .width = 16}};
  std::unique_ptr<Tokenizer> tokenizer = byte_tokenizer();
  Inference inference;
};

TEST(Inference, ThreadsShareABatchWhileTheCacheGrows) {
  const auto options = [](uint64_t seed) {
    return GenerateOptions{.prompt = std::string(seed == 5 ? 1100 : 1 + seed, 'a'), .max_tokens = 40, .seed = seed};
  };
  Rig shared({.batch_size = 3});
  std::vector<std::future<Generation>> results(10);
  for (uint64_t seed = 0; seed < 10; ++seed) {
    results[seed] = std::async(std::launch::async, [&, seed] { return shared.generate(options(seed)); });
  }
  Rig alone({});
  for (uint64_t seed = 0; seed < 10; ++seed) EXPECT_EQ(results[seed].get().ids, alone.generate(options(seed)).ids);
}

TEST(Inference, TheCacheGrowsWithTheTextAndKeepsWhatItHeld) {
  constexpr int64_t kTokenBytes = int64_t{2} * 16 * 4;
  Rig rig({});
  const auto bytes_after = [&](size_t prompt_tokens) {
    // It may go on for ever, and takes memory only for the tokens that it has.
    GenerateOptions options{.prompt = std::string(prompt_tokens, 'a'), .max_tokens = INT64_MAX, .seed = 0};
    for (char stop = 1; stop <= '~'; ++stop) options.stop.emplace_back(1, stop);
    const Generation generation = rig.generate(options);
    EXPECT_LT(generation.ids.size(), 500);
    return std::pair(rig.inference.allocated_bytes(), generation.reused_tokens);
  };
  const int64_t least = bytes_after(1).first;
  EXPECT_NEAR(bytes_after(500).first, least, 8192);
  const auto [bytes, reused] = bytes_after(1500);
  EXPECT_GE(bytes - least, 1024 * kTokenBytes);
  EXPECT_GE(reused, 500);
  EXPECT_GE(bytes_after(3000).second, 1500);
  const std::vector<float> logits = rig.inference.logits(std::vector<int32_t>(1100, 'a'), {});
  EXPECT_EQ(logits.size(), 1100 * 256);
}

TEST(Inference, ADroppedSessionGivesItsPlaceToTheNext) {
  Rig rig({.context = 8});
  std::optional endless(rig.inference.start({.max_tokens = INT64_MAX}));
  Session waiting = rig.inference.start({.max_tokens = 3});
  EXPECT_EQ(waiting.next(), "");
  EXPECT_TRUE(waiting.so_far().ids.empty());
  endless.reset();
  while (waiting.next()) {
  }
  EXPECT_EQ(waiting.so_far().ids.size(), 3);
}

TEST(Inference, AGenerationThatNobodyReadsWaitsForItsReader) {
  Rig rig({.context = 64});
  Session unread = rig.inference.start({.max_tokens = INT64_MAX});
  // Each errand lets one more step through, and only the device's thread may look at the sequence.
  const auto sampled = [&] {
    int64_t tokens = 0;
    rig.inference.borrow([&](Runtime&, const StopCallback&) { tokens = unread.sequence()->unread_tokens(); }, {});
    return tokens;
  };
  while (sampled() < 4096) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const int64_t before = sampled();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  EXPECT_LE(sampled(), before + 2);
  while (unread.so_far().ids.size() < 5000) unread.next();
}

TEST(Inference, AnErrandEndsBeforeAnExceptionOfItsCallerLeaves) {
  Rig rig({});
  std::atomic_bool running = false;
  const auto work = [&](Runtime&, const StopCallback& stopped) {
    for (running = true; !stopped();) std::this_thread::yield();
    running = false;
  };
  EXPECT_THROW(rig.inference.borrow(work, [&] { return running ? throw std::logic_error("leave") : false; }),
               std::logic_error);
  EXPECT_FALSE(running);
}

TEST(ModelOptions, ThoseThatDoNotApplyAreRefused) {
  const Gpt2 gpt2({});
  const Bdh bdh({});
  EXPECT_TRUE(refuses([&] { check_model_options({.state = "f32"}, gpt2); }, {"state", "BDH"}));
  EXPECT_TRUE(refuses([&] { check_model_options({.dense = true}, gpt2); }, {"dense", "BDH"}));
  EXPECT_TRUE(refuses([&] { check_model_options({.quant = "int4"}, gpt2); }, {"quant", "'int4'"}));
  EXPECT_TRUE(refuses([&] { check_model_options({.batch_size = 65}, gpt2); }, {"batch_size", "64"}));
  EXPECT_TRUE(refuses([&] { check_model_options({.context = 1 << 20}, gpt2); }, {"context"}));
  EXPECT_TRUE(refuses([&] { check_model_options({.state = "int4"}, bdh); }, {"state", "'int4'"}));
  EXPECT_TRUE(
      refuses([&] { check_model_options({.state = "int8", .dense = true}, bdh); }, {"dense", "state = \"int8\""}));
  EXPECT_NO_THROW(check_model_options({.quant = "int8", .state = "int8"}, bdh));
}

}  // namespace
}  // namespace whelp
