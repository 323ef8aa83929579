// What surrounds the matrix products of a linear layer and of a classifier.

// As `activation_code` in linear.rs numbers them.
enum Activation { GELU_ERF, GELU_TANH, RELU, TANH };

constexpr float SQRT_HALF = 0.70710678118654752f;
constexpr float SQRT_TWO_OVER_PI = 0.79788456080286536f;
constexpr float GELU_CUBIC = 0.044715f;

INLINE float gelu_tanh_term(float x) {
    return tanhf(SQRT_TWO_OVER_PI * (x + GELU_CUBIC * x * x * x));
}

INLINE float activate(int activation, float x) {
    switch (activation) {
        case GELU_ERF: return 0.5f * x * (1.0f + erff(x * SQRT_HALF));
        case GELU_TANH: return 0.5f * x * (1.0f + gelu_tanh_term(x));
        case RELU: return x < 0.0f ? 0.0f : x;
        default: return tanhf(x);
    }
}

INLINE float slope(int activation, float x) {
    switch (activation) {
        case GELU_ERF:
            return 0.5f * (1.0f + erff(x * SQRT_HALF) + x * SQRT_TWO_OVER_PI * expf(-0.5f * x * x));
        case GELU_TANH: {
            float t = gelu_tanh_term(x);
            float inner = SQRT_TWO_OVER_PI * (1.0f + 3.0f * GELU_CUBIC * x * x);
            return 0.5f * (1.0f + t + x * (1.0f - t * t) * inner);
        }
        case RELU: return x > 0.0f ? 1.0f : 0.0f;
        default: {
            float t = tanhf(x);
            return 1.0f - t * t;
        }
    }
}

// `activated` is null where there is no activation.
KERNEL add_bias(float* __restrict__ values, const float* __restrict__ bias,
                float* __restrict__ activated, u64 rows, int width, int activation) {
    u64 row = warp_row();
    if (row >= rows) return;
    for (int column = lane(); column < width; column += WARP) {
        u64 at = row * width + column;
        float value = values[at] + bias[column];
        values[at] = value;
        if (activated) activated[at] = activate(activation, value);
    }
}

KERNEL activation_backward(float* grad, const float* argument, u64 count, int activation) {
    for (u64 at = first_element(); at < count; at += grid_threads())
        grad[at] *= slope(activation, argument[at]);
}

// One block for each row of `logits`, which lack their bias and may become their own gradient.
// `scores` takes each row's weighted loss and weighted hit.
KERNEL cross_entropy(float* __restrict__ logits, const float* __restrict__ bias, const u32* labels,
                     const float* row_weights, float* scores, u32 classes, bool backward,
                     float scale, u32* fault) {
    u64 row = blockIdx.x;
    logits += row * classes;
    u32 label = labels[row];
    if (label >= classes) *fault = 1;

    float own_largest = negative_infinity();
    u32 own_best = classes;
    for (u32 at = threadIdx.x; at < classes; at += THREADS) {
        float logit = logits[at] + bias[at];
        if (logit > own_largest) {
            own_largest = logit;
            own_best = at;
        }
    }
    float largest = across_block(own_largest, Largest());
    u32 best = across_block(own_largest == largest ? own_best : classes, Smallest());

    float sum = 0.0f;
    for (u32 at = threadIdx.x; at < classes; at += THREADS)
        sum += expf(logits[at] + bias[at] - largest);
    sum = across_block(sum, Sum());

    float weight = row_weights[row];
    for (u32 at = threadIdx.x; at < classes; at += THREADS) {
        float shifted = logits[at] + bias[at] - largest;
        if (at == label) {
            scores[2 * row] = weight * (logf(sum) - shifted);
            scores[2 * row + 1] = best == label ? weight : 0.0f;
        }
        if (backward)
            logits[at] = scale * weight * (expf(shifted) / sum - (at == label ? 1.0f : 0.0f));
    }
}
