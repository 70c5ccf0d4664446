#include "infer/decoder.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "core/arithmetic.h"
#include "core/error.h"
#include "nn/neuron_layers.h"

namespace whelp {
namespace {

using Kind = Decoding::Kind;

constexpr int32_t kPaddingPosition = -1;

Graph graph_in_form(const Architecture& model, const DecodingForm& form, Kind kind, int64_t size, int slot) {
  const bool steps = kind == Kind::step;
  PassShape shape{.sequences = steps ? size : 1, .length = steps ? 1 : size, .precision = form.precision};
  if (model.is_recurrent()) shape.state = form.packed_state ? StateForm::int8 : StateForm::f32;
  return decoding_graph(model, shape,
                        {.kind = kind,
                         .weights = form.weights,
                         .classes = form.classes,
                         .slot_count = form.slots,
                         .capacity = std::min(form.cache_tokens, model.context()),
                         .slot = slot,
                         .sparse = steps && model.is_recurrent() && !form.dense});
}

bool keeps_recent_tokens(const DecodingForm& form) { return form.packed_state && !form.dense; }

}  // namespace

int64_t power_of_two_from(int64_t count) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))); }

std::vector<Plan> largest_decoding_plans(Device& device, const Architecture& model, const DecodingForm& form) {
  std::vector<Plan> plans;
  plans.emplace_back(device, graph_in_form(model, form, Kind::chunk, std::min(form.longest_chunk, model.context()), 0));
  for (int slot = 0; slot < (model.is_recurrent() ? form.slots : 1); ++slot) {
    const Graph step = graph_in_form(model, form, Kind::step, model.is_recurrent() ? 1 : form.slots, slot);
    plans.emplace_back(device, step);
    if (slot == 0 && keeps_recent_tokens(form)) plans.emplace_back(device, folding_graph(step));
  }
  return plans;
}

void PendingDraws::add(Executable& executable, size_t rows, bool with_logits) {
  parts_.push_back({rows, executable.read(port::kDrawn)});
  if (with_logits) parts_.back().logits = executable.read(port::kLogits);
}

std::vector<Draw> PendingDraws::wait() && {
  std::vector<Draw> draws;
  for (Part& part : parts_) {
    const HostTensor tokens = std::move(part.tokens).wait();
    const std::optional logits = part.logits ? std::optional(std::move(*part.logits).wait()) : std::nullopt;
    for (size_t row = 0; row < part.rows; ++row) {
      draws.push_back({tokens.as<int32_t>()[row]});
      if (!logits) continue;
      const std::span own = logits->as<float>().subspan(row * logits->type.columns(), logits->type.columns());
      draws.back().logits.assign(own.begin(), own.end());
    }
  }
  return draws;
}

Decoder::Decoder(Runtime& runtime, const Architecture& model, const DecodingForm& form)
    : runtime_(&runtime), model_(&model), form_(form), recent_(form.slots) {}

int64_t Decoder::capacity() const {
  return model_->is_recurrent() ? std::numeric_limits<int32_t>::max() : std::min(form_.cache_tokens, model_->context());
}

std::chrono::steady_clock::time_point Decoder::now() const { return std::chrono::steady_clock::now() - compiling_; }

int64_t Decoder::chunk_for(int64_t count) const {
  count = std::min({count, form_.longest_chunk, model_->context()});
  // Padding costs as much as tokens do, so a long chunk may be a quarter padding at most.
  const int64_t padded = std::min(power_of_two_from(count), model_->context());
  return count <= kChunkTokens || 4 * count >= 3 * padded ? count : power_of_two_from(count) / 2;
}

Decoder::Key Decoder::key_for(Kind kind, int64_t size, int slot) const {
  const int64_t least = kind == Kind::step ? 1 : op::Gemv::kMostRows;
  const int64_t most = kind == Kind::step ? form_.slots : model_->context();
  return {kind, std::min(power_of_two_from(std::max(size, least)), most), model_->is_recurrent() ? slot : 0};
}

Graph Decoder::graph_for(const Key& key) const { return graph_in_form(*model_, form_, key.kind, key.size, key.slot); }

Executable& Decoder::executable(const Key& key) {
  if (const auto found = executables_.find(key); found != executables_.end()) return found->second;
  const auto start = std::chrono::steady_clock::now();
  const Graph graph = graph_for(key);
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

Executable& Decoder::feed(const Key& key, int slot, int32_t position, std::span<const int32_t> tokens) {
  if (tokens.empty() || std::ssize(tokens) > std::min(key.size, capacity() - position)) {
    fail("a chunk of {} cannot take {} tokens at position {}", key.size, tokens.size(), position);
  }
  // Even a new sequence needs this: only a fold clears the recent tokens.
  fold_recent_tokens(slot);
  std::vector<int32_t> padded(tokens.begin(), tokens.end());
  std::vector<int32_t> positions(tokens.size());
  std::iota(positions.begin(), positions.end(), position);
  padded.resize(key.size, 0);
  positions.resize(key.size, kPaddingPosition);

  Executable& chunk = executable(key);
  chunk.write<int32_t>(port::kTokens, padded);
  chunk.write<int32_t>(port::kPositions, positions);
  if (!model_->is_recurrent()) chunk.write_one(port::kSlots, int32_t{slot});
  return chunk;
}

void Decoder::write_cursors(const Key& key, int64_t rows, std::span<const Cursor> cursors) {
  HostTensor tokens = HostTensor::zeros({DType::i32, {rows}});
  HostTensor positions = tokens;
  std::ranges::fill(positions.as<int32_t>(), kPaddingPosition);
  std::vector<int32_t> slots(rows);
  std::vector<Sampling> settings(rows);
  std::ranges::transform(cursors, tokens.as<int32_t>().begin(), &Cursor::token);
  std::ranges::transform(cursors, positions.as<int32_t>().begin(), &Cursor::position);
  std::ranges::transform(cursors, slots.begin(), &Cursor::slot);
  std::ranges::transform(cursors, settings.begin(), &Cursor::sampling);

  Executable& target = executable(key);
  const DrawVariables variables(rows, form_.classes, key.slot);
  target.write<Sampling>(port::kSampling, settings);
  runtime_->write(variables.positions, positions);
  if (key.kind == Kind::step) runtime_->write(variables.tokens, tokens);
  if (!model_->is_recurrent()) target.write<int32_t>(port::kSlots, slots);

  if (std::ranges::all_of(settings, [](const Sampling& own) { return own.repetition_penalty == 1; })) return;
  const int64_t words = ceil_div(form_.classes, 32);
  HostTensor seen = HostTensor::zeros({DType::i32, {rows, words}});
  for (int64_t row = 0; row < std::ssize(cursors); ++row) {
    const std::span bits = seen.as<uint32_t>().subspan(row * words, words);
    for (const int32_t token : cursors[row].text) bits[token / 32] |= 1U << token % 32;
    for (const int32_t token : cursors[row].exempt) bits[token / 32] &= ~(1U << token % 32);
  }
  runtime_->write(variables.seen, seen);
}

PendingDraws Decoder::prefill(const Cursor& cursor, std::span<const int32_t> tokens, bool with_logits) {
  batch_.clear();
  const auto last = static_cast<int32_t>(tokens.size()) - 1;
  const Key key = key_for(Kind::chunk, std::ssize(tokens), cursor.slot);
  Executable& chunk = feed(key, cursor.slot, cursor.position - last, tokens);
  chunk.write_one(port::kPredicted, last);
  write_cursors(key, 1, {&cursor, 1});
  chunk.run();
  PendingDraws draws;
  draws.add(chunk, 1, with_logits);
  return draws;
}

HostTensor Decoder::score(int slot, int32_t position, std::span<const int32_t> tokens) {
  Executable& chunk = feed(key_for(Kind::scores, std::ssize(tokens), slot), slot, position, tokens);
  chunk.run();
  return chunk.read(port::kLogits).wait();
}

void Decoder::begin_batch(std::span<const Cursor> cursors) {
  batch_.clear();
  while (!cursors.empty()) {
    const size_t rows = model_->is_recurrent() ? 1 : cursors.size();
    const Key key = key_for(Kind::step, static_cast<int64_t>(rows), cursors.front().slot);
    write_cursors(key, key.size, cursors.first(rows));
    batch_.push_back({key, rows});
    cursors = cursors.subspan(rows);
  }
}

PendingDraws Decoder::step(bool with_logits) {
  PendingDraws draws;
  for (const auto& [key, rows] : batch_) {
    Executable& step = executable(key);
    if (keeps_recent_tokens(form_)) {
      if (recent_[key.slot].tokens == kRecentTokens) fold_recent_tokens(key.slot);
      step.write_one(port::kRecentCount, recent_[key.slot].tokens++);
    }
    step.run();
    draws.add(step, rows, with_logits);
  }
  return draws;
}

std::vector<double> Decoder::profile_step(std::span<const Cursor> cursors) {
  begin_batch(cursors);
  step(false).wait();
  return executable(batch_.front().key).profile();
}

Plan Decoder::step_plan(int64_t cursors) const {
  return {runtime_->device(), graph_for(key_for(Kind::step, model_->is_recurrent() ? 1 : cursors, 0))};
}

}  // namespace whelp
