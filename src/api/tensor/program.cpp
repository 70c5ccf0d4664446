#include "api/tensor/program.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/error.h"
#include "io/messages.h"

namespace whelp {
namespace {

VariableName numbered(std::string_view kind, size_t index) { return {Role::weight, fmt::format("{} {}", kind, index)}; }

/// By owner and not by address: a weak pointer keeps its owner's identity from being used again.
bool same_owner(const std::weak_ptr<const Storage>& a, const std::shared_ptr<const Storage>& b) {
  return !a.owner_before(b) && !b.owner_before(a);
}

}  // namespace

TensorProgram::TensorProgram(Device& device, std::string_view function, const Storages& arguments,
                             const GraphBuilder& build, const Views& views, NamedStorages given_states)
    : runtime_(device),
      states_(std::move(given_states)),
      plan_(make_plan(function, arguments, build, views)),
      executable_(runtime_.load(plan_)) {}

int64_t TensorProgram::idle_bytes() const {
  int64_t bytes = runtime_.allocated_bytes();
  for (const auto& result : results_) bytes += result.use_count() == 1 ? result->type.bytes() : 0;
  return bytes;
}

Plan TensorProgram::make_plan(std::string_view function, const Storages& arguments, const GraphBuilder& build,
                              const Views& views) {
  Graph graph;
  std::vector<Value> values(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i] || arguments[i]->placed.pieces.empty()) continue;
    const TensorType& placed = arguments[i]->placed;
    values[i] = adopt(graph, numbered("argument", i), *arguments[i],
                      views.arguments.contains(i) ? views.arguments.at(i) : placed);
  }
  allocate_results(graph, build(graph, values), views.results);
  allocate_states(function, graph);
  try {
    return {runtime_.device(), std::move(graph)};
  } catch (const Error& lack) {
    refuse("{} cannot work on these tensors: {}", function, lack);
  }
}

void TensorProgram::allocate_results(Graph& graph, std::span<const Value> values, std::vector<TensorType> types) {
  if (types.empty()) std::ranges::transform(values, std::back_inserter(types), &Value::type);
  results_ = allocate_storage(runtime_.device(), types);
  for (size_t i = 0; i < values.size(); ++i) {
    graph.store(adopt(graph, numbered("result", i), *results_[i], values[i].type()), values[i]);
  }
}

Value TensorProgram::adopt(Graph& graph, const VariableName& name, const Storage& storage, const TensorType& view) {
  const DeviceTensor& placed = storage.placed;
  if (view.bytes() != placed.bytes()) fail("{} cannot be seen as {}", storage.type, view);
  // Pieces are cut between rows.
  if (placed.pieces.size() > 1 && view.rows() != placed.rows()) {
    const DeviceInfo& device = runtime_.device().info();
    refuse("{} is too large for this function on {}, which binds {} MiB at most", storage.type, device.id,
           device.max_tensor_bytes >> 20);
  }
  runtime_.adopt(name, {view, placed.piece_bytes, placed.pieces});
  return graph.variable(name, view);
}

void TensorProgram::allocate_states(std::string_view function, Graph& graph) {
  const auto type_of = [&](const StateTensor& state) {
    return TensorType{graph.values[graph.variables.at(state.name)].type.dtype, state.shape};
  };
  std::map<std::string, StateTensor*> missing;
  for (StateTensor& state : graph.states) missing[state.name.name] = &state;
  for (const auto& [name, given] : states_) {
    const auto found = missing.find(name);
    if (found == missing.end()) refuse("{} has no state named {}", function, quote(name));
    StateTensor& state = *found->second;
    if (given->type != type_of(state)) {
      refuse("{}: the state {} is {}, and must be {}", function, quote(name), given->type, type_of(state));
    }
    state.initial.clear();
    runtime_.adopt(state.name, given->placed);
    missing.erase(found);
  }

  // In the order of their names, each kind of moment lies together.
  std::vector<StateTensor> states;
  states.reserve(missing.size());
  for (const auto& [name, state] : missing) states.push_back(*state);
  std::vector<TensorType> types(states.size());
  std::ranges::transform(states, types.begin(), type_of);
  const Storages storages = allocate_storage(runtime_.device(), types);
  for (size_t i = 0; i < states.size(); ++i) {
    runtime_.adopt(states[i].name, storages[i]->placed);
    states_[states[i].name.name] = storages[i];
  }
}

bool ProgramCache::Entry::serves(const std::string& wanted_call, const Storages& wanted_arguments) const {
  return std::equal(arguments.begin(), arguments.end(), wanted_arguments.begin(), wanted_arguments.end(), same_owner) &&
         call == wanted_call &&
         std::ranges::all_of(program->results(), [](const auto& result) { return result.use_count() == 1; });
}

bool ProgramCache::Entry::is_stale() const {
  return std::ranges::any_of(arguments, [](const auto& held) { return held.expired() && !same_owner(held, nullptr); });
}

TensorProgram& ProgramCache::find(const std::string& call, const Storages& arguments, const GraphBuilder& build,
                                  const Views& views) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.serves(call, arguments); });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    auto program = std::make_unique<TensorProgram>(*device_, call, arguments, build, views);
    make_room();
    entries_.push_front({call, {arguments.begin(), arguments.end()}, std::move(program)});
  }
  return *entries_.front().program;
}

void ProgramCache::make_room() {
  // Nothing tells when another library frees an argument, so its programs would pile up.
  const int64_t memory = device_->info().memory_bytes;
  const int64_t most_bytes = std::max(memory / 16, int64_t{1} << 30);
  int64_t bytes = 0;
  for (const Entry& entry : entries_) bytes += entry.program->idle_bytes();
  while (entries_.size() >= kCapacity || bytes > most_bytes) {
    bytes -= entries_.back().program->idle_bytes();
    entries_.pop_back();
  }
}

void ProgramCache::drop_stale() {
  // A program takes its results with it, and those may be the arguments of another.
  while (entries_.remove_if([](const Entry& entry) { return entry.is_stale(); }) > 0) {
  }
}

}  // namespace whelp
