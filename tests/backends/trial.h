#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/host_tensor.h"
#include "core/random.h"
#include "device/plan.h"
#include "graph/functions.h"

namespace whelp::testing {

class Trial;

/// A small graph around an operation. It is declared once, and serves both to compare each back end with the
/// reference and to check the gradient rules by finite differences.
struct Case {
  std::string name;
  /// Returns the value to differentiate, or an absent one.
  std::function<Value(Trial&)> build;
  /// Where a vendor's kernel takes this case, it samples a mask of its own.
  bool has_attention_dropout = false;
};

using Results = std::map<std::string, std::vector<double>>;

/// A case's graph in one type, with its gradients and its seeded data.
class Trial {
 public:
  struct Options {
    DType dtype = DType::f64;
    /// The data is first rounded to this, so that a trial in f64 can start from the very same numbers.
    DType rounding = DType::f64;
    /// Gradients are added to variables that already hold something.
    bool accumulate = false;
  };
  struct Spread {
    double mean = 0;
    double deviation = 1;
  };

  Trial(const Case& test, const Options& options);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() = default;

  // Sources, which get gradients.
  Value activation(const Shape& shape, Spread spread = {0, 1});
  Value weight(const Shape& shape, Spread spread = {0, 1});
  Value f32_weight(const Shape& shape, Spread spread = {0, 1});
  /// Its matmuls are in fp8.
  Value hidden_weight(const Shape& shape, Spread spread);
  /// An intermediate value, which an operation may overwrite.
  Value computed(const Shape& shape, Spread spread = {0, 1});

  // Data without gradients.
  Value input(const TensorType& type, std::vector<double> values);
  Value variable(const TensorType& type, std::vector<double> values);
  Value frozen_weight(const TensorType& type, Spread spread) {
    return variable(type, random_normal(type.elements(), spread));
  }
  /// A variable of random ones.
  Value blocks(const TensorType& type, double magnitude);
  Value integers(const std::vector<double>& values) { return input({DType::i32, {std::ssize(values)}}, values); }
  std::vector<double> random_normal(int64_t count, Spread spread);
  std::vector<double> random_integers(int64_t count, int64_t low, int64_t high);

  /// Compares this value too.
  void observe(Value value);

  [[nodiscard]] DType dtype() const { return options_.dtype; }
  [[nodiscard]] DType rounding() const { return options_.rounding; }
  [[nodiscard]] const Graph& graph() const { return graph_; }
  [[nodiscard]] const std::vector<std::string>& sources() const { return source_names_; }
  /// The data of an input or a variable.
  std::vector<double>& data(const std::string& name) { return data_.at(name); }

  /// Every output and variable after a run: "y" and "d" + a source's name among them. Throws if a kernel wrote
  /// past the end of a tensor.
  Results run(Device& device, bool fuse, const PlanOptions& planning = {.isolate = true});

 private:
  [[nodiscard]] std::string next_name() const { return "t" + std::to_string(data_.size()); }
  Value source(const TensorType& type, Spread spread, bool is_variable);
  void add_gradients(Value y);

  Options options_;
  Random random_{7};
  Graph graph_;
  Results data_;
  std::map<std::string, HostTensor> blocks_;
  std::vector<Value> sources_;
  std::vector<std::string> source_names_;
};

}  // namespace whelp::testing
