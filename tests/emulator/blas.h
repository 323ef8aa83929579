// A product as cuBLASLt is told of it: D = alpha op(A) op(B) + beta C, column by column.
#pragma once

#include "emulator.h"

namespace emulator {

struct Layout {
    cudaDataType type;
    uint64_t rows, columns, stride;
    int32_t batch_count = 1;
    int64_t batch_stride = 0;

    size_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
    size_t matrix_len() const { return (columns - 1) * stride + rows; }
    size_t bytes() const {
        return element_bytes() * ((batch_count - 1) * batch_stride + matrix_len());
    }
};

struct Operation {
    int32_t transpose[2] = {CUBLAS_OP_N, CUBLAS_OP_N};
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    int32_t bias_type = -1;
    void *bias = nullptr, *before_gelu = nullptr;
    int64_t before_gelu_stride = 0;

    bool has_bias() const { return epilogue == CUBLASLT_EPILOGUE_BIAS || has_gelu(); }
    bool has_gelu() const { return epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS; }
    bool has_dgelu() const { return epilogue == CUBLASLT_EPILOGUE_DGELU; }
    bool has_argument() const { return has_gelu() || has_dgelu(); }
};

struct Matmul {
    enum { A, B, C, D };
    Operation operation;
    Layout layouts[4];
    const void* data[4] = {};
    float alpha = 0, beta = 0;
    // How many terms of each sum, from the first, the algorithm adds up.
    uint64_t terms = 0;
    // How many of them it adds up apart from the rest.
    uint64_t terms_of_a_split = 0;

    // Of op(A), op(B), C or D.
    uint64_t rows(int of) const { return is_turned(of) ? layouts[of].columns : layouts[of].rows; }
    uint64_t columns(int of) const {
        return is_turned(of) ? layouts[of].rows : layouts[of].columns;
    }
    bool is_turned(int of) const { return of < C && operation.transpose[of] == CUBLAS_OP_T; }

    // products.cpp. It computes the first matrix of a batch.
    void compute() const;
};

}  // namespace emulator
