#include "infer/scheduler.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>
#include <set>

#include "core/random.h"
#include "data/batches/batch.h"
#include "nn/neurons.h"
#include "support/bad_input.h"
#include "support/forwarding_device.h"
#include "support/models.h"
#include "support/on_every_target.h"
#include "weights/weights.h"

namespace whelp {
namespace {

using Ids = std::vector<int32_t>;
using Model = std::shared_ptr<const Architecture>;

constexpr std::string_view kAlphabet = "\nabcdefghijklmnopqrst";
constexpr int64_t kVocabulary = kAlphabet.size();
constexpr LayerMemory kPooledState{LayerMemory::Kind::pooled_state};

nn::Value mixer(const nn::Scope& scope, const nn::Value& x, const LayerMemory& memory) {
  if (memory.kind == LayerMemory::Kind::state) {
    const nn::NeuronMatrix encoder = nn::encoder_matrix(scope / "encoder", {1, 24, x.width()}, 0.1F, {});
    return nn::recall(scope, nn::excite(x, encoder), x, 1);
  }
  if (memory.kind == LayerMemory::Kind::pooled_state) {
    const nn::Value qkv = nn::linear(scope / "qkv", x, 3 * x.width());
    return nn::gated_delta_rule(scope, nn::causal_convolution(scope / "conv", qkv, {.silu = true}),
                                nn::linear(scope / "a", x, 2), nn::linear(scope / "b", x, 2));
  }
  const int window = memory.window == kNoWindow ? 0 : memory.window;
  return nn::causal_attention(scope, nn::linear(scope / "qkv", x, 3 * x.width()), {.heads = 2, .window = window});
}

/// It has a layer with each of these.
Model model_with(int64_t context, const std::vector<LayerMemory>& layers) {
  const nn::Sizes sizes{.vocabulary = kVocabulary, .context = context, .layers = 1, .heads = 2, .width = 16};
  return std::make_shared<Architecture>(model_of(sizes, [=](const nn::Scope& root) {
    const nn::Table table = nn::table(root / "embedding", sizes.vocabulary, sizes.width);
    nn::Value x = nn::token_embedding(table);
    for (int index = 0; const LayerMemory& layer : layers) x = x + mixer(root / index++, nn::layer_norm(x), layer);
    return nn::output_head(nn::layer_norm(x), table);
  }));
}

std::vector<Model> all_models(int64_t context) {
  return {std::make_shared<Gpt2>(
              Gpt2Config{.vocabulary = kVocabulary, .context = context, .layers = 2, .heads = 2, .width = 16}),
          std::make_shared<Llama>(LlamaConfig{.vocabulary = kVocabulary,
                                              .context = context,
                                              .layers = 2,
                                              .heads = 4,
                                              .key_heads = 2,
                                              .head_size = 8,
                                              .width = 16,
                                              .hidden = 24,
                                              .tied = false}),
          std::make_shared<Bdh>(BdhConfig{
              .vocabulary = kVocabulary, .context = context, .layers = 2, .heads = 2, .width = 16, .neurons = 24}),
          model_with(context, {kPooledState, {}})};
}

Ids random_ids(int64_t count, uint64_t seed) {
  Random random(seed);
  Ids ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(kVocabulary));
  return ids;
}

Ids joined(Ids first, const Ids& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Request {
  std::shared_ptr<Sequence> sequence;
  Generation result;
  std::exception_ptr error;
};

/// A scheduler over weights so large that every token and position matters, and the uncached pass as an oracle.
struct Rig {
  /// Its KV cache starts with one block for each slot.
  Rig(Device& device, Model chosen, int slots, WeightForm weights = WeightForm::rows)
      : model(std::move(chosen)),
        runtime(device),
        decoder(runtime, *model,
                {.weights = weights, .classes = kVocabulary, .slots = slots, .first_cache_tokens = kBlockTokens}) {
    Graph graph;
    graph.output(port::kLogits, add_logits(graph, *model, {.length = model->context()}));
    std::vector<Plan> plans = largest_decoding_plans(device, *model, decoder.form());
    plans.emplace_back(device, std::move(graph));
    runtime.reserve(plans);
    std::vector<Parameter> parameters = parameters_of(*model);
    for (Parameter& parameter : parameters) parameter.init.deviation = 0.4F;
    initialize_weights(runtime, parameters, 1);
    uncached = runtime.load(plans.back());
  }

  Request& add(const GenerateOptions& options) {
    Request& request = requests.emplace_back();
    request.sequence =
        std::make_shared<Sequence>(options, PromptBuilder(*tokenizer).build(options), *tokenizer, [&](Progress news) {
          request.error = news.error;
          if (!news.error) std::move(news).add_to(request.result, {});
        });
    scheduler.add(request.sequence);
    return request;
  }

  void finish() {
    while (!scheduler.is_idle()) scheduler.advance();
  }

  Generation generate(const GenerateOptions& options) {
    const Request& request = add(options);
    finish();
    return request.result;
  }

  HostTensor uncached_logits(std::span<const int32_t> tokens) {
    Batch batch = Batch::blank(1, model->context());
    std::ranges::copy(tokens, batch.tokens.begin());
    uncached->write<int32_t>(port::kTokens, batch.tokens);
    uncached->write<int32_t>(port::kPositions, batch.positions);
    uncached->run();
    return uncached->read(port::kLogits).wait();
  }

  std::vector<float> logits_after(std::span<const int32_t> tokens) {
    const HostTensor logits = uncached_logits(tokens);
    const std::span row = logits.as<float>().subspan((tokens.size() - 1) * logits.type.columns(), kVocabulary);
    return {row.begin(), row.end()};
  }

  /// For each of the tokens, the log-probabilities of the next.
  std::vector<std::vector<double>> predict(std::span<const int32_t> tokens) {
    const HostTensor logits = uncached_logits(tokens);
    std::vector<std::vector<double>> rows;
    for (int64_t t = 0; t < std::ssize(tokens); ++t) {
      const std::span row = logits.as<float>().subspan(t * logits.type.columns(), kVocabulary);
      double total = 0;
      for (const double logit : row) total += std::exp(logit);
      for (double& logit : rows.emplace_back(row.begin(), row.end())) logit -= std::log(total);
    }
    return rows;
  }

  /// Every token that was sampled is the uncached pass's greedy one, or within 1e-3 of it.
  void expect_greedy(const Request& request) {
    const std::span tokens = request.sequence->tokens();
    const std::vector<std::vector<double>> rows = predict(tokens.first(tokens.size() - 1));
    for (int64_t t = request.result.prompt_tokens; t < std::ssize(tokens); ++t) {
      ASSERT_GT(rows[t - 1][tokens[t]], std::ranges::max(rows[t - 1]) - 1e-3) << "token " << t;
    }
  }

  /// The request asked for scores, and those of its new tokens are the uncached pass's.
  void expect_scores(const Request& request) {
    ASSERT_EQ(std::ssize(request.result.scores), request.sequence->options().max_tokens);
    const std::vector<std::vector<double>> rows = predict(request.sequence->tokens());
    for (int64_t t = request.result.prompt_tokens; const ScoredToken& score : request.result.scores) {
      ASSERT_NEAR(score.log_probability, rows[t - 1][score.id], 1e-3) << "token " << t;
      ++t;
    }
  }

  std::unique_ptr<Tokenizer> tokenizer = character_tokenizer({&kAlphabet, 1});
  Model model;
  Runtime runtime;
  Decoder decoder;
  Scheduler scheduler{decoder, model->context()};
  std::optional<Executable> uncached;
  std::list<Request> requests;
};

GenerateOptions scored(Ids prompt, int64_t max_tokens) {
  return {.prompt_ids = std::move(prompt), .max_tokens = max_tokens, .seed = 1, .alternatives = 0};
}

/// Counts the passes that prefill a KV cache, and can pretend to be full.
class WatchedDevice final : public testing::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  [[nodiscard]] int64_t available_bytes() const override { return is_full ? 0 : ForwardingDevice::available_bytes(); }

  std::unique_ptr<Program> compile(std::vector<Instruction> instructions) override {
    using Op = op::CachedAttention;
    const bool is_prefill = std::ranges::any_of(instructions, [](const Instruction& call) {
      return call.op.is<Op>() && call.inputs[Op::kQkv].rows() > call.inputs[Op::kBlockTables].rows();
    });
    std::unique_ptr<Program> program = ForwardingDevice::compile(std::move(instructions));
    return is_prefill ? std::make_unique<Counted>(std::move(program), prefills) : std::move(program);
  }

  int prefills = 0;
  bool is_full = false;

 private:
  class Counted final : public Program {
   public:
    Counted(std::unique_ptr<Program> inner, int& runs) : inner_(std::move(inner)), runs_(&runs) {}
    void run() override {
      ++*runs_;
      inner_->run();
    }
    std::vector<double> profile() override { return inner_->profile(); }

   private:
    std::unique_ptr<Program> inner_;
    int* runs_;
  };
};

class Scheduling : public testing::OnEveryTarget {};

TEST_P(Scheduling, BatchedCachedAndUncachedTokensAgree) {
  for (const Model& model : all_models(128)) {
    for (const int slots : {1, 3}) {
      Rig rig(device(), model, slots);
      for (const auto [prompt, tokens] : {std::pair{1, 20}, {70, 9}, {5, 1}, {16, 30}, {2, 3}, {113, 16}}) {
        rig.add({.prompt_ids = random_ids(prompt, prompt), .max_tokens = tokens, .temperature = 0});
        for (int step = 0; step < 2; ++step) rig.scheduler.advance();
      }
      rig.finish();
      for (const Request& request : rig.requests) {
        ASSERT_EQ(std::ssize(request.result.ids), request.sequence->options().max_tokens);
        rig.expect_greedy(request);
      }
    }
  }
}

TEST_P(Scheduling, ASequenceSamplesInABatchWhatItSamplesAlone) {
  for (const Model& model : all_models(16)) {
    Rig alone(device(), model, 1);
    Rig together(device(), model, 3);
    for (uint64_t seed = 0; seed < 5; ++seed) {
      together.add({.prompt_ids = random_ids(3 + 5 * static_cast<int64_t>(seed), seed),
                    .max_tokens = 25,
                    .temperature = 2,
                    .top_k = seed == 1 ? 5 : 0,
                    .repetition_penalty = seed % 2 == 0 ? 1 : 3.0,
                    .seed = seed,
                    .stop = {seed == 2 ? "c" : "never"}});
    }
    together.finish();
    for (const Request& request : together.requests) {
      EXPECT_EQ(request.result.ids, alone.generate(request.sequence->options()).ids);
    }
  }
}

TEST_P(Scheduling, ALaterTurnReusesWhatItsSlotHolds) {
  for (const Model& model : all_models(128)) {
    Rig rig(device(), model, 2);
    Ids text = random_ids(10, 1);
    for (int turn = 0; turn < 3; ++turn) {
      const Generation answer = rig.generate({.prompt_ids = text, .max_tokens = 6, .temperature = 0});
      EXPECT_EQ(answer.reused_tokens, turn == 0 ? 0 : std::ssize(text) - 5);
      rig.expect_greedy(rig.requests.back());
      text = joined(joined(text, answer.ids), random_ids(4, turn));
      rig.generate({.prompt_ids = random_ids(3, 9), .max_tokens = 2, .seed = 0});  // takes the other slot
    }
    text.resize(35);
    const Generation earlier = rig.generate({.prompt_ids = text, .max_tokens = 6, .temperature = 0});
    const ModelMemory& memory = rig.decoder.memory();
    EXPECT_EQ(earlier.reused_tokens, memory.has_state() || memory.has_pooled_state() ? 0 : 34);
    rig.expect_greedy(rig.requests.back());
  }
}

TEST_P(Scheduling, ASlotServesOnlyItsOwnSalt) {
  for (const Model& model : all_models(128)) {
    Rig rig(device(), model, 1);
    Ids text = random_ids(10, 1);
    const auto reused = [&](const char* salt) {
      const Generation answer =
          rig.generate({.prompt_ids = text, .max_tokens = 2, .temperature = 0, .cache_salt = salt});
      text = joined(text, answer.ids);
      return answer.reused_tokens;
    };
    EXPECT_EQ(reused("a"), 0);
    EXPECT_EQ(reused("a"), 11);
    EXPECT_EQ(reused("b"), 0);
    EXPECT_EQ(reused(""), 0);
  }
}

TEST_P(Scheduling, TheRepetitionPenaltySparesEosTokens) {
  for (const Model& model : all_models(64)) {
    Rig rig(device(), model, 1);
    const Ids ends{1, 2, 5};
    rig.tokenizer->set_info({.roles = {.ends = ends}});
    // Once every other token has been seen, only an EOS token keeps its logit.
    Ids prompt(kVocabulary);
    std::iota(prompt.begin(), prompt.end(), 0);
    rig.generate(
        {.prompt_ids = prompt, .max_tokens = 20, .temperature = 0, .repetition_penalty = 100, .ignore_end = true});
    const std::span tokens = rig.requests.back().sequence->tokens();
    for (size_t t = prompt.size(); t < tokens.size(); ++t) {
      std::vector<float> logits = rig.logits_after(tokens.first(t));
      for (int32_t id = 0; id < kVocabulary; ++id) {
        if (std::ranges::count(ends, id) == 0) logits[id] = Sampling{.repetition_penalty = 100}.penalized(logits[id]);
      }
      ASSERT_GT(logits[tokens[t]], std::ranges::max(logits) - 1e-3) << "token " << t;
    }
  }
}

TEST_P(Scheduling, ASequenceThatLeavesFreesItsSlotAndSpoilsNothing) {
  for (const Model& model : all_models(128)) {
    Rig rig(device(), model, 1);
    Request& first = rig.add({.prompt_ids = random_ids(4, 1), .max_tokens = 100, .temperature = 0});
    while (first.result.ids.size() < 5) rig.scheduler.advance();
    const size_t sampled = first.result.ids.size();
    const Ids longer = joined(joined(random_ids(4, 1), first.result.ids), random_ids(3, 2));
    const Request& second = rig.add({.prompt_ids = longer, .max_tokens = 8, .temperature = 0});
    first.sequence->abandon();
    rig.finish();
    EXPECT_EQ(first.result.ids.size(), sampled);
    EXPECT_GT(second.result.reused_tokens, 4);
    rig.expect_greedy(second);
  }
}

TEST_P(Scheduling, ScoresAreThoseOfTheUncachedPass) {
  for (const auto& [weights, tolerance] : {std::pair{WeightForm::rows, 1e-4}, {WeightForm::int8, 0.03}}) {
    for (const Model& model : all_models(128)) {
      Rig rig(device(), model, 2, weights);
      rig.add({.max_tokens = 9, .seed = 0});
      const Ids prompt = random_ids(70, 3);
      const Generation result =
          rig.generate({.prompt_ids = prompt, .max_tokens = 5, .alternatives = 3, .score_prompt = true});
      const Ids tokens = joined(prompt, result.ids);
      const std::vector<std::vector<double>> rows = rig.predict(tokens);
      ASSERT_EQ(result.prompt_scores.size(), 70);
      ASSERT_EQ(result.scores.size(), 5);
      EXPECT_TRUE(std::isnan(result.prompt_scores[0].log_probability));
      std::vector<double> actual, expected;
      for (size_t t = 1; t < tokens.size(); ++t) {
        const ScoredToken& score = t < 70 ? result.prompt_scores[t] : result.scores[t - 70];
        ASSERT_EQ(score.id, tokens[t]);
        std::vector<double> sorted = rows[t - 1];
        std::ranges::sort(sorted, std::greater{});
        actual.insert(actual.end(), {score.log_probability, score.alternatives.at(2).log_probability});
        expected.insert(expected.end(), {rows[t - 1][tokens[t]], sorted[2]});
      }
      EXPECT_LT(testing::relative_error(actual, expected), tolerance);
    }
  }
}

TEST_P(Scheduling, TheCacheGrowsUnderARunningBatchAndNothingIsPrefilledAgain) {
  WatchedDevice watched(device());
  Rig rig(watched, all_models(200)[1], 2);
  const Request& first = rig.add(scored(random_ids(60, 1), 75));
  const Request& second = rig.add(scored(random_ids(50, 2), 40));
  std::set<int64_t> sizes;
  while (!second.sequence->is_over()) {
    const size_t before = first.result.ids.size();
    rig.scheduler.advance();
    EXPECT_TRUE(before == 0 || first.result.ids.size() > before);
    sizes.insert(rig.decoder.cache_size().pool_blocks.at(kNoWindow));
  }
  rig.finish();
  EXPECT_EQ(sizes, (std::set<int64_t>{2, 4}));
  EXPECT_EQ(rig.decoder.cache_size().table_blocks, 4);
  EXPECT_EQ(watched.prefills, 2);
  rig.expect_scores(first);
  rig.expect_scores(second);
}

TEST_P(Scheduling, ACacheThatHoldsOnlyTheWindowGivesTrainingsLogits) {
  Rig rig(device(), model_with(400, {{.window = 9}, {.window = 60}}), 2);
  rig.add(scored(random_ids(370, 1), 25));
  rig.add(scored(random_ids(250, 2), 20));
  rig.add(scored(random_ids(3, 3), 15));
  rig.finish();
  for (const Request& request : rig.requests) rig.expect_scores(request);
  // Two for each window, and one for a chunk. The two long texts have twelve.
  for (const auto& [window, blocks] : rig.decoder.cache_size().pool_blocks) EXPECT_LE(blocks, 5) << window;
}

TEST_P(Scheduling, AHybridModelKeepsEachKindOfMemory) {
  Rig rig(device(), model_with(160, {{.window = 9}, {LayerMemory::Kind::state}, kPooledState, {}}), 2);
  const Request& first = rig.add(scored(random_ids(120, 1), 12));
  rig.add(scored(random_ids(60, 2), 12));
  rig.finish();
  const Ids text = joined(random_ids(120, 1), first.result.ids);
  EXPECT_EQ(rig.generate(scored(joined(text, {1, 2}), 3)).reused_tokens, 131);
  EXPECT_EQ(rig.generate(scored(text, 3)).reused_tokens, 0);
  for (const Request& request : rig.requests) rig.expect_scores(request);
}

TEST_P(Scheduling, PooledStatesGoBackToTheirSnapshotAndNoFurther) {
  for (const Model& model : {model_with(128, {kPooledState, {}}), model_with(128, {kPooledState})}) {
    Rig rig(device(), model, 1);
    const Ids prompt = random_ids(40, 1);
    const auto edited = [&](int64_t kept, int64_t added) {
      return joined({prompt.begin(), prompt.begin() + kept}, Ids(added, (prompt[kept] + 1) % kVocabulary));
    };
    const std::vector<std::pair<Ids, int64_t>> prompts_and_reused{
        {prompt, 0},          {prompt, 24},
        {edited(37, 3), 24},  {edited(24, 1), 24},   // a step goes on from the snapshot, with no chunk before it
        {edited(24, 1), 24},  {edited(30, 60), 24},  // which moves the snapshot
        {edited(30, 50), 74}, {prompt, 0},
        {edited(23, 5), 0},   {edited(9, 2), 0},  // which leaves none
        {edited(23, 5), 0}};
    for (const auto& [ids, reused] : prompts_and_reused) {
      EXPECT_EQ(rig.generate(scored(ids, 4)).reused_tokens, reused) << "request " << rig.requests.size();
      rig.expect_scores(rig.requests.back());
    }
  }
}

TEST_P(Scheduling, PooledStatesOutliveStepsThatWereQueuedPastAStop) {
  Rig rig(device(), model_with(128, {kPooledState, {}}), 1);
  const Ids prompt = random_ids(30, 1);
  const Ids answer = rig.generate(scored(prompt, 8)).ids;
  GenerateOptions stopping = scored(prompt, 50);
  stopping.stop = {std::string(1, kAlphabet[answer.back()])};
  const Generation stopped = rig.generate(stopping);
  ASSERT_LE(stopped.ids.size(), answer.size());
  EXPECT_GE(rig.generate(scored(joined(prompt, stopped.ids), 4)).reused_tokens, 14);
  rig.expect_scores(rig.requests.back());
}

TEST_P(Scheduling, PooledStatesStepInOneBatchWhileTheCacheGrows) {
  Rig rig(device(), model_with(200, {kPooledState, {}, kPooledState}), 4);
  for (const auto [prompt, tokens] : {std::pair{60, 40}, {150, 12}, {17, 30}}) {
    rig.add(scored(random_ids(prompt, prompt), tokens));
  }
  rig.finish();
  EXPECT_GT(rig.decoder.cache_size().pool_blocks.at(kNoWindow), 4);
  for (const Request& request : rig.requests) rig.expect_scores(request);
  const Graph step = rig.decoder.step_plan(4).graph;
  EXPECT_EQ(step.values[step.outputs.at(port::kSampled)].type.elements(), 4);
}

WHELP_RUN_ON_EVERY_TARGET(Scheduling);
INSTANTIATE_TEST_SUITE_P(Plain, Scheduling, ::testing::Values(testing::Target{"reference", "reference"}),
                         [](const auto& target) { return target.param.label; });

TEST(Scheduler, ScoresALongPromptThroughASlidingWindow) {
  const auto device = open_device("reference");
  Rig rig(*device, all_models(8)[0], 1);
  const Ids prompt = random_ids(30, 4);
  const Generation result =
      rig.generate({.prompt_ids = prompt, .max_tokens = 0, .alternatives = 0, .score_prompt = true});
  EXPECT_EQ(result.finish, Finish::max_tokens);
  ASSERT_EQ(result.prompt_scores.size(), 30);
  for (size_t t = 1, window = 1; t < 30; ++t, window = window < 8 ? window + 1 : 6) {
    const double expected = rig.predict(std::span(prompt).first(t).last(window)).back()[prompt[t]];
    EXPECT_NEAR(result.prompt_scores[t].log_probability, expected, 1e-4) << t;
  }
}

TEST(Scheduler, ReusesAPrefixOnlyIfItsWindowIsStillHeld) {
  const auto device = open_device("cpu");
  Rig rig(*device, model_with(300, {{.window = 20}, {}}), 1);
  Ids text = random_ids(250, 1);
  rig.generate(scored(text, 2));
  for (const auto [tokens, reused] : {std::pair{240, 239}, {212, 211}, {211, 0}}) {
    text.resize(tokens);
    EXPECT_EQ(rig.generate(scored(text, 2)).reused_tokens, reused);
    rig.expect_scores(rig.requests.back());
  }
}

TEST(Scheduler, OnAFullDeviceFinishedTextsGoFirstAndThenTheLongest) {
  const auto device = open_device("cpu");
  for (const Model& model : {all_models(300).front(), all_models(300).back()}) {
    WatchedDevice watched(*device);
    Rig rig(watched, model, 3);
    watched.is_full = true;
    rig.generate(scored(random_ids(20, 1), 2));
    const Request& doomed = rig.add(scored(random_ids(100, 2), 100));
    const Request& spared = rig.add(scored(random_ids(50, 3), 100));
    rig.finish();
    EXPECT_GE(doomed.result.ids.size(), 10);
    EXPECT_TRUE(refuses([&] { std::rethrow_exception(doomed.error); }, {"KV cache is full", "context"}));
    rig.expect_scores(spared);
    EXPECT_EQ(rig.generate(scored(random_ids(20, 1), 2)).reused_tokens, 0);
    rig.expect_scores(rig.requests.back());
  }
}

TEST(Scheduler, APromptThatTheDeviceCannotHoldIsRefusedBeforeItsFirstChunk) {
  const auto device = open_device("cpu");
  WatchedDevice watched(*device);
  Rig rig(watched, all_models(300)[0], 3);
  watched.is_full = true;
  // The second time, the block table is long enough already.
  for (const int prefills : {0, 3}) {
    const Request& doomed = rig.add(scored(random_ids(250, 1), 2));
    rig.finish();
    EXPECT_TRUE(refuses([&] { std::rethrow_exception(doomed.error); }, {"KV cache is full"}));
    EXPECT_EQ(watched.prefills, prefills);
    EXPECT_EQ(rig.generate(scored(random_ids(180, 2), 2)).finish, Finish::max_tokens);
  }
}

TEST(Scheduler, OnAFullDeviceNoTextEndsForBlocksThatNoneNeeds) {
  const auto device = open_device("cpu");
  WatchedDevice watched(*device);
  watched.is_full = true;
  {
    SCOPED_TRACE("a slot's earlier text has all the blocks, and the other slot's prompt goes first");
    Rig rig(watched, all_models(300)[0], 2);
    rig.generate(scored(random_ids(100, 1), 1));
    rig.add(scored(random_ids(10, 2), 5));
    rig.add(scored(random_ids(10, 3), 5));
    rig.finish();
    for (const Request& request : rig.requests) rig.expect_scores(request);
  }
  SCOPED_TRACE("a text ends with its prefill, just as the other needs a second block");
  Rig rig(watched, all_models(300)[0], 2);
  const Request& running = rig.add(scored(random_ids(60, 1), 20));
  while (running.result.ids.size() < 5) rig.scheduler.advance();
  rig.generate(scored(random_ids(10, 2), 1));
  rig.expect_scores(running);
}

TEST(Scheduler, BrokenLogitsEndOnlyTheirOwnSequence) {
  const auto device = open_device("reference");
  Rig rig(*device, all_models(32)[0], 2);
  const VariableName table{Role::weight, "transformer.wpe.weight"};
  HostTensor positions = rig.runtime.read(table, {32, 16});
  positions.as<float>()[size_t{20} * 16] = NAN;
  rig.runtime.write(table, positions);

  const Request& doomed = rig.add({.prompt_ids = random_ids(18, 1), .max_tokens = 10});
  const Request& spared = rig.add({.prompt_ids = random_ids(2, 2), .max_tokens = 15, .temperature = 0});
  const Request& later = rig.add({.prompt_ids = random_ids(18, 1), .max_tokens = 2, .temperature = 0});
  rig.finish();
  EXPECT_EQ(doomed.result.ids.size(), 3);
  EXPECT_TRUE(refuses<Error>([&] { std::rethrow_exception(doomed.error); }, {"NaN"}));
  for (const Request* request : {&spared, &later}) {
    EXPECT_EQ(request->result.finish, Finish::max_tokens);
    rig.expect_greedy(*request);
  }
}

}  // namespace
}  // namespace whelp
