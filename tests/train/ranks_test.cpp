#include <gtest/gtest.h>

#include <algorithm>

#include "support/devices.h"
#include "support/forwarding_device.h"
#include "train/trainee.h"

namespace whelp::testing {
namespace {

constexpr Gpt2Config kModel{.vocabulary = 37, .context = 16, .layers = 3, .heads = 2, .width = 16};
constexpr int64_t kBucketBytes = 4096;

/// The same `sequences` for each of the ranks.
Batch repeated_batch(int64_t sequences, int ranks) {
  Batch batch = Batch::blank(sequences * ranks, kModel.context);
  for (int64_t i = 0; i < std::ssize(batch.tokens); ++i) {
    const int64_t own = i % (sequences * kModel.context);
    batch.tokens[i] = static_cast<int32_t>(own * own % kModel.vocabulary);
    if (own % 5 != 0) batch.targets[i] = (batch.tokens[i] + 1) % 37;
  }
  return batch;
}

StepConfig linked(StepConfig config, int ranks) {
  config.data_parallel = {
      .ranks = ranks, .all_reduce = DataParallel::AllReduce::on_device, .bucket_bytes = kBucketBytes};
  return config;
}

template <typename Op>
bool is(const Node& node) {
  return node.op.is<Op>();
}

TEST(DataParallel, DealsEverySequenceOnce) {
  for (int ranks = 1; ranks <= 9; ++ranks) {
    for (int64_t sequences = 1; sequences <= 20; ++sequences) {
      int64_t next = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const DataParallel data_parallel{rank, ranks};
        EXPECT_EQ(data_parallel.begin(sequences), std::exchange(next, data_parallel.end(sequences)));
        EXPECT_LE(next - data_parallel.begin(sequences), data_parallel.largest_share(sequences));
        EXPECT_GE(next - data_parallel.begin(sequences), sequences / ranks);
      }
      EXPECT_EQ(next, sequences);
    }
  }
}

TEST(Buckets, SumWhatOneProcessComputes) {
  for (const int64_t passes : {1, 2, 4}) {
    for (const bool recompute : {false, true}) {
      SCOPED_TRACE(std::to_string(passes) + (recompute ? " passes, recomputing" : " passes"));
      const auto device = open_device("reference");
      device->link(0, 2, {});
      Trainee alone(*device, {.micro_batch = {2 * passes, kModel.context, DType::f32}}, kModel);
      const StepConfig own{.micro_batch = {1, kModel.context, DType::f32},
                           .micro_batches = passes,
                           .checkpointing = {recompute ? GradientCheckpointing::kAllBlocks : 0}};
      Trainee first_of_two(*device, linked(own, 2), kModel);
      for (int step = 0; step < 2; ++step) {
        const StepFigures expected = alone.step(repeated_batch(passes, 2));
        const StepFigures figures = first_of_two.step(repeated_batch(passes, 2));
        EXPECT_NEAR(2 * figures.loss, expected.loss, 1e-5);
        EXPECT_NEAR(figures.gradient_norm, expected.gradient_norm, 1e-5 * expected.gradient_norm);
        EXPECT_LE(relative_error(first_of_two.all(Role::gradient), alone.all(Role::gradient)), 1e-5);
      }
    }
  }
}

/// Each gradient starts once, right after a node that touches its bucket, and no later node touches its memory.
void check_placement(const Plan& plan) {
  const std::vector<Node>& nodes = plan.graph.nodes;
  const auto variable_of = [&](ValueId id) {
    const bool is_variable = id != kAbsent && plan.value_places[id].region == Plan::Place::Region::variable;
    return is_variable ? plan.value_places[id].index : kAbsent;
  };
  const auto touches = [&](const Node& node, const std::set<ValueId>& variables) {
    const auto is_one = [&](ValueId id) { return variables.contains(variable_of(id)); };
    return std::ranges::any_of(node.reads(), is_one) || std::ranges::any_of(node.outputs, is_one);
  };
  ASSERT_TRUE(is<op::FinishReductions>(nodes.back()));
  std::set<ValueId> started;
  const Node* previous = nullptr;
  for (const Node& node : std::span(nodes).first(nodes.size() - 1)) {
    EXPECT_FALSE(touches(node, started)) << traits(node.op).name;
    if (!is<op::StartReduction>(node)) {
      previous = &node;
      continue;
    }
    std::set<ValueId> bucket;
    for (const ValueId id : node.inputs) bucket.insert(variable_of(id));
    EXPECT_TRUE(previous != nullptr && touches(*previous, bucket));
    started.merge(bucket);
  }
  EXPECT_EQ(started.size(), plan.graph.parameters.size());
}

TEST(Buckets, StartEarlyAndChangeNoFusionOrMemory) {
  const auto reference = open_device("reference");
  class Fusing : public ForwardingDevice {
   public:
    explicit Fusing(Device& inner) : ForwardingDevice(inner) { taken = common_fusions(); }
    int64_t scratch_bytes(const Instruction&) override { return 0; }
  } device(*reference);
  const Gpt2 model(kModel);

  for (const int variant : {0, 1, 2, 3, 4, 5, 6, 7}) {
    SCOPED_TRACE(variant);
    const StepConfig config{.micro_batch = {2, kModel.context, DType::bf16},
                            .micro_batches = (variant & 1) != 0 ? 3 : 1,
                            .checkpointing = {(variant & 2) != 0 ? GradientCheckpointing::kAllBlocks : 0},
                            .fp8 = (variant & 4) != 0};
    StepConfig on_host = config;
    on_host.data_parallel.all_reduce = DataParallel::AllReduce::on_host;
    const std::vector<Plan> plain = plan_step(device, model, on_host);
    const std::vector<Plan> plans = plan_step(device, model, linked(config, 2));
    const Plan& last_pass = plans[plans.size() - 2];
    const std::vector<Node>& nodes = last_pass.graph.nodes;
    check_placement(last_pass);
    for (const Plan& plan : plans) {
      EXPECT_EQ(std::ranges::any_of(plan.graph.nodes, is<op::StartReduction>), &plan == &last_pass);
    }

    const auto buckets = std::ranges::count_if(nodes, is<op::StartReduction>);
    EXPECT_GE(buckets, 6);
    EXPECT_EQ(std::ssize(nodes), std::ssize(plain.rbegin()[1].graph.nodes) + buckets + 1);
    EXPECT_EQ(last_pass.workspace.total_bytes(), plain.rbegin()[1].workspace.total_bytes());
    const auto backward = std::ranges::find_if(nodes, &Node::backward);
    EXPECT_LT(std::ranges::find_if(nodes, is<op::StartReduction>) - backward, (nodes.end() - backward) / 2);
  }
}

}  // namespace
}  // namespace whelp::testing
