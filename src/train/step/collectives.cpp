#include "train/step/collectives.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>

#include "core/arithmetic.h"

namespace whelp {
namespace {

/// Some of the evaluation batches of other examples. It claims all their labels, so the ranks' losses add up.
class ShardedBatches final : public Examples {
 public:
  ShardedBatches(const Examples& all, int64_t batch, const ProcessGroup& group)
      : all_(all), batch_(batch), group_(group) {}

  [[nodiscard]] int64_t sequences() const override {
    return (ceil_div(all_.sequences(), batch_) + group_.size() - 1 - group_.rank()) / group_.size() * batch_;
  }
  [[nodiscard]] Batch evaluation_batch(int64_t batch, int64_t index) const override {
    return all_.evaluation_batch(batch, index * group_.size() + group_.rank());
  }

  [[nodiscard]] int64_t tokens() const override { return all_.tokens(); }
  [[nodiscard]] int64_t label_count() const override { return all_.label_count(); }
  [[nodiscard]] bool packed() const override { return all_.packed(); }
  [[nodiscard]] double steps_per_epoch(int64_t batch) const override { return all_.steps_per_epoch(batch); }
  [[nodiscard]] double padding(int64_t batch) const override { return all_.padding(batch); }
  [[nodiscard]] Batch training_batch(int64_t batch, uint64_t seed, int64_t step) const override {
    return all_.training_batch(batch, seed, step);
  }

 private:
  const Examples& all_;
  int64_t batch_;
  const ProcessGroup& group_;
};

void all_reduce_bucket(ProcessGroup& group, Device& device, std::span<const DeviceTensor* const> tensors,
                       int64_t bytes) {
  std::vector<PendingTensor> reads;
  for (const DeviceTensor* tensor : tensors) reads.emplace_back(device, *tensor);
  std::vector<float> numbers(bytes / sizeof(float));
  const std::span<std::byte> all = std::as_writable_bytes(std::span(numbers));
  auto next = all.begin();
  for (PendingTensor& read : reads) {
    const HostTensor tensor = std::move(read).wait();
    next = std::ranges::copy(tensor.bytes, next).out;
  }
  group.all_reduce(numbers);
  size_t offset = 0;
  for (const DeviceTensor* tensor : tensors) {
    write_pieces(device, *tensor, all.subspan(offset, tensor->bytes()));
    offset += tensor->bytes();
  }
}

}  // namespace

void all_reduce_gradients(ProcessGroup& group, Runtime& runtime, int64_t bucket_bytes) {
  std::vector<const DeviceTensor*> bucket;
  int64_t bytes = 0;
  const auto flush = [&] {
    all_reduce_bucket(group, runtime.device(), std::exchange(bucket, {}), std::exchange(bytes, 0));
  };
  for (const auto& [name, tensor] : runtime.variables()) {
    if (name.role != Role::gradient) continue;
    bucket.push_back(&tensor);
    if (bytes += tensor.bytes(); bytes >= bucket_bytes) flush();
  }
  flush();
}

Executable load_with_same_kernels(ProcessGroup& group, Runtime& runtime, const Plan& plan) {
  KernelPicks& picks = runtime.device().tuning().picks;
  if (group.is_main()) {
    Executable executable = runtime.load(plan);
    std::string lines;
    for (const auto& [problem, kernel] : picks) lines.append(problem).append("\n").append(kernel).append("\n");
    group.broadcast(lines);
    return executable;
  }
  std::istringstream lines(group.broadcast(""));
  for (std::string problem, kernel; std::getline(lines, problem) && std::getline(lines, kernel);) {
    picks[problem] = kernel;
  }
  return runtime.load(plan);
}

std::optional<double> evaluate_across_ranks(ProcessGroup& group, Evaluator& evaluator, const Examples& examples,
                                            int64_t batch, const std::function<bool()>& cancelled) {
  const std::optional<Score> own = evaluator.evaluate(ShardedBatches(examples, batch, group), cancelled);
  std::array sums{own ? own->loss : 0, own ? 0.0 : 1.0};
  group.all_reduce(sums);
  const auto [loss, cancellations] = sums;
  return cancellations > 0 ? std::nullopt : std::optional(loss);
}

}  // namespace whelp
