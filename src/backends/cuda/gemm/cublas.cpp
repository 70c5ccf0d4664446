#include "backends/cuda/gemm/cublas.h"

#include <numeric>

#include "core/error.h"
#include "graph/memory_planner.h"

// cuBLAS is column-major, and a row-major matrix is its own transpose there. So it is asked for resultᵀ = bᵀ · aᵀ.

namespace whelp::cuda {
namespace {

void check(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed while {}: {}", doing, cublasLtGetStatusString(status));
}

using MatrixLayout = Owner<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

cudaDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return CUDA_R_32F;
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::e4m3: return CUDA_R_8F_E4M3;
    case DType::e5m2: return CUDA_R_8F_E5M2;
    default: fail("device cuda has no GEMM in {}", dtype);
  }
}

MatrixLayout layout_of(const Matrices& matrices) {
  cublasLtMatrixLayout_t created = nullptr;
  check(cublasLtMatrixLayoutCreate(&created, type_of(matrices.dtype), matrices.width, matrices.height,
                                   matrices.row_stride),
        "describing a matrix");
  MatrixLayout layout(created);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check(cublasLtMatrixLayoutSetAttribute(created, attribute, &value, sizeof value), "describing a batch");
  };
  if (matrices.count > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(matrices.count));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrices.batch_stride);
  }
  return layout;
}

cublasLtEpilogue_t epilogue_of(const Gemm& gemm) {
  switch (gemm.epilogue) {
    case Gemm::Epilogue::gelu_grad: return CUBLASLT_EPILOGUE_DGELU;
    case Gemm::Epilogue::gelu:
      if (gemm.gelu_input) return gemm.bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
      return gemm.bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    case Gemm::Epilogue::none: break;
  }
  return gemm.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

struct Description {
  explicit Description(const Gemm& gemm) : a(layout_of(gemm.a)), b(layout_of(gemm.b)), result(layout_of(gemm.result)) {
    cublasLtMatmulDesc_t created = nullptr;
    // Plain 32F: f32 means f32, not TF32.
    check(cublasLtMatmulDescCreate(&created, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a GEMM");
    operation.reset(created);
    set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.layout.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.layout.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(gemm));
    if (gemm.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointer(gemm.bias));
    if (gemm.a_scaling) {
      static_assert(offsetof(op::Fp8Scaling, scale) == 0);
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, pointer(gemm.b_scaling));
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, pointer(gemm.a_scaling));
    }
    if (gemm.gelu_input) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, pointer(gemm.gelu_input));
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, gemm.gelu_input.columns());
    }
  }

  template <typename T>
  void set(cublasLtMatmulDescAttributes_t attribute, const T& value) {
    check(cublasLtMatmulDescSetAttribute(operation.get(), attribute, static_cast<const void*>(&value), sizeof(T)),
          "describing a GEMM");
  }

  MatrixLayout a, b, result;
  Owner<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
};

Owner<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference_for(const Gemm& gemm) {
  cublasLtMatmulPreference_t created = nullptr;
  check(cublasLtMatmulPreferenceCreate(&created), "stating preferences");
  Owner<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(created);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(created, attribute, &value, sizeof value), "stating preferences");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{Cublas::kWorkspaceBytes});
  const auto alignment = [&](const Matrices& matrices) {
    const int64_t step = gemm.repeats > 1 ? matrices.repeat_stride : 0;
    return static_cast<uint32_t>(std::gcd(std::gcd(step, matrices.offset) * size_of(matrices.dtype), kTensorAlignment));
  };
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(gemm.b));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(gemm.a));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(gemm.result));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(gemm.result));
  // The partial sums of split-K must not be rounded to 16 bits.
  if (gemm.result.dtype != DType::f32) {
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
  return preference;
}

}  // namespace

Cublas::Cublas() {
  cublasLtHandle_t handle = nullptr;
  check(cublasLtCreate(&handle), "starting");
  handle_.reset(handle);
}

std::string Cublas::version() {
  const size_t number = cublasLtGetVersion();
  return fmt::format("cuBLASLt {}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

std::vector<Launch> Cublas::algorithms(const Gemm& gemm, int count) const {
  const auto shared = std::make_shared<const Description>(gemm);
  std::vector<cublasLtMatmulHeuristicResult_t> guesses(count);
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), shared->operation.get(), shared->b.get(), shared->a.get(), shared->result.get(),
      shared->result.get(), preference_for(gemm).get(), count, guesses.data(), &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  check(status, "listing algorithms");
  guesses.resize(found);

  std::vector<Launch> launches;
  for (const cublasLtMatmulHeuristicResult_t& guess : guesses) {
    if (guess.state != CUBLAS_STATUS_SUCCESS) continue;
    launches.emplace_back([handle = handle_.get(), shared, gemm, algorithm = guess.algo](cudaStream_t stream) {
      const float beta = gemm.addend || gemm.result.accumulate ? gemm.addend_factor : 0;
      for (int64_t repeat = 0; repeat < gemm.repeats; ++repeat) {
        const auto start = [&](const Matrices& side) {
          return pointer(side) + (side.offset + repeat * side.repeat_stride) * size_of(side.dtype);
        };
        std::byte* result = start(gemm.result);
        check(
            cublasLtMatmul(handle, shared->operation.get(), &gemm.factor, start(gemm.b), shared->b.get(), start(gemm.a),
                           shared->a.get(), &beta, gemm.addend ? pointer(gemm.addend) : result, shared->result.get(),
                           result, shared->result.get(), &algorithm, pointer(gemm.workspace), kWorkspaceBytes, stream),
            "launching a GEMM");
      }
    });
  }
  return launches;
}

}  // namespace whelp::cuda
