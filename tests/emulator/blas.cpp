// cuBLASLt's calls and rules. The algorithm that it offers is as choosy as a real one may be: it
// needs all the alignment and workspace that it was promised, and serves only products of the
// kind that it was chosen for. From sm_90 on it splits deep sums, and loses terms as the real one
// does.

#include <algorithm>
#include <cstring>

#include "blas.h"

using namespace emulator;

struct cublasLtContext {
    const Gpu* gpu;
};

namespace {

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t alignment[4] = {256, 256, 256, 256};
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
};

constexpr int32_t PLAIN_ID = 23, SPLIT_K_ID = 66;
constexpr uint64_t BLOCK_K = 64;

struct Algorithm {
    uint64_t kind, workspace_bytes;
    uint32_t alignment[4], shape_alignment[4], epilogue_alignment;
    int32_t id = PLAIN_ID, splits = 1;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

// As much of it as a load can use.
uint32_t alignment_of(uint64_t bytes) { return (bytes | 16) & -(bytes | 16); }

uint32_t shape_alignment(const Layout& it) {
    return alignment_of((it.stride | it.rows | it.batch_stride) * it.element_bytes());
}

uint64_t kind_of(const Matmul& it) {
    return it.is_turned(it.A) | it.is_turned(it.B) << 1 | it.layouts[it.A].type << 8 |
           it.layouts[it.D].type << 16 | (it.layouts[it.D].batch_count > 1) << 2 |
           uint64_t(it.operation.epilogue) << 32;
}

Matmul describe(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
    return {*(Operation*)operation, {*(Layout*)a, *(Layout*)b, *(Layout*)c, *(Layout*)d}};
}

// The manual's table of types for CUBLAS_COMPUTE_32F, and its rules for shapes and epilogues.
cublasStatus_t check_product(const Matmul& it, const Gpu& gpu) {
    auto [a, b, c, d] = it.layouts;
    for (const Layout& layout : it.layouts)
        if (layout.rows == 0 || layout.columns == 0 || layout.stride < layout.rows ||
            layout.batch_count != d.batch_count)
            return CUBLAS_STATUS_INVALID_VALUE;
    if (d.batch_count < 1 || (d.batch_count > 1 && d.batch_stride < int64_t(d.matrix_len())))
        return CUBLAS_STATUS_INVALID_VALUE;
    if (d.batch_count > 1 && number("COORD_EMULATOR_NO_BATCHES", 0))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (it.columns(it.A) != it.rows(it.B) || it.rows(it.A) != d.rows ||
        it.columns(it.B) != d.columns || c.rows != d.rows || c.columns != d.columns)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (it.operation.bias_type != -1 && it.operation.bias_type != d.type)
        return CUBLAS_STATUS_INVALID_VALUE;
    bool has_types = a.type == b.type && c.type == d.type &&
                     (d.type == a.type || d.type == CUDA_R_32F) &&
                     (a.type != CUDA_R_16BF || gpu.architecture >= 80);
    const Operation& operation = it.operation;
    uint64_t stride = operation.before_gelu_stride;
    if (operation.has_argument() && (stride % 8 != 0 || stride < d.rows))
        return CUBLAS_STATUS_INVALID_VALUE;
    // The manual promises no algorithm for an epilogue, so a caller must be able to do without.
    bool is_modelled = operation.has_bias() || operation.has_dgelu();
    bool has_epilogue = operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT ||
                        (is_modelled && !number("COORD_EMULATOR_NO_EPILOGUES", 0));
    return has_types && has_epilogue ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

uint32_t epilogue_alignment(const Operation& it) {
    return alignment_of((it.has_bias() ? (uintptr_t)it.bias : 0) |
                        (it.has_argument() ? (uintptr_t)it.before_gelu : 0));
}

bool serves(const Algorithm& algorithm, const Matmul& it) {
    for (int of = it.A; of <= it.D; ++of)
        if ((uintptr_t)it.data[of] % algorithm.alignment[of] != 0 ||
            shape_alignment(it.layouts[of]) < algorithm.shape_alignment[of])
            return false;
    return algorithm.kind == kind_of(it) &&
           epilogue_alignment(it.operation) >= algorithm.epilogue_alignment;
}

// The heuristic's choices, the best first. Partial sums need a workspace.
std::vector<int32_t> splits_on_offer(const Matmul& it, const Gpu& gpu, const Preference& promised) {
    bool splits = gpu.architecture >= 90 && it.layouts[it.A].type != CUDA_R_32F &&
                  it.columns(it.A) >= 9 * BLOCK_K && promised.workspace_bytes > 0 &&
                  promised.reductions != 0;
    return splits ? std::vector<int32_t>{9, 3} : std::vector<int32_t>{1};
}

// Each split gets its share of K, rounded down and then up to whole blocks. Together they may fall
// short of K, as facebookexperimental/triton PR 2767 measured.
uint64_t terms_summed(const Algorithm& algorithm, uint64_t k) {
    uint64_t covered = algorithm.splits * round_up(k / algorithm.splits, BLOCK_K);
    if (algorithm.splits > 1) record("sum split in " + std::to_string(algorithm.splits));
    return std::min({k, covered, uint64_t(number("COORD_EMULATOR_DEEPEST_SUM", k))});
}

bool has_its_memory(const Matmul& it) {
    const Layout& d = it.layouts[it.D];
    for (int of = it.A; of <= it.D; ++of) {
        if (of == it.C && it.beta == 0 && !it.data[of]) continue;
        if (!is_device_memory(it.data[of], it.layouts[of].bytes())) return false;
        if ((uintptr_t)it.data[of] % it.layouts[of].element_bytes() != 0) return false;
        bool in_place = of >= it.C && it.layouts[of].stride == d.stride;
        if (it.data[of] == it.data[it.D] && !in_place) return false;
    }
    const Operation& operation = it.operation;
    Layout before_gelu = {d.type, d.rows, d.columns, uint64_t(operation.before_gelu_stride)};
    return (!operation.has_bias() ||
            is_device_memory(operation.bias, d.rows * d.element_bytes())) &&
           (!operation.has_argument() ||
            is_device_memory(operation.before_gelu, before_gelu.bytes()));
}

Matmul nth(Matmul it, int32_t index) {
    for (int of = it.A; of <= it.D; ++of) {
        const Layout& layout = it.layouts[of];
        size_t bytes = index * layout.batch_stride * layout.element_bytes();
        if (it.data[of]) it.data[of] = (const char*)it.data[of] + bytes;
    }
    return it;
}

template <typename T>
cublasStatus_t set_attribute(T& attribute, const void* value, size_t size) {
    if (!value || size != sizeof attribute) return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&attribute, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

template <typename Object>
cublasStatus_t destroy(void* object) {
    delete (Object*)object;
    return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return 120800; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    if (context_error()) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasLtContext{current_gpu()};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t stride) {
    bool is_modelled = type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF;
    if (!is_modelled || stride < int64_t(rows)) return CUBLAS_STATUS_INVALID_VALUE;
    *layout = (cublasLtMatrixLayout_t) new Layout{type, rows, columns, uint64_t(stride)};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType scale) {
    if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
    *operation = (cublasLtMatmulDesc_t) new Operation;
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
    Operation& it = *(Operation*)operation;
    switch (name) {
        case CUBLASLT_MATMUL_DESC_TRANSA: return set_attribute(it.transpose[0], value, size);
        case CUBLASLT_MATMUL_DESC_TRANSB: return set_attribute(it.transpose[1], value, size);
        case CUBLASLT_MATMUL_DESC_EPILOGUE: return set_attribute(it.epilogue, value, size);
        case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return set_attribute(it.bias, value, size);
        case CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE: return set_attribute(it.bias_type, value, size);
        case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER:
            return set_attribute(it.before_gelu, value, size);
        case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
            return set_attribute(it.before_gelu_stride, value, size);
        default: return CUBLAS_STATUS_INVALID_VALUE;
    }
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t size) {
    Layout& it = *(Layout*)layout;
    switch (name) {
        case CUBLASLT_MATRIX_LAYOUT_ROWS: return set_attribute(it.rows, value, size);
        case CUBLASLT_MATRIX_LAYOUT_COLS: return set_attribute(it.columns, value, size);
        case CUBLASLT_MATRIX_LAYOUT_LD: return set_attribute(it.stride, value, size);
        case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return set_attribute(it.batch_count, value, size);
        case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
            return set_attribute(it.batch_stride, value, size);
        default: return CUBLAS_STATUS_INVALID_VALUE;
    }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t size) {
    Preference& it = *(Preference*)preference;
    if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return set_attribute(it.workspace_bytes, value, size);
    if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        return set_attribute(it.reductions, value, size);
    uint32_t of = name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    return of < 4 ? set_attribute(it.alignment[of], value, size) : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
    if (wanted < 1) return CUBLAS_STATUS_INVALID_VALUE;
    record("heuristic asked");
    *found = 0;
    Matmul it = describe(operation, a, b, c, d);
    if (cublasStatus_t status = check_product(it, *handle->gpu)) return status;
    const Preference& promised = *(Preference*)preference;
    // Any other scheme may round partial sums to 16 bits, or add them in any order.
    if (promised.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    Algorithm algorithm = {
        kind_of(it), promised.workspace_bytes, {}, {}, epilogue_alignment(it.operation)};
    for (int of = it.A; of <= it.D; ++of) {
        algorithm.alignment[of] = promised.alignment[of];
        algorithm.shape_alignment[of] = shape_alignment(it.layouts[of]);
    }
    for (int32_t splits : splits_on_offer(it, *handle->gpu, promised)) {
        if (*found == wanted) break;
        algorithm.id = splits > 1 ? SPLIT_K_ID : PLAIN_ID;
        algorithm.splits = splits;
        results[*found] = {{}, promised.workspace_bytes, CUBLAS_STATUS_SUCCESS, 1, {}};
        memcpy(&results[(*found)++].algo, &algorithm, sizeof algorithm);
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* chosen,
                                                    cublasLtMatmulAlgoConfigAttributes_t name,
                                                    void* value, size_t size, size_t* written) {
    const Algorithm& algorithm = *(const Algorithm*)chosen;
    bool is_id = name == CUBLASLT_ALGO_CONFIG_ID;
    if (size != sizeof(int32_t) || (!is_id && name != CUBLASLT_ALGO_CONFIG_SPLITK_NUM))
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(value, is_id ? &algorithm.id : &algorithm.splits, size);
    *written = size;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t* chosen,
                                       cublasLtMatmulHeuristicResult_t* result) {
    Matmul it = describe(operation, a, b, c, d);
    if (cublasStatus_t status = check_product(it, *handle->gpu)) return status;
    const Algorithm& algorithm = *(const Algorithm*)chosen;
    if (!serves(algorithm, it)) return CUBLAS_STATUS_NOT_SUPPORTED;
    // The result's `algo` is left as it was.
    result->workspaceSize = algorithm.workspace_bytes;
    result->state = CUBLAS_STATUS_SUCCESS;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* chosen,
                              void* workspace, size_t workspace_bytes, CUstream stream) {
    if (handle->gpu != current_gpu()) return CUBLAS_STATUS_NOT_INITIALIZED;
    Matmul it = describe(operation, a_layout, b_layout, c_layout, d_layout);
    const void* data[] = {a, b, c, d};
    std::copy_n(data, 4, it.data);
    it.alpha = *(const float*)alpha;
    it.beta = *(const float*)beta;
    if (cublasStatus_t status = check_product(it, *handle->gpu)) return status;
    const Algorithm* algorithm = (const Algorithm*)chosen;
    if (!algorithm || !serves(*algorithm, it)) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (!has_its_memory(it) || workspace_bytes < algorithm->workspace_bytes ||
        (uintptr_t)workspace % 256 != 0 || !is_device_memory(workspace, workspace_bytes))
        return CUBLAS_STATUS_INVALID_VALUE;
    it.terms = terms_summed(*algorithm, it.columns(it.A));
    it.terms_of_a_split = round_up(it.columns(it.A) / algorithm->splits, BLOCK_K);
    if (it.operation.has_argument())
        record(it.operation.has_gelu() ? "applied GELU" : "applied DGELU");
    if (algorithm->splits == number("COORD_EMULATOR_WRONG_SPLITS", 0)) --it.terms;
    bool is_slow = algorithm->splits == number("COORD_EMULATOR_SLOW_SPLITS", 3);
    int32_t count = it.layouts[it.D].batch_count;
    if (count > 1) {
        record("multiplied a batch");
        // Nothing promises that a batch is summed in the order of a single product.
        it.terms_of_a_split = 8;
        count -= number("COORD_EMULATOR_WRONG_BATCHES", 0);
    }
    CUresult error = enqueue(stream, [it, is_slow, count] {
        for (int32_t index = 0; index < count; ++index) nth(it, index).compute();
        if (is_slow) pass_time(std::chrono::minutes(1));
        return true;
    });
    return error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
}
