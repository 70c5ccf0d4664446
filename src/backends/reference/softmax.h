#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace whelp::reference {

/// Turns scores into probabilities, and returns the log of the sum of their exponentials.
inline double softmax(std::vector<double>& scores) {
  const double top = std::ranges::max(scores);
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - top);
  const double log_sum = top + std::log(sum);
  for (double& score : scores) score = std::exp(score - log_sum);
  return log_sum;
}

}  // namespace whelp::reference
