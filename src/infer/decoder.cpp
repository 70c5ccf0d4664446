#include "infer/decoder.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "infer/kv_pools.h"
#include "nn/neuron_layers.h"

namespace whelp {
namespace {

using Kind = Decoding::Kind;

constexpr int32_t kPaddingPosition = -1;
constexpr int32_t kPaddingRow = -1;

int64_t power_of_two_from(int64_t count) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))); }

bool keeps_recent_tokens(const DecodingForm& form) { return form.packed_state && !form.dense; }

BlockManager::Limits limits_of(const Architecture& model, const DecodingForm& form) {
  return {form.slots, std::min(form.most_cache_tokens, model.context()), std::max(form.longest_chunk, kChunkTokens)};
}

Graph graph_in_form(const Architecture& model, const ModelMemory& memory, const DecodingForm& form,
                    const CacheSize& cache, Kind kind, int64_t size, int slot) {
  const bool steps = kind == Kind::step;
  PassShape shape{.sequences = steps ? size : 1, .length = steps ? 1 : size, .precision = form.precision};
  if (memory.has_state()) shape.state = form.packed_state ? StateForm::int8 : StateForm::f32;
  return decoding_graph(model, shape,
                        {.kind = kind,
                         .weights = form.weights,
                         .classes = form.classes,
                         .cache = cache,
                         .state_rows = memory.has_pooled_state() ? StateRows(form.slots).size() : 0,
                         .slot = slot,
                         .sparse = steps && memory.has_state() && !form.dense});
}

/// A kernel may read and write any row of a pool of states, so that cannot be cut into pieces.
void check_state_pools(const Graph& pass, const DeviceInfo& device) {
  for (const Node& node : pass.nodes) {
    if (!node.op.is<op::CachedDeltaRule>()) continue;
    const int64_t bytes = pass.values[node.inputs[op::CachedDeltaRule::kPool]].type.bytes();
    if (bytes <= device.max_tensor_bytes) continue;
    refuse("a layer's recurrent states need {} MiB, but a tensor on {} holds {} MiB at most; use a smaller {}",
           bytes >> 20, device.id, device.max_tensor_bytes >> 20, option("batch_size"));
  }
}

}  // namespace

std::vector<Plan> largest_decoding_plans(Device& device, const Architecture& model, const DecodingForm& form) {
  const ModelMemory memory = memory_of(model);
  const BlockManager blocks(memory.windows(), limits_of(model, form), form.first_cache_tokens);
  const auto graph = [&](Kind kind, int64_t size, int slot) {
    return graph_in_form(model, memory, form, blocks.size(), kind, size, slot);
  };
  Graph prefill = graph(Kind::prefill, std::min(form.longest_chunk, model.context()), 0);
  check_state_pools(prefill, device.info());
  std::vector<Plan> plans;
  plans.emplace_back(device, std::move(prefill));
  for (int slot = 0; slot < (memory.has_state() ? form.slots : 1); ++slot) {
    const Graph step = graph(Kind::step, memory.has_state() ? 1 : form.slots, slot);
    plans.emplace_back(device, step);
    if (slot == 0 && keeps_recent_tokens(form)) plans.emplace_back(device, folding_graph(step));
  }
  return plans;
}

void PendingTokens::add(Executable& executable, size_t rows, bool with_logits) {
  parts_.push_back({rows, executable.read(port::kSampled)});
  if (with_logits) parts_.back().logits = executable.read(port::kLogits);
}

std::vector<SampledToken> PendingTokens::wait() && {
  std::vector<SampledToken> sampled;
  for (Part& part : parts_) {
    const HostTensor tokens = std::move(part.tokens).wait();
    const std::optional logits = part.logits ? std::optional(std::move(*part.logits).wait()) : std::nullopt;
    for (size_t row = 0; row < part.rows; ++row) {
      sampled.push_back({tokens.as<int32_t>()[row]});
      if (!logits) continue;
      const std::span own = logits->as<float>().subspan(row * logits->type.columns(), logits->type.columns());
      sampled.back().logits.assign(own.begin(), own.end());
    }
  }
  return sampled;
}

Decoder::Decoder(Runtime& runtime, const Architecture& model, const DecodingForm& form)
    : runtime_(&runtime),
      model_(&model),
      form_(form),
      memory_(memory_of(model)),
      blocks_(memory_.windows(), limits_of(model, form), form.first_cache_tokens),
      states_(form.slots),
      recent_(form.slots) {}

int64_t Decoder::capacity() const {
  return memory_.is_all_state() ? std::numeric_limits<int32_t>::max() : limits_of(*model_, form_).most_tokens;
}

std::chrono::steady_clock::time_point Decoder::now() const { return std::chrono::steady_clock::now() - compiling_; }

int64_t Decoder::resumable(int slot, int64_t held, int64_t wanted) const {
  const bool is_recurrent = memory_.has_state() || memory_.has_pooled_state();
  const int64_t position = is_recurrent && wanted != held ? states_.snapshot(slot) : wanted;
  return position <= wanted && blocks_.can_resume(slot, position) ? position : 0;
}

void Decoder::make_room(const SlotTokens& pass, int64_t expected_tokens) {
  if (!memory_.has_kv_cache()) return;
  if (blocks_.is_large_enough_for(std::min(expected_tokens, capacity())) && blocks_.assign(pass)) return;
  const Key any = key_for(Kind::step, 1, 0);
  const Graph smaller = graph_for(any, blocks_.size());
  const int64_t free_bytes = runtime_->device().available_bytes();
  const std::optional size = blocks_.size_for(pass, expected_tokens, [&](const CacheSize& larger) {
    return bytes_to_grow_pools(smaller, graph_for(any, larger)) <= free_bytes;
  });
  if (!size) {
    const Phrase fewer = form_.slots > 1 ? phrase("a smaller {}, ", option("batch_size")) : "";
    throw CacheFull(
        phrase("the KV cache is full, and {} has only {} MiB free; use a shorter {}, {}another device, or a "
               "lower {}",
               device().id, free_bytes >> 20, option("context"), fewer, option("precision")));
  }
  // Plans are bound to the pools' memory. What steps hand on to each other is in other variables, and stays.
  reserve_pools(*runtime_, smaller);
  wait_for_pools(*runtime_, smaller);
  executables_.clear();
  grow_pools(*runtime_, smaller, graph_for(any, *size));
  blocks_.grow(*size);
  blocks_.assign(pass);
}

int64_t Decoder::chunk_for(int64_t count) const {
  count = std::min({count, form_.longest_chunk, model_->context()});
  // Padding costs as much as tokens do, so a long chunk may be a quarter padding at most.
  const int64_t padded = std::min(power_of_two_from(count), model_->context());
  return count <= kChunkTokens || 4 * count >= 3 * padded ? count : power_of_two_from(count) / 2;
}

Decoder::Key Decoder::key_for(Kind kind, int64_t size, int slot) const {
  const int64_t least = kind == Kind::step ? 1 : op::Gemv::kMostRows;
  const int64_t most = kind == Kind::step ? form_.slots : model_->context();
  return {kind, std::min(power_of_two_from(std::max(size, least)), most), memory_.has_state() ? slot : 0};
}

Graph Decoder::graph_for(const Key& key, const CacheSize& cache) const {
  return graph_in_form(*model_, memory_, form_, cache, key.kind, key.size, key.slot);
}

Executable& Decoder::executable(const Key& key) {
  if (const auto found = executables_.find(key); found != executables_.end()) return found->second;
  const auto start = std::chrono::steady_clock::now();
  const Graph graph = graph_for(key, blocks_.size());
  if (key.kind == Kind::step && keeps_recent_tokens(form_)) {
    recent_[key.slot].fold = runtime_->load(Plan(runtime_->device(), folding_graph(graph)));
  }
  Executable& loaded = executables_.emplace(key, runtime_->load(Plan(runtime_->device(), graph))).first->second;
  compiling_ += std::chrono::steady_clock::now() - start;
  return loaded;
}

void Decoder::fold_recent_tokens(int slot) {
  Recent& recent = recent_[slot];
  if (recent.fold && std::exchange(recent.tokens, 0) > 0) recent.fold->run();
}

void Decoder::write_tables(Executable& target, int64_t rows, std::span<const SlotTokens> passes) const {
  for (const auto& [window, blocks] : blocks_.size().pool_blocks) {
    std::vector<int32_t> tables(rows * blocks_.size().table_blocks);
    auto row = tables.begin();
    for (const SlotTokens& pass : passes) row = std::ranges::copy(blocks_.table(window, pass.slot), row).out;
    target.write<int32_t>(port::block_tables(window), tables);
  }
}

void Decoder::write_state_slots(Executable& target, int64_t rows, std::span<const SlotTokens> passes) const {
  if (!memory_.has_pooled_state()) return;
  std::vector<int32_t> slots(2 * rows, kPaddingRow);
  auto row = slots.begin();
  for (const SlotTokens& pass : passes) row = std::ranges::copy(states_.rows_for(pass), row).out;
  target.write<int32_t>(port::kStateSlots, slots);
}

Executable& Decoder::feed(const Key& key, int slot, int32_t position, std::span<const int32_t> tokens,
                          int64_t text_length) {
  if (tokens.empty() || std::ssize(tokens) > std::min(key.size, capacity() - position)) {
    fail("a chunk of {} cannot take {} tokens at position {}", key.size, tokens.size(), position);
  }
  const SlotTokens pass{slot, position, position + std::ssize(tokens)};
  make_room(pass);
  // Even a new sequence needs this: only a fold clears the recent tokens.
  fold_recent_tokens(slot);
  if (position == 0) states_.drop_snapshot(slot);
  std::vector<int32_t> padded(tokens.begin(), tokens.end());
  std::vector<int32_t> positions(tokens.size());
  std::iota(positions.begin(), positions.end(), position);
  padded.resize(key.size, 0);
  positions.resize(key.size, kPaddingPosition);

  Executable& chunk = executable(key);
  write_text(chunk, padded, positions, std::vector(key.size, static_cast<int32_t>(std::max(text_length, pass.end))));
  write_tables(chunk, 1, {&pass, 1});
  write_state_slots(chunk, 1, {&pass, 1});
  return chunk;
}

void Decoder::run_chunk(Executable& chunk, int slot, int64_t end) {
  chunk.run();
  // As after a step, the slot keeps what its last token saw. The rest has left the window.
  blocks_.assign({slot, end - 1, end});
}

void Decoder::write_cursors(const Key& key, int64_t rows, std::span<const Cursor> cursors) {
  HostTensor tokens = HostTensor::zeros({DType::i32, {rows}});
  HostTensor positions = tokens;
  std::ranges::fill(positions.as<int32_t>(), kPaddingPosition);
  std::ranges::transform(cursors, tokens.as<int32_t>().begin(), &Cursor::token);
  std::ranges::transform(cursors, positions.as<int32_t>().begin(), &Cursor::position);

  executable(key);  // loading it allocates the variables
  const SamplerVariables variables(rows, form_.classes, key.slot);
  runtime_->write(variables.positions, positions);
  if (key.kind == Kind::step) runtime_->write(variables.tokens, tokens);

  if (std::ranges::all_of(cursors, [](const Cursor& own) { return own.sampling.repetition_penalty == 1; })) return;
  const int64_t words = ceil_div(form_.classes, 32);
  HostTensor seen = HostTensor::zeros({DType::i32, {rows, words}});
  for (int64_t row = 0; row < std::ssize(cursors); ++row) {
    const std::span bits = seen.as<uint32_t>().subspan(row * words, words);
    for (const int32_t token : cursors[row].text) bits[token / 32] |= 1U << token % 32;
    for (const int32_t token : cursors[row].exempt) bits[token / 32] &= ~(1U << token % 32);
  }
  runtime_->write(variables.seen, seen);
}

PendingTokens Decoder::prefill(const Cursor& cursor, std::span<const int32_t> tokens, bool with_logits,
                               int64_t text_length) {
  batch_.clear();
  const auto last = static_cast<int32_t>(tokens.size()) - 1;
  const Key key = key_for(Kind::prefill, std::ssize(tokens), cursor.slot);
  Executable& chunk = feed(key, cursor.slot, cursor.position - last, tokens, text_length);
  chunk.write_one(port::kPredicted, last);
  chunk.write_one(port::kSampling, cursor.sampling);
  write_cursors(key, 1, {&cursor, 1});
  run_chunk(chunk, cursor.slot, cursor.position + 1);
  PendingTokens sampled;
  sampled.add(chunk, 1, with_logits);
  return sampled;
}

HostTensor Decoder::score(int slot, int32_t position, std::span<const int32_t> tokens, int64_t text_length) {
  Executable& chunk = feed(key_for(Kind::scores, std::ssize(tokens), slot), slot, position, tokens, text_length);
  run_chunk(chunk, slot, position + std::ssize(tokens));
  return chunk.read(port::kLogits).wait();
}

void Decoder::begin_batch(std::span<const Cursor> cursors) {
  batch_.clear();
  while (!cursors.empty()) {
    const size_t rows = memory_.has_state() ? 1 : cursors.size();
    Group& group = batch_.emplace_back(Group{key_for(Kind::step, static_cast<int64_t>(rows), cursors.front().slot)});
    for (const Cursor& cursor : cursors.first(rows)) {
      group.next.push_back({cursor.slot, cursor.position, cursor.position + 1});
      group.settings.push_back(cursor.sampling);
    }
    group.settings.resize(group.key.size);
    write_cursors(group.key, group.key.size, cursors.first(rows));
    cursors = cursors.subspan(rows);
  }
}

/// The host knows each position without asking the device, so it hands out a block before the step that needs it is
/// queued. Most steps need none, and then nothing is written.
void Decoder::prepare_step() {
  for (const Group& group : batch_) {
    for (const SlotTokens& pass : group.next) make_room(pass);
  }
  for (Group& group : batch_) {
    if (group.written_version == blocks_.version()) continue;
    Executable& step = executable(group.key);
    step.write<Sampling>(port::kSampling, group.settings);
    write_tables(step, group.key.size, group.next);
    write_state_slots(step, group.key.size, group.next);
    group.written_version = blocks_.version();
  }
}

PendingTokens Decoder::step(bool with_logits) {
  prepare_step();
  PendingTokens sampled;
  for (Group& group : batch_) {
    Executable& step = executable(group.key);
    if (keeps_recent_tokens(form_)) {
      const int slot = group.key.slot;
      if (recent_[slot].tokens == kRecentTokens) fold_recent_tokens(slot);
      step.write_one(port::kRecentCount, recent_[slot].tokens++);
    }
    step.run();
    sampled.add(step, group.next.size(), with_logits);
    for (SlotTokens& pass : group.next) {
      // It has read the snapshot, and the next step must read what it wrote.
      if (pass.begin == states_.snapshot(pass.slot)) group.written_version.reset();
      pass.begin = pass.end++;
    }
  }
  return sampled;
}

std::vector<double> Decoder::profile_step(std::span<const Cursor> cursors) {
  begin_batch(cursors);
  step(false).wait();
  prepare_step();
  return executable(batch_.front().key).profile();
}

Plan Decoder::step_plan(int64_t cursors) const {
  return {runtime_->device(), graph_for(key_for(Kind::step, memory_.has_state() ? 1 : cursors, 0), blocks_.size())};
}

}  // namespace whelp
