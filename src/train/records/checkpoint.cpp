#include "train/records/checkpoint.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "io/messages.h"
#include "optim/loss_scaling.h"
#include "weights/weights.h"

namespace whelp {
namespace {

/// Version 1 has no checksum.
constexpr int64_t kVersion = 2;
constexpr const char* kVersionKey = "whelp_checkpoint";
/// Absent for one process.
constexpr const char* kRanksKey = "ranks";
/// Absent if there were none.
constexpr const char* kCustomStepsKey = "custom_steps";
constexpr const char* kLossChunkKey = "loss_chunk";
constexpr const char* kLossSumKey = "loss_sum";
constexpr const char* kLossCountKey = "loss_count";
/// Followed by an index from 0 on.
constexpr const char* kTokenPrefix = "trainable_token.";
constexpr std::string_view kPickPrefix = "pick.";
constexpr std::string_view kScalingPrefix = "scaling.";

std::string state_key(const VariableName& name) {
  return name.role == Role::scaling ? std::string(kScalingPrefix) + name.name : name.name;
}
std::string weight_key(const Parameter& parameter) { return "model." + parameter.name; }

/// Calls `visit(key, field)` for each field that is stored as one entry of the metadata.
template <typename State, typename Visit>
void for_each_field(State& state, Visit visit) {
  visit("step", state.step);
  visit("validated_step", state.validated_step);
  visit("train_loss", state.train_loss);
  visit("best_loss", state.best_loss);
  visit("validations_since_best", state.validations_since_best);
  visit("skipped_in_a_row", state.skipped_in_a_row);
  visit("micro_batch", state.micro_batch);
  visit("fingerprint", state.fingerprint);
  visit("platform", state.platform);
}

template <typename T>
void read_field(const SafetensorsFile& file, const char* key, T& field) {
  const auto found = file.metadata().find(key);
  if (found == file.metadata().end()) refuse("{} is not a checkpoint: it has no {}", quote_path(file.path()), key);
  const std::string& text = found->second;
  if constexpr (std::is_same_v<T, std::string>) {
    field = text;
  } else {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), field);
    const bool plausible = std::is_floating_point_v<T> || (field >= 0 && field < (int64_t{1} << 40));
    if (error != std::errc{} || end != text.data() + text.size() || !plausible) {
      refuse("{} is damaged: its {} is {}", quote_path(file.path()), key, quote(text));
    }
  }
}

}  // namespace

void write_checkpoint(const std::filesystem::path& path, const RunState& state, const Runtime& runtime,
                      std::span<const Parameter> parameters, WorkQueue* queue) {
  std::vector<TensorToWrite> tensors;
  const auto add = [&](const std::string& key, const VariableName& name, const Shape& shape) {
    tensors.push_back({key, {runtime.variables().at(name).dtype, shape}, [&runtime, name, shape] {
                         return runtime.read(name, shape);
                       }});
  };
  for (const Parameter& parameter : parameters)
    add(weight_key(parameter), {Role::weight, parameter.name}, parameter.shape);
  for (const auto& [name, shape] : runtime.states()) add(state_key(name), name, shape);

  Metadata metadata{{kVersionKey, fmt::to_string(kVersion)}};
  for_each_field(state, [&](const char* key, const auto& field) { metadata[key] = fmt::to_string(field); });
  if (state.ranks > 1) metadata[kRanksKey] = fmt::to_string(state.ranks);
  if (state.custom_steps > 0) metadata[kCustomStepsKey] = fmt::to_string(state.custom_steps);
  if (state.loss_chunk) metadata[kLossChunkKey] = fmt::to_string(*state.loss_chunk);
  metadata[kLossSumKey] = fmt::to_string(state.loss_sum);
  metadata[kLossCountKey] = fmt::to_string(state.loss_count);
  for (size_t i = 0; i < state.trainable_tokens.size(); ++i) {
    metadata[kTokenPrefix + std::to_string(i)] = fmt::to_string(state.trainable_tokens[i]);
  }
  for (const auto& [problem, kernel] : state.picks) metadata[std::string(kPickPrefix) + problem] = kernel;
  write_safetensors(path, tensors, metadata, queue, Checksum::kAppended);
}

Checkpoint::Checkpoint(const std::filesystem::path& path) : file_(path) {
  int64_t version = 0;
  read_field(file_, kVersionKey, version);
  // The version may be what is damaged, so any checksum comes first.
  if ((version == kVersion || file_.entries().contains(kChecksumTensor)) && !file_.matches_checksum()) {
    refuse("{} is damaged: its checksum does not match", quote_path(path));
  }
  if (version > kVersion) {
    throw NewerCheckpoint(fmt::format("{} has version {}, and this whelp reads up to {}: use a newer whelp",
                                      quote_path(path), version, kVersion));
  }
  for_each_field(state_, [&](const char* key, auto& field) { read_field(file_, key, field); });
  if (file_.metadata().contains(kRanksKey)) read_field(file_, kRanksKey, state_.ranks);
  if (file_.metadata().contains(kCustomStepsKey)) read_field(file_, kCustomStepsKey, state_.custom_steps);
  if (file_.metadata().contains(kLossChunkKey)) read_field(file_, kLossChunkKey, state_.loss_chunk.emplace());
  if (version > 1) {
    read_field(file_, kLossSumKey, state_.loss_sum);
    read_field(file_, kLossCountKey, state_.loss_count);
  }
  for (int i = 0; file_.metadata().contains(kTokenPrefix + std::to_string(i)); ++i) {
    read_field(file_, (kTokenPrefix + std::to_string(i)).c_str(), state_.trainable_tokens.emplace_back());
  }
  if (state_.micro_batch == 0 || state_.validated_step > state_.step) {
    refuse("{} is damaged: its counters contradict each other", quote_path(path));
  }
  for (const auto& [key, kernel] : file_.metadata()) {
    if (key.starts_with(kPickPrefix)) state_.picks[key.substr(kPickPrefix.size())] = kernel;
  }
}

bool Checkpoint::has_loss_scale() const { return file_.entries().contains(state_key(loss_scale_name())); }

void Checkpoint::restore(Runtime& runtime, std::span<const Parameter> parameters) const {
  // Scalings belong to a precision, which a resumed run may change.
  const auto saved = std::ranges::count_if(file_.entries(), [](const auto& entry) {
    return !entry.first.starts_with(kScalingPrefix) && entry.first != kChecksumTensor;
  });
  const auto needed = std::ssize(parameters) + std::ranges::count_if(runtime.states(), [](const auto& state) {
                        return state.first.role != Role::scaling;
                      });
  if (saved != needed) refuse("{} is of another model: it has {} tensors, not {}", quote_path(path()), saved, needed);
  const auto read = [&](const std::string& key, const Shape& shape) {
    if (const TensorType type = file_.type(key); type.shape != shape) {
      refuse("{} is of another model: '{}' is {}, not {}", quote_path(path()), key, type,
             TensorType{type.dtype, shape});
    }
    return file_.view(key);
  };
  for (const Parameter& parameter : parameters) {
    write_weight(runtime, parameter, read(weight_key(parameter), parameter.shape));
  }
  // Which tensors are scaled depends on the device too. With only some of their scales, a step would saturate.
  const bool has_scalings = std::ranges::all_of(runtime.states(), [&](const auto& state) {
    return state.first.role != Role::scaling || file_.entries().contains(state_key(state.first));
  });
  for (const auto& [name, shape] : runtime.states()) {
    if (name.role != Role::scaling || has_scalings) runtime.write(name, read(state_key(name), shape));
  }
}

}  // namespace whelp
