#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/host_tensor.h"
#include "quant/panels.h"

// Rounding that keeps a matrix's outputs, as in GPTQ (Frantar et al., 2022). If a row's weights are off by e, its
// outputs have the squared error eᵀ H e, where H is the Gram matrix xᵀx of the inputs. With H = RᵀR and R upper
// triangular that is |R e|², whose term j has only eⱼ and the errors after it. So the weights are rounded from the last
// to the first, each to make its own term small, and H is never inverted (Chee et al., 2023).

namespace whelp {

/// The factor R for one input, which serves all the matrices that read it.
class ErrorFeedback {
 public:
  /// `gram` is finite, f32 [columns, columns], and a sum over so many tokens. It is for types with blocks of this size.
  ErrorFeedback(const HostTensor& gram, int64_t tokens, int64_t block);

  /// As round_to_blocks: it checks the weights, uses all cores, and gives the same bytes however many there are.
  [[nodiscard]] HostTensor round(const TensorView& matrix, DType type, std::string_view name) const;

 private:
  class Rows;

  void choose_order(std::span<const float> diagonal);
  void factor(std::span<const float> damping);
  [[nodiscard]] float pivot(int64_t j) const { return panels_[j / kPanelColumns][j][j % kPanelColumns]; }

  int64_t block_;
  /// For each column of R, the matrix's. Those of a block stay together.
  std::vector<int64_t> order_;
  /// Of R, each down to its diagonal.
  std::vector<std::vector<PanelRow>> panels_;
};

}  // namespace whelp
