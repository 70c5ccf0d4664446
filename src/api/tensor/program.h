#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "api/tensor/storage.h"
#include "device/runtime.h"

// Every function on a library user's tensors is a small graph whose variables are those tensors.

namespace whelp {

using Storages = std::vector<std::shared_ptr<const Storage>>;
using NamedStorages = std::map<std::string, std::shared_ptr<const Storage>>;

/// Appends a function to a graph and gives its results. There is a variable for each argument, except that one without
/// elements, or a null one, is absent.
using GraphBuilder = std::function<std::vector<Value>(Graph&, std::span<const Value> arguments)>;

/// Where a graph and its caller see the same bytes as different types, such as [B, H, T, D] and a matrix.
struct Views {
  /// By index: as the graph sees them.
  std::map<size_t, TensorType> arguments;
  /// As the caller sees them. If there are none, the caller sees what the graph does.
  std::vector<TensorType> results;
};

/// A graph that is compiled for some tensors. It does not keep them alive, and owns its results and StateTensors.
class TensorProgram {
 public:
  /// Refuses what the device cannot compute, in the name of `function`. The caller keeps the `given_states`, whose
  /// values stay as they are.
  TensorProgram(Device& device, std::string_view function, const Storages& arguments, const GraphBuilder& build,
                const Views& views = {}, NamedStorages given_states = {});

  /// For writing the graph's inputs, and running it.
  Executable& executable() { return executable_; }
  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const Storages& results() const { return results_; }
  [[nodiscard]] const NamedStorages& states() const { return states_; }
  /// Its working memory, and the results that no one else holds.
  [[nodiscard]] int64_t idle_bytes() const;

 private:
  Plan make_plan(std::string_view function, const Storages& arguments, const GraphBuilder& build, const Views& views);
  void allocate_results(Graph& graph, std::span<const Value> values, std::vector<TensorType> types);
  Value adopt(Graph& graph, const VariableName& name, const Storage& storage, const TensorType& view);
  void allocate_states(std::string_view function, Graph& graph);

  Runtime runtime_;
  Storages results_;
  NamedStorages states_;
  Plan plan_;
  Executable executable_;
};

/// The programs that a device ran last, so that a call in a loop is planned and compiled once.
class ProgramCache {
 public:
  /// More than a model has tensors, for a caller who takes them one by one.
  static constexpr size_t kCapacity = 1024;

  explicit ProgramCache(Device& device) : device_(&device) {}

  /// `call` names the function and all that its graph depends on besides the arguments. A program whose results are
  /// still held is passed over, so that they keep their values.
  TensorProgram& find(const std::string& call, const Storages& arguments, const GraphBuilder& build,
                      const Views& views);

  /// Drops the programs that have lost an argument. They could never be found again, but may pin its memory.
  void drop_stale();

  [[nodiscard]] size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    std::string call;
    std::vector<std::weak_ptr<const Storage>> arguments;
    std::unique_ptr<TensorProgram> program;

    [[nodiscard]] bool serves(const std::string& wanted_call, const Storages& wanted_arguments) const;
    [[nodiscard]] bool is_stale() const;
  };

  /// Drops the oldest programs, until there is room for another.
  void make_room();

  Device* device_;
  /// The latest first.
  std::list<Entry> entries_;
};

}  // namespace whelp
