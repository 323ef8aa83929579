// The arithmetic of cuBLASLt's products: sums in f32, rounded once to the result's type.

#include <cmath>
#include <cstring>

#include "blas.h"

using namespace emulator;

namespace {

constexpr size_t BATCH = 8;
typedef float Floats __attribute__((vector_size(BATCH * sizeof(float))));

float load(cudaDataType type, const void* data, size_t at) {
    if (type == CUDA_R_32F) return ((const float*)data)[at];
    return (type == CUDA_R_16F ? from_f16 : from_bf16)(((const b16*)data)[at]);
}

void store(cudaDataType type, const void* data, size_t at, float value) {
    if (type == CUDA_R_32F)
        ((float*)data)[at] = value;
    else
        ((b16*)data)[at] = (type == CUDA_R_16F ? to_f16 : to_bf16)(value);
}

// cuBLASLt's GELU is the approximation by tanh.
float gelu(float x) { return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))); }

float gelu_slope(double x) {
    double scale = sqrt(2 / M_PI), t = tanh(scale * (x + 0.044715 * x * x * x));
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * scale * (1 + 3 * 0.044715 * x * x);
}

// op(A) or op(B) in f32, column by column, and each column padded to whole batches.
struct Factor {
    size_t rows, columns, stride;
    std::vector<float> values;

    Factor(const Matmul& it, int of)
        : rows(it.rows(of)),
          columns(it.columns(of)),
          stride(round_up(rows, BATCH)),
          values(stride * columns) {
        const Layout& layout = it.layouts[of];
        size_t down = it.is_turned(of) ? layout.stride : 1;
        size_t across = it.is_turned(of) ? 1 : layout.stride;
        for (size_t column = 0; column < columns; ++column)
            for (size_t row = 0; row < rows; ++row)
                at(row, column) = load(layout.type, it.data[of], row * down + column * across);
    }

    float& at(size_t row, size_t column) { return values[column * stride + row]; }
};

}  // namespace

void Matmul::compute() const {
    Factor a(*this, A), b(*this, B);
    cudaDataType type = layouts[D].type;
    bool activates = !number("COORD_EMULATOR_WRONG_GELU", 0);
    bool has_slopes = !number("COORD_EMULATOR_WRONG_DGELU", 0);
    for (size_t column = 0; column < b.columns; ++column) {
        for (size_t first = 0; first < a.rows; first += BATCH) {
            Floats sums = {}, factors;
            for (size_t split = 0; split < terms; split += terms_of_a_split) {
                Floats part = {};
                for (size_t k = split; k < std::min(terms, split + terms_of_a_split); ++k) {
                    memcpy(&factors, &a.at(first, k), sizeof factors);
                    part += factors * b.at(k, column);
                }
                sums += part;
            }
            for (size_t row = first; row < std::min(first + BATCH, a.rows); ++row) {
                float value = alpha * sums[row - first];
                if (beta != 0)
                    value += beta * load(type, data[C], column * layouts[C].stride + row);
                if (operation.has_bias()) value += load(type, operation.bias, row);
                size_t at = column * operation.before_gelu_stride + row;
                if (operation.has_dgelu() && has_slopes)
                    value *= gelu_slope(load(type, operation.before_gelu, at));
                if (operation.has_gelu()) {
                    store(type, operation.before_gelu, at, value);
                    if (activates) value = gelu(value);
                }
                store(type, data[D], column * layouts[D].stride + row, value);
            }
        }
    }
}
