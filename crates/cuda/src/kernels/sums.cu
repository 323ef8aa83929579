// Sums of columns, in two stages: each block leaves a partial sum, and a second kernel ends.

// Adds up what the same lane of each warp holds. Only the first warp gets the result.
template <int N> INLINE void across_warps(float (&sums)[N]) {
    __shared__ float of_warp[WARPS][N][WARP];
    __syncthreads();  // An earlier call may still be reading.
    EACH(i, N) of_warp[warp()][i][lane()] = sums[i];
    __syncthreads();
    if (warp() != 0) return;
    EACH(other, WARPS - 1) EACH(i, N) sums[i] += of_warp[other + 1][i][lane()];
}

template <int N> INLINE int summed_column() { return (blockIdx.x * WARP + lane()) * N; }

// Calls visit(row) for a warp's share of the rows, in a grid whose y shares them out.
template <typename Visit> INLINE void each_summed_row(u64 rows, Visit visit) {
#pragma unroll 1
    for (u64 row = blockIdx.y * WARPS + warp(); row < rows; row += gridDim.y * WARPS) visit(row);
}

// Leaves the block's sums of the x-th run of `width` columns in `partial`.
template <int N> INLINE void leave_sums(float (&sums)[N], float* partial, int width) {
    across_warps(sums);
    if (warp() == 0 && summed_column<N>() < width) store(partial + summed_column<N>(), sums);
}

// A warp asks for BATCH rows before it adds any, so that their loads are in flight together. Rows
// beyond the last repeat it, so that no branch comes between the loads.
template <int N, int BATCH, bool SCALED>
INLINE void sum_batches(const scalar_t* values, const scalar_t* factors, u32 rows, u64 stride,
                        u64 factor_stride, float (&sums)[N]) {
    u32 step = gridDim.y * WARPS;
#pragma unroll 1
    for (u32 first = blockIdx.y * WARPS + warp(); first < rows; first += BATCH * step) {
        Pack<scalar_t, N> terms[BATCH], scales[BATCH];
        EACH(turn, BATCH) {
            u32 row = min(first + turn * step, rows - 1);
            terms[turn] = pack_at<N>(values + row * stride);
            if (SCALED) scales[turn] = pack_at<N>(factors + row * factor_stride);
        }
        EACH(turn, BATCH) EACH(i, N) {
            float term = SCALED ? terms[turn][i] * scales[turn][i] : terms[turn][i];
            sums[i] += first + turn * step < rows ? term : 0.0f;
        }
    }
}

#define COLUMN_PARAMETERS                                                                    \
    const scalar_t *__restrict__ values, const scalar_t *__restrict__ factors,               \
        float *__restrict__ partial, u32 rows, int width, u64 stride, u64 factor_stride
#define COLUMN_ARGUMENTS values, factors, partial, rows, width, stride, factor_stride

// Each element counts times its factor, if there are any. A warp has LOADS in flight.
template <int N, int LOADS> INLINE void sum_products(COLUMN_PARAMETERS) {
    float sums[N] = {};
    int column = summed_column<N>();
    if (column < width && factors) {
        sum_batches<N, (LOADS + 1) / 2, true>(values + column, factors + column, rows, stride,
                                              factor_stride, sums);
    } else if (column < width) {
        sum_batches<N, LOADS, false>(values + column, nullptr, rows, stride, 0, sums);
    }
    leave_sums(sums, partial + (u64)blockIdx.y * width, width);
}

KERNEL sum_columns(COLUMN_PARAMETERS, bool wide) {
    wide ? sum_products<WIDE, 1>(COLUMN_ARGUMENTS) : sum_products<1, 1>(COLUMN_ARGUMENTS);
}

// Left to itself, the compiler would save registers by waiting for some loads before the rest. The
// blocks are those of sums.rs.
RESIDENT_KERNEL(8) batched_sum_columns(COLUMN_PARAMETERS, bool wide) {
    wide ? sum_products<WIDE, 4>(COLUMN_ARGUMENTS) : sum_products<1, 4>(COLUMN_ARGUMENTS);
}

// The plain second stage, in which a warp waits for each row before it asks for the next.
KERNEL add_partial_sums(const float* __restrict__ partial, float* __restrict__ totals, u64 rows,
                        int width, u64 stride) {
    float sum[1] = {};
    int column = summed_column<1>();
    each_summed_row(column < width ? rows : 0,
                    [&](u64 row) { add(partial + row * stride + column, sum); });
    across_warps(sum);
    if (warp() == 0 && column < width) totals[column] += sum[0];
}

// The rows that a warp of the next kernel asks for at once. As in sums.rs.
constexpr int BATCHED_ROWS = 16;

struct Totals {
    float *first, *second, *third;
};

// The second stage of up to three sums of `width`, which lie side by side in each row. Block (x, y)
// ends the x-th run of columns of the y-th.
LARGE_BLOCK_KERNEL(1)
fused_partial_sums(const float* __restrict__ partial, Totals totals, u32 rows, int width,
                   u32 stride) {
    __shared__ float of_warp[MOST_WARPS][WARP];
    int column = summed_column<1>();
    const float* own = partial + blockIdx.y * width + min(column, width - 1);
    float sum = 0.0f;
#pragma unroll 1
    for (u32 first = warp(); first < rows; first += BATCHED_ROWS * MOST_WARPS) {
        float terms[BATCHED_ROWS];
        EACH(i, BATCHED_ROWS) terms[i] = own[(u64)min(first + i * MOST_WARPS, rows - 1) * stride];
        EACH(i, BATCHED_ROWS) sum += first + i * MOST_WARPS < rows ? terms[i] : 0.0f;
    }
    of_warp[warp()][lane()] = sum;
    __syncthreads();
    if (warp() != 0 || column >= width) return;
    EACH(other, MOST_WARPS - 1) sum += of_warp[other + 1][lane()];
    float* total = blockIdx.y == 0 ? totals.first : blockIdx.y == 1 ? totals.second : totals.third;
    total[column] += sum;
}
