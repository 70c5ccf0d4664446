#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace whelp {

struct LossPoint {
  double step = 0;
  double loss = 0;
};

/// Any number of losses in bounded memory: the means of consecutive groups, which double in size as the curve grows.
class LossCurve {
 public:
  static constexpr size_t kMaxPoints = 512;

  /// Leaves out a loss that is not finite.
  void add(int64_t step, double loss);
  [[nodiscard]] const std::vector<LossPoint>& points() const { return points_; }

 private:
  std::vector<LossPoint> points_;
  int64_t group_size_ = 1;
  /// How many more losses the last point takes.
  int64_t room_ = 0;
};

class LossChart {
 public:
  void add_training(int64_t step, double loss) { training_.add(step, loss); }
  void add_validation(int64_t step, double loss);

  /// The horizontal axis runs to `steps`.
  [[nodiscard]] std::string svg(std::string_view title, int64_t steps) const;

 private:
  LossCurve training_;
  LossCurve validation_;
  std::optional<LossPoint> best_;
};

}  // namespace whelp
