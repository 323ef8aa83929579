// cuBLASLt: column-major products in f32. The algorithm that it offers needs all the alignment
// and workspace that the caller said it had.

#include <cstring>

#include "emulator.h"

using namespace emulator;

struct cublasLtContext {
    const Gpu* gpu;
};

namespace {

struct Layout {
    uint64_t rows, columns, stride;
};

struct Operation {
    bool transpose[2];
};

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t alignment[4] = {256, 256, 256, 256};
};

// One factor, after its transposition.
struct Factor {
    const float* first;
    uint64_t rows, columns, row_step, column_step;

    Factor(const void* data, Layout layout, bool transpose)
        : first((const float*)data),
          rows(layout.rows),
          columns(layout.columns),
          row_step(1),
          column_step(layout.stride) {
        if (!transpose) return;
        std::swap(rows, columns);
        std::swap(row_step, column_step);
    }

    float at(uint64_t row, uint64_t column) const {
        return first[row * row_step + column * column_step];
    }
};

bool holds(const void* data, cublasLtMatrixLayout_t opaque, uint32_t alignment) {
    const Layout& layout = *(Layout*)opaque;
    size_t bytes = 4 * ((layout.columns - 1) * layout.stride + layout.rows);
    return (uintptr_t)data % alignment == 0 && is_device_memory(data, bytes);
}

template <typename Object>
cublasStatus_t destroy(void* object) {
    delete (Object*)object;
    return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    if (!current_gpu()) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasLtContext{current_gpu()};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t stride) {
    if (type != CUDA_R_32F || rows == 0 || columns == 0 || stride < int64_t(rows))
        return CUBLAS_STATUS_INVALID_VALUE;
    *layout = (cublasLtMatrixLayout_t) new Layout{rows, columns, uint64_t(stride)};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType scale) {
    if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
    *operation = (cublasLtMatmulDesc_t) new Operation{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
    *preference = (cublasLtMatmulPreference_t) new Preference;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t it) { return destroy<cublasLtContext>(it); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t it) {
    return destroy<Layout>(it);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t it) { return destroy<Operation>(it); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t it) {
    return destroy<Preference>(it);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t size) {
    int32_t code;
    bool is_b = name == CUBLASLT_MATMUL_DESC_TRANSB;
    if (size != sizeof code || !(is_b || name == CUBLASLT_MATMUL_DESC_TRANSA))
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&code, value, size);
    if (code != CUBLAS_OP_N && code != CUBLAS_OP_T) return CUBLAS_STATUS_INVALID_VALUE;
    ((Operation*)operation)->transpose[is_b] = code == CUBLAS_OP_T;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t opaque,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t size) {
    Preference& preference = *(Preference*)opaque;
    uint32_t matrix = name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, schemes = 0;
    if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES && size == 8) {
        memcpy(&preference.workspace_bytes, value, size);
    } else if (matrix < 4 && size == 4) {
        memcpy(&preference.alignment[matrix], value, size);
    } else if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK && size == 4) {
        memcpy(&schemes, value, size);
        if (schemes != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) return CUBLAS_STATUS_NOT_SUPPORTED;
    } else {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
    if (wanted < 1) return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&results->algo, preference, sizeof(Preference));
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, CUstream stream) {
    if (handle->gpu != current_gpu()) return CUBLAS_STATUS_NOT_INITIALIZED;
    if (c != d || c_layout != d_layout || !algorithm) return CUBLAS_STATUS_NOT_SUPPORTED;
    const Preference& needs = *(const Preference*)algorithm;
    Factor left(a, *(Layout*)a_layout, ((Operation*)operation)->transpose[0]);
    Factor right(b, *(Layout*)b_layout, ((Operation*)operation)->transpose[1]);
    Layout out = *(Layout*)d_layout;
    if (left.columns != right.rows || left.rows != out.rows || right.columns != out.columns ||
        !holds(a, a_layout, needs.alignment[0]) || !holds(b, b_layout, needs.alignment[1]) ||
        !holds(c, c_layout, needs.alignment[2]) || !holds(d, d_layout, needs.alignment[3]) ||
        workspace_bytes < needs.workspace_bytes || (uintptr_t)workspace % 256 != 0 ||
        !is_device_memory(workspace, workspace_bytes))
        return CUBLAS_STATUS_INVALID_VALUE;
    auto multiply = [=, alpha = *(const float*)alpha, beta = *(const float*)beta] {
        for (uint64_t column = 0; column < out.columns; ++column) {
            for (uint64_t row = 0; row < out.rows; ++row) {
                float sum = 0, &result = ((float*)d)[column * out.stride + row];
                for (uint64_t k = 0; k < left.columns; ++k)
                    sum += left.at(row, k) * right.at(k, column);
                result = alpha * sum + (beta == 0 ? 0 : beta * result);
            }
        }
        return true;
    };
    return enqueue(stream, multiply) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}
}
