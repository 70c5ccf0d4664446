#include "backends/cuda/hopper/tensor_map.h"

#include <cudaTypedefs.h>

#include "core/error.h"

namespace whelp::cuda::hopper {
namespace {

/// Through the runtime, so that the back end loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "looking for TMA");
  if (function == nullptr) fail("the NVIDIA driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

/// The type matters only where TMA adds.
CUtensorMapDataType type_of(DType dtype) {
  if (dtype == DType::f32) return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  return size_of(dtype) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
}

}  // namespace

CUtensorMap tensor_map(const MatrixGrid& grid, int box_rows) {
  const int64_t bytes = size_of(grid.dtype);
  std::array<cuuint64_t, 4> sizes{static_cast<cuuint64_t>(grid.columns)};
  std::array<cuuint64_t, 3> strides{};
  size_t index = 0;
  for (const MatrixGrid::Axis& axis : {grid.rows, grid.heads, grid.sequences}) {
    strides[index] = axis.size > 1 ? axis.stride * bytes : kRowBytes;
    sizes[++index] = axis.size;
  }
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(kRowBytes / bytes), static_cast<cuuint32_t>(box_rows), 1,
                                      1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encoder()(&map, type_of(grid.dtype), sizes.size(), grid.start, sizes.data(), strides.data(),
                                    box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail("CUDA failed while describing {} x {} of {} to TMA: error {}", grid.rows.size, grid.columns, grid.dtype,
         static_cast<int>(status));
  }
  return map;
}

}  // namespace whelp::cuda::hopper
