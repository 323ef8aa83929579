// What surrounds the matrix products of a linear layer.

// As `activation_code` in linear.rs numbers them.
enum Activation { GELU_ERF, GELU_TANH, RELU, TANH, SILU };

constexpr float SQRT_HALF = 0.70710678118654752f;
constexpr float SQRT_TWO_OVER_PI = 0.79788456080286536f;
constexpr float GELU_CUBIC = 0.044715f;

// An activation at one point. The compiler drops the half that its caller does not read.
struct Point {
    float value, slope;
};

// The error function is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7. It shares its
// exponential with the slope, and takes so few instructions that memory sets the pace.
INLINE Point gelu_erf(float x) {
    float t = ptx::reciprocal(fmaf(0.3275911f * SQRT_HALF, fabsf(x), 1.0f));
    float bell = ptx::exp2(-0.5f * LOG2_E * x * x);
    float series = fmaf(fmaf(1.061405429f, t, -1.453152027f), t, 1.421413741f);
    series = fmaf(fmaf(series, t, -0.284496736f), t, 0.254829592f);
    float tail = 0.5f * t * series * bell, below = x < 0.0f ? tail : 1.0f - tail;
    return {x * below, fmaf(0.5f * SQRT_TWO_OVER_PI * x, bell, below)};
}

// (1 + tanh u) / 2 is the logistic function of 2u.
INLINE Point gelu_tanh(float x) {
    constexpr float TWICE = 2.0f * SQRT_TWO_OVER_PI;
    float exponent = -TWICE * LOG2_E * x * fmaf(GELU_CUBIC * x, x, 1.0f);
    float gate = ptx::reciprocal(1.0f + ptx::exp2(exponent));
    float inner = TWICE * fmaf(3.0f * GELU_CUBIC * x, x, 1.0f);
    return {x * gate, fmaf(x * inner, gate * (1.0f - gate), gate)};
}

INLINE Point relu(float x) { return {x < 0.0f ? 0.0f : x, x > 0.0f ? 1.0f : 0.0f}; }

INLINE Point hyperbolic_tangent(float x) {
    float t = tanhf(x);
    return {t, 1.0f - t * t};
}

INLINE Point silu(float x) {
    float gate = ptx::reciprocal(1.0f + ptx::exp2(-LOG2_E * x));
    return {x * gate, fmaf(x * gate, 1.0f - gate, gate)};
}

template <int N> INLINE void activate(int activation, const float (&x)[N], Point (&points)[N]) {
    switch (activation) {
        case GELU_ERF: EACH(i, N) points[i] = gelu_erf(x[i]); break;
        case GELU_TANH: EACH(i, N) points[i] = gelu_tanh(x[i]); break;
        case RELU: EACH(i, N) points[i] = relu(x[i]); break;
        case SILU: EACH(i, N) points[i] = silu(x[i]); break;
        default: EACH(i, N) points[i] = hyperbolic_tangent(x[i]);
    }
}

template <int N>
INLINE void finish_row(scalar_t* row, const scalar_t* bias, scalar_t* activated, int width,
                       int activation) {
    for (int first = 0; first < width; first += HELD * WARP * N) {
        Pack<scalar_t, N> held[HELD];
        each_held_pack<N>(first, width,
                          [&](int slot, int column) { held[slot] = pack_at<N>(row + column); });
        each_held_pack<N>(first, width, [&](int slot, int column) {
            float values[N];
            EACH(i, N) values[i] = held[slot][i];
            if (bias) {
                add(bias + column, values);
                store(row + column, values);
            }
            if (!activated) return;
            Point points[N];
            activate(activation, values, points);
            EACH(i, N) values[i] = points[i].value;
            store(activated + column, values);
        });
    }
}

// `bias` is null if there is none left to add, and `activated` if there is no activation.
KERNEL bias_activation(scalar_t* __restrict__ values, const scalar_t* __restrict__ bias,
                       scalar_t* __restrict__ activated, u64 rows, int width, int activation,
                       bool wide) {
    if (warp_row() >= rows) return;
    u64 start = warp_row() * width;
    IN_PACKS(wide, finish_row, values + start, bias, activated ? activated + start : nullptr, width,
             activation);
}

template <int N>
INLINE void apply_slopes(scalar_t* grad, const scalar_t* argument, float* partial, u64 rows,
                         int width, int activation) {
    int column = summed_column<N>();
    float sums[N] = {};
    each_summed_row(column < width ? rows : 0, [&](u64 row) {
        float grads[N], arguments[N];
        Point points[N];
        load(grad + row * width + column, grads);
        load(argument + row * width + column, arguments);
        activate(activation, arguments, points);
        EACH(i, N) grads[i] *= points[i].slope;
        store(grad + row * width + column, grads);
        EACH(i, N) sums[i] += grads[i];
    });
    if (partial) leave_sums(sums, partial + (u64)blockIdx.y * width, width);
}

// Turns the gradient of an activation into its argument's, and begins the sum for the bias's
// unless `partial` is null.
KERNEL activation_backward(scalar_t* __restrict__ grad, const scalar_t* __restrict__ argument,
                           float* __restrict__ partial, u64 rows, int width, int activation,
                           bool wide) {
    IN_PACKS(wide, apply_slopes, grad, argument, partial, rows, width, activation);
}

// A row of a gate's argument is `half` gates, and then as many values.
template <int N>
INLINE void gate_row(scalar_t* row, const scalar_t* bias, scalar_t* output, int half,
                     int activation) {
    for (int first = 0; first < half; first += HELD * WARP * N) {
        Pack<scalar_t, N> held[HELD][2];
        each_held_pack<N>(first, half, [&](int slot, int column) {
            EACH(side, 2) held[slot][side] = pack_at<N>(row + side * half + column);
        });
        each_held_pack<N>(first, half, [&](int slot, int column) {
            float halves[2][N];
            EACH(side, 2) {
                EACH(i, N) halves[side][i] = held[slot][side][i];
                if (!bias) continue;
                add(bias + side * half + column, halves[side]);
                store(row + side * half + column, halves[side]);
            }
            Point points[N];
            activate(activation, halves[0], points);
            EACH(i, N) halves[1][i] *= points[i].value;
            store(output + column, halves[1]);
        });
    }
}

// As `bias_activation`, but the output is `half` as wide as its argument.
KERNEL bias_gate(scalar_t* __restrict__ argument, const scalar_t* __restrict__ bias,
                 scalar_t* __restrict__ output, u64 rows, int half, int activation, bool wide) {
    if (warp_row() >= rows) return;
    u64 start = warp_row() * half;
    IN_PACKS(wide, gate_row, argument + 2 * start, bias, output + start, half, activation);
}

template <int N>
INLINE void gate_grads(const scalar_t* grad, scalar_t* argument, float* partial, u64 rows, int half,
                       int activation) {
    int column = summed_column<N>();
    float sums[2][N] = {};
    each_summed_row(column < half ? rows : 0, [&](u64 row) {
        scalar_t* own = argument + 2 * row * half + column;
        float grads[N], halves[2][N];
        load(grad + row * half + column, grads);
        EACH(side, 2) load(own + side * half, halves[side]);
        Point points[N];
        activate(activation, halves[0], points);
        EACH(i, N) {
            halves[0][i] = grads[i] * halves[1][i] * points[i].slope;
            halves[1][i] = grads[i] * points[i].value;
        }
        EACH(side, 2) {
            store(own + side * half, halves[side]);
            EACH(i, N) sums[side][i] += halves[side][i];
        }
    });
    if (!partial) return;
    EACH(side, 2) leave_sums(sums[side], partial + (u64)(2 * blockIdx.y + side) * half, half);
}

// As `activation_backward`, but the argument becomes its own gradient. Only in bf16 does it fit 64
// registers on every card.
RESIDENT_KERNEL(PRECISION == BF16 ? 8 : 6)
gate_backward(const scalar_t* __restrict__ grad, scalar_t* __restrict__ argument,
              float* __restrict__ partial, u64 rows, int half, int activation, bool wide) {
    IN_PACKS(wide, gate_grads, grad, argument, partial, rows, half, activation);
}
