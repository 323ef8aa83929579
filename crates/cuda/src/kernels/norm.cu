// Dropout, the residual and LayerNorm or RMSNorm in one. The fused kernels read a row once and hold
// it in the registers of a warp, or of a block if it is long. The others take any width, give a row
// to a warp, and read it again for each pass.

// What a thread sees of one row of two matrices, of which the second may be null.
template <int N, bool HOLDS, Team TEAM> struct RowPair {
    const scalar_t *first_row, *second_row;
    int width;
    Pack<scalar_t, N> first[HOLDS ? HELD : 1], second[HOLDS ? HELD : 1];

    INLINE RowPair(const scalar_t* of_first, const scalar_t* of_second, u64 row, int columns)
        : first_row(of_first + row * columns),
          second_row(of_second ? of_second + row * columns : nullptr),
          width(columns) {
        if constexpr (HOLDS)
            each_held_pack<N, TEAM>(0, width, [&](int slot, int column) { fetch(slot, column); });
    }

    INLINE void fetch(int slot, int column) {
        first[slot] = pack_at<N>(first_row + column);
        second[slot] = second_row ? pack_at<N>(second_row + column) : Pack<scalar_t, N>{};
    }

    // Calls visit(slot, column) for each pack, which then lies in that slot.
    template <typename Visit> INLINE void each(Visit visit) {
        if constexpr (HOLDS) {
            each_held_pack<N, TEAM>(0, width, visit);
        } else {
            for (int column = lane() * N; column < width; column += WARP * N) {
                fetch(0, column);
                visit(0, column);
            }
        }
    }
};

template <Team TEAM> INLINE float row_mean(float own_sum, int width) {
    float sum = TEAM == A_WARP ? across_lanes(own_sum, Sum()) : across_block(own_sum, Sum());
    return sum * ptx::reciprocal(width);
}

// `bias` may be null. RMSNorm is not `centred`: it takes the mean to be 0.
#define NORM_PARAMETERS                                                                     \
    scalar_t *values, const scalar_t *residual, scalar_t *stream, const float *gain,        \
        const float *bias, float *inverse_deviation, scalar_t *output, u64 rows, int width, \
        float epsilon, Dropout dropout, bool centred
#define NORM_ARGUMENTS                                                                     \
    values, residual, stream, gain, bias, inverse_deviation, output, rows, width, epsilon, \
        dropout, centred

template <int N, bool HOLDS = false, Team TEAM = A_WARP> INLINE void normalise(NORM_PARAMETERS) {
    u64 row = TEAM == A_WARP ? warp_row() : blockIdx.x, start = row * width;
    if (row >= rows) return;
    RowPair<N, HOLDS, TEAM> inputs(values, residual, row, width);
    RowMask mask = row_mask(dropout, row, 0);
    float sums[HOLDS ? HELD : 1][N];
    auto combine = [&](int slot, int column) {
        EACH(i, N) sums[slot][i] = inputs.first[slot][i];
        drop(sums[slot], dropout, mask, column);
        EACH(i, N) sums[slot][i] += inputs.second[slot][i];
    };

    float total = 0.0f, squares = 0.0f;
    inputs.each([&](int slot, int column) {
        combine(slot, column);
        EACH(i, N) total += sums[slot][i];
    });
    float mean = centred ? row_mean<TEAM>(total, width) : 0.0f;
    inputs.each([&](int slot, int column) {
        if (!HOLDS) combine(slot, column);
        EACH(i, N) squares += (sums[slot][i] - mean) * (sums[slot][i] - mean);
    });
    float inverse = ptx::reciprocal(sqrtf(row_mean<TEAM>(squares, width) + epsilon));
    if ((TEAM == A_WARP ? lane() : threadIdx.x) == 0) inverse_deviation[row] = inverse;

    inputs.each([&](int slot, int column) {
        if (!HOLDS) combine(slot, column);
        Pack<float, N> gains = pack_at<N>(gain + column);
        Pack<float, N> biases = bias ? pack_at<N>(bias + column) : Pack<float, N>{};
        float(&result)[N] = sums[slot];
        if (stream) store(stream + start + column, result);
        EACH(i, N) result[i] = (result[i] - mean) * inverse;
        store(values + start + column, result);
        EACH(i, N) result[i] = fmaf(result[i], gains[i], biases[i]);
        store(output + start + column, result);
    });
}

KERNEL add_norm(NORM_PARAMETERS, bool wide) { IN_PACKS(wide, normalise, NORM_ARGUMENTS); }
KERNEL fused_add_norm(NORM_PARAMETERS) { normalise<WIDE, true>(NORM_ARGUMENTS); }
LARGE_BLOCK_KERNEL(2) fused_long_add_norm(NORM_PARAMETERS) {
    normalise<WIDE, true, A_BLOCK>(NORM_ARGUMENTS);
}

#define NORM_GRAD_PARAMETERS                                                                       \
    const scalar_t *normalised, const float *inverse_deviation, const float *gain, scalar_t *grad, \
        const scalar_t *stream_grad, scalar_t *input_grad, u64 rows, int width, Dropout dropout,   \
        bool centred
#define NORM_GRAD_ARGUMENTS                                                                   \
    normalised, inverse_deviation, gain, grad, stream_grad, input_grad, rows, width, dropout, \
        centred

// One row's gradients. It shows note(slot, i, grad, normalised) each element that comes in,
// and note_input(slot, values) each pack of the input's gradient.
template <int N, bool HOLDS, Team TEAM, typename Note, typename NoteInput>
INLINE void norm_grads(u64 row, Note note, NoteInput note_input, NORM_GRAD_PARAMETERS) {
    RowPair<N, HOLDS, TEAM> inputs(grad, normalised, row, width);
    RowMask mask = row_mask(dropout, row, 0);
    float inverse = inverse_deviation[row], mean = 0.0f, projection = 0.0f;
    inputs.each([&](int slot, int column) {
        Pack<float, N> gains = pack_at<N>(gain + column);
        EACH(i, N) {
            float incoming = inputs.first[slot][i], unit = inputs.second[slot][i];
            note(slot, i, incoming, unit);
            mean += incoming * gains[i];
            projection += incoming * gains[i] * unit;
        }
    });
    mean = centred ? row_mean<TEAM>(mean, width) : 0.0f;
    projection = row_mean<TEAM>(projection, width);

    inputs.each([&](int slot, int column) {
        u64 at = row * width + column;
        float result[N];
        load(gain + column, result);
        EACH(i, N) {
            float centred = fmaf(inputs.first[slot][i], result[i], -mean);
            result[i] = fmaf(inputs.second[slot][i], -projection, centred) * inverse;
        }
        if (stream_grad) add(stream_grad + at, result);
        store(grad + at, result);
        drop(result, dropout, mask, column);
        store(input_grad + at, result);
        note_input(slot, result);
    });
}

template <int N> INLINE void norm_grads_alone(NORM_GRAD_PARAMETERS) {
    if (warp_row() >= rows) return;
    auto ignore = [](auto...) {};
    norm_grads<N, false, A_WARP>(warp_row(), ignore, ignore, NORM_GRAD_ARGUMENTS);
}

KERNEL add_norm_backward(NORM_GRAD_PARAMETERS, bool wide) {
    IN_PACKS(wide, norm_grads_alone, NORM_GRAD_ARGUMENTS);
}

// A thread's sums of its held packs, for which it has no registers left. Neighbouring threads have
// neighbouring 16 bytes, and so different banks.
template <int BLOCK> struct SharedSums {
    Pack<float, WIDE / 2> halves[HELD][2][BLOCK];

    INLINE void get(int slot, float (&sums)[WIDE]) const {
        EACH(half, 2) {
            Pack<float, WIDE / 2> pack = halves[slot][half][threadIdx.x];
            EACH(i, WIDE / 2) sums[half * WIDE / 2 + i] = pack[i];
        }
    }

    INLINE void set(int slot, const float (&sums)[WIDE]) {
        EACH(half, 2) {
            const float* four = sums + half * WIDE / 2;
            halves[slot][half][threadIdx.x] = {four[0], four[1], four[2], four[3]};
        }
    }
};

#define FUSED_NORM_GRAD_PARAMETERS \
    NORM_GRAD_PARAMETERS, float *partial, bool biased, bool sums_input

// Each block also leaves a row of `partial`: its part of the gain's gradient, then of the bias's if
// it is `biased`, then of the column sums of the input's gradient if it `sums_input`.
template <Team TEAM> INLINE void fused_norm_grads(FUSED_NORM_GRAD_PARAMETERS) {
    __shared__ SharedSums<TEAM == A_WARP ? THREADS : MOST_WARPS * WARP> of_input;
    float of_gain[HELD][WIDE] = {}, of_bias[HELD][WIDE] = {};
    EACH(slot, HELD) of_input.set(slot, of_gain[slot]);
    auto note = [&](int slot, int i, float incoming, float unit) {
        of_gain[slot][i] += incoming * unit;
        of_bias[slot][i] += incoming;
    };
    auto note_input = [&](int slot, const float(&values)[WIDE]) {
        if (!sums_input) return;
        float sums[WIDE];
        of_input.get(slot, sums);
        EACH(i, WIDE) sums[i] += values[i];
        of_input.set(slot, sums);
    };
    u32 teams = TEAM == A_WARP ? gridDim.x * WARPS : gridDim.x;
    for (u64 row = TEAM == A_WARP ? warp_row() : blockIdx.x; row < rows; row += teams)
        norm_grads<WIDE, true, TEAM>(row, note, note_input, NORM_GRAD_ARGUMENTS);

    partial += (u64)blockIdx.x * (1 + biased + sums_input) * width;
    auto leave = [&](float(&sums)[HELD][WIDE]) {
        if constexpr (TEAM == A_WARP) EACH(slot, HELD) across_warps(sums[slot]);
        if (TEAM == A_BLOCK || warp() == 0) {
            each_held_pack<WIDE, TEAM>(
                0, width, [&](int slot, int column) { store(partial + column, sums[slot]); });
        }
        partial += width;
    };
    leave(of_gain);
    if (biased) leave(of_bias);
    if (!sums_input) return;
    float sums[HELD][WIDE];
    EACH(slot, HELD) of_input.get(slot, sums[slot]);
    leave(sums);
}

// A row of f32 takes twice the registers.
RESIDENT_KERNEL(PRECISION == F32 ? 2 : 3) fused_add_norm_backward(FUSED_NORM_GRAD_PARAMETERS) {
    fused_norm_grads<A_WARP>(NORM_GRAD_ARGUMENTS, partial, biased, sums_input);
}

LARGE_BLOCK_KERNEL(1) fused_long_add_norm_backward(FUSED_NORM_GRAD_PARAMETERS) {
    fused_norm_grads<A_BLOCK>(NORM_GRAD_ARGUMENTS, partial, biased, sums_input);
}
