#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "io/files.h"
#include "io/safetensors.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"
#include "whelp/model.h"
#include "whelp/train.h"

namespace whelp {
namespace {

using namespace std::string_literals;

class Stepping : public ::testing::Test {
 protected:
  [[nodiscard]] TrainOptions options(const std::string& name, SettingValues settings = {}) const {
    std::string text;
    for (int i = 0; i < 20; ++i) text += "abcde\n";
    settings.merge(SettingValues{{"device", "cpu"s},
                                 {"precision", "f32"s},
                                 {"layers", 1},
                                 {"heads", 1},
                                 {"width", 8},
                                 {"context", 4},
                                 {"batch_size", 2},
                                 {"steps", 8},
                                 {"lr", 0.03},
                                 {"warmup", 2},
                                 {"eval_every", 3},
                                 {"save_every", 4},
                                 {"sample_every", 0}});
    return {.data = {folder.write("text.txt", text)}, .out = folder / name, .settings = settings, .resume = true};
  }

  void expect_same_files(const std::string& one, const std::string& other) const {
    for (const char* file : {"model.safetensors", "checkpoints/step-00000008.safetensors", "loss.svg", "run.toml"}) {
      EXPECT_EQ(read_file(folder / one / file), read_file(folder / other / file)) << file;
    }
  }

  TempFolder folder;
};

TEST_F(Stepping, GivesTheBytesOfTrainWhateverIsReadAndWhereverItIsLeft) {
  const SettingValues settings{{"dropout", 0.2}};
  std::vector<double> expected;
  train(options("whole", settings), {.on_step = [&](const TrainProgress& step) { expected.push_back(step.loss); }});

  std::vector<double> losses;
  const auto step_and_look = [&](Trainer& trainer) {
    losses.push_back(trainer.step().value().loss);
    trainer.evaluate();
    trainer.generate({.prompt = "ab", .max_tokens = 3});
    trainer.gradient(trainer.weight_names().front());
    trainer.save();
  };
  const auto leave_by_an_exception = [&] {
    Trainer trainer(options("stepped", settings));
    for (int step = 0; step < 4; ++step) step_and_look(trainer);
    trainer.queue_step();
    throw std::runtime_error("the caller's own");
  };
  EXPECT_THROW(leave_by_an_exception(), std::runtime_error);
  losses.push_back(expected[4]);

  Trainer trainer(options("stepped", settings));
  EXPECT_EQ(trainer.steps_taken(), 5);
  while (trainer.steps_taken() < 8) step_and_look(trainer);
  EXPECT_FALSE(trainer.step());
  EXPECT_FALSE(trainer.finish().interrupted);
  EXPECT_EQ(losses, expected);
  expect_same_files("stepped", "whole");
}

TEST_F(Stepping, ReadsAQueuedStepsFiguresOnceTheNextIsQueuedOrSomethingIsDue) {
  std::string events;
  Trainer trainer(options("run"), {.on_step = [&](const TrainProgress& step) { events += std::to_string(step.step); },
                                   .on_validation = [&](const Validation&) { events += 'v'; }});
  while (trainer.queue_step()) events += '|';
  EXPECT_EQ(events, "|1|23v|4||56v||78v|");
}

TEST_F(Stepping, EvaluatesSamplesAndSavesTheWeightsAsTheyAreNow) {
  Validation scheduled;
  Trainer trainer(options("run"), {.on_validation = [&](const Validation& validation) { scheduled = validation; }});
  for (int step = 0; step < 3; ++step) trainer.queue_step();
  EXPECT_EQ(trainer.evaluate().loss, scheduled.loss);
  EXPECT_DOUBLE_EQ(std::log(scheduled.perplexity()), scheduled.loss);
  trainer.step();
  trainer.queue_step();
  EXPECT_EQ(trainer.evaluate().step, 5);

  trainer.save_model(folder / "now");
  const SafetensorsFile saved(folder / "now/model.safetensors");
  ASSERT_EQ(trainer.weight_names().size(), saved.entries().size());
  for (const std::string& name : trainer.weight_names()) {
    const Array weight = trainer.weight(name);
    const HostTensor expected = saved.read(name);
    EXPECT_EQ(weight.shape, expected.type.shape) << name;
    EXPECT_TRUE(std::ranges::equal(weight.values, expected.as<float>())) << name;
  }
  const GenerateOptions greedy{.prompt = "a", .max_tokens = 3, .temperature = 0};
  Model model(folder / "now", {.device = "cpu", .precision = "f32"});
  EXPECT_EQ(trainer.generate(greedy).text, model.generate(greedy).text);
  EXPECT_EQ(trainer.tokenize("bad"), model.tokenize("bad"));
  EXPECT_TRUE(refuses([&] { trainer.save_model(folder / "now"); }, {"new or empty folder"}));
}

TEST_F(Stepping, SamplesOnlyWithinTheCapOnMemory) {
  const auto capped = [&](const std::string& name, int64_t sample_every) {
    const int64_t bytes = plan_training(options(name, {{"sample_every", sample_every}})).memory.total;
    return Trainer(
        options(name, {{"sample_every", sample_every}, {"max_memory", static_cast<double>(bytes) / 0x1p30}}));
  };
  const GenerateOptions greedy{.prompt = "a", .max_tokens = 3, .temperature = 0};
  Trainer unplanned = capped("unplanned", 0);
  EXPECT_TRUE(refuses([&] { unplanned.generate(greedy); }, {"max_memory", "sample_every"}));
  EXPECT_TRUE(unplanned.step());
  EXPECT_EQ(capped("planned", 100).generate(greedy).text.size(), 3);
}

TEST_F(Stepping, SaysWhichModelItLeavesIfItStopsBetweenValidations) {
  const auto last_notice_after = [&](int steps) {
    std::string last;
    Trainer trainer(options("run"), {.on_notice = [&](const Notice& notice) { last = notice; }});
    for (int step = 0; step < steps; ++step) trainer.step();
    last.clear();
    trainer.finish();
    return last;
  };
  EXPECT_NE(last_notice_after(2).find("no model yet"), std::string::npos);
  EXPECT_EQ(last_notice_after(1), "");
  EXPECT_NE(last_notice_after(1).find("the model of step 3"), std::string::npos);
}

TEST_F(Stepping, GivesGradientsThatAreNeitherClippedNorScaled) {
  for (const std::string optimizer : {"adamw", "sgd", "adagrad", "lamb", "muon"}) {
    for (const std::string precision : {"f32", "f16"}) {
      SCOPED_TRACE(optimizer + " in " + precision);
      Trainer trainer(options(optimizer + precision, {{"device", "reference"s},
                                                      {"optimizer", optimizer},
                                                      {"precision", precision},
                                                      {"loss_scale", 64},
                                                      {"clip", 0.01}}));
      EXPECT_TRUE(refuses([&] { trainer.gradient(trainer.weight_names().front()); }, {"taken a step"}));
      const TrainProgress step = trainer.step().value();
      double squares = 0;
      for (const std::string& name : trainer.weight_names()) {
        for (const double value : trainer.gradient(name).values) squares += value * value;
      }
      EXPECT_GT(step.grad_norm, 0.1);
      EXPECT_NEAR(std::sqrt(squares), step.grad_norm, 1e-5 * step.grad_norm);
    }
  }
}

TEST_F(Stepping, TakesTheCallersBatchAndLearningRate) {
  const TrainBatch batch{.ids = {{1, 2, 3, 4, 5}, {3, 1}, {0, 2, 2}},
                         .labels = {{kMaskedLabel, kMaskedLabel, 3, 0, 5}, {3, 1}, {0, 2, kMaskedLabel}}};
  Trainer trainer(
      options("run", {{"optimizer", "sgd"s}, {"momentum", 0}, {"weight_decay", 0}, {"clip", 0}, {"grad_accum", 3}}));
  trainer.save_model(folder / "start");
  Model model(folder / "start", {.device = "cpu", .precision = "f32"});
  double sum = 0;
  for (size_t row = 0; row < batch.ids.size(); ++row) {
    for (size_t i = 1; i < batch.ids[row].size(); ++i) {
      if (batch.labels[row][i] == kMaskedLabel) continue;
      const std::vector<float> all = model.logits({batch.ids[row].data(), &batch.ids[row][i]});
      const std::span logits = std::span(all).last(model.info().vocabulary);
      double total = 0;
      for (const double logit : logits) total += std::exp(logit);
      sum += std::log(total) - logits[batch.labels[row][i]];
    }
  }

  const std::string name = trainer.weight_names().front();
  const Array before = trainer.weight(name);
  const TrainProgress step = trainer.step({batch, 0.5}).value();
  EXPECT_NEAR(step.loss, sum / 5, 1e-5);
  EXPECT_EQ(step.lr, 0.5);
  EXPECT_EQ(step.tokens, 6);
  const Array gradient = trainer.gradient(name);
  const Array after = trainer.weight(name);
  for (size_t i = 0; i < after.values.size(); ++i) {
    EXPECT_NEAR(after.values[i], before.values[i] - 0.5 * gradient.values[i], 1e-6);
  }
}

TEST_F(Stepping, RefusesBadArgumentsAndGoesOnUnchanged) {
  train(options("whole"));
  Trainer trainer(options("run"));
  const auto with = [&](const TrainBatch& batch) { return [&trainer, batch] { trainer.step({batch}); }; };
  EXPECT_TRUE(refuses(with({}), {"0 rows", "1 to 2"}));
  EXPECT_TRUE(refuses(with({{{1, 2}, {1, 2}, {1, 2}}}), {"3 rows", "1 to 2"}));
  EXPECT_TRUE(refuses(with({{{1, 2}, {0, 1, 2, 3, 4, 5}}}), {"ids[1] has 6 tokens", "context of 4"}));
  EXPECT_TRUE(refuses(with({{{1, 6}}}), {"ids[0][1] is 6", "0 to 5"}));
  EXPECT_TRUE(refuses(with({{{kMaskedLabel, 1}}}), {"ids[0][0] is -100"}));
  EXPECT_TRUE(refuses(with({{{1, 2}}, {{1, -1}}}), {"labels[0][1] is -1", "-100"}));
  EXPECT_TRUE(refuses(with({{{1, 2}}, {{2}}}), {"labels[0] has 1", "unshifted"}));
  EXPECT_TRUE(refuses(with({{{1, 2}}, {{1, 2}, {1, 2}}}), {"1 row of ids", "2 of labels"}));
  EXPECT_TRUE(refuses(with({{{1, 2}}, {{1, kMaskedLabel}}}), {"nothing to learn"}));
  for (const double lr : {-1.0, 1e300, std::nan("")})
    EXPECT_TRUE(refuses([&] { trainer.step({.lr = lr}); }, {"lr must be"}));
  EXPECT_TRUE(refuses([&] { trainer.weight("wte"); }, {"no weight 'wte'"}));
  while (trainer.step()) {
  }
  expect_same_files("run", "whole");
}

TEST_F(Stepping, OnlyATrainerResumesARunThatHadTheCallersSteps) {
  const auto go_to = [](Trainer trainer, int64_t steps) {
    while (trainer.steps_taken() < steps) trainer.step({.lr = 0.01 * static_cast<double>(trainer.steps_taken())});
  };
  go_to(Trainer(options("whole")), 8);
  go_to(Trainer(options("broken")), 5);
  EXPECT_TRUE(refuses([&] { train(options("broken")); }, {"5 of this run's 5 steps", "Trainer"}));

  std::string notices;
  go_to(Trainer(options("broken"), {.on_notice = [&](std::string_view text) { notices += text; }}), 8);
  EXPECT_TRUE(mentions(notices, {"5 steps so far", "step 6"}));
  expect_same_files("broken", "whole");
  EXPECT_EQ(train(options("broken")).steps, 8);
  EXPECT_TRUE(refuses([&] { train(options("broken", {{"steps", 9}})); }, {"Trainer"}));
}

TEST_F(Stepping, SavesNothingAfterAFailureButCanStillBeRead) {
  Trainer* self = nullptr;
  {
    Trainer trainer(options("run"), {.on_step = [&](const TrainProgress&) { self->save(); }});
    self = &trainer;
    EXPECT_TRUE(refuses<Error>([&] { trainer.step(); }, {"the trainer is busy"}));
    EXPECT_TRUE(trainer.has_failed());
    EXPECT_FALSE(trainer.gradient(trainer.weight_names().front()).values.empty());
    EXPECT_TRUE(refuses<Error>([&] { trainer.finish(); }, {"the trainer is busy"}));
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder / "run/checkpoints"));
}

}  // namespace
}  // namespace whelp
