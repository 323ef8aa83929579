// Sums of columns, in two stages: each block leaves a partial sum, and `add_partial_sums` ends.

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

// Block (x, y) sums the x-th run of columns over its share of the rows, whose terms it gets from
// term(row, column, values). Says whether this thread holds a result.
template <int N, int UNROLL, typename Term>
INLINE bool sum_rows(u64 rows, int width, float (&sums)[N], Term term) {
    int column = summed_column<N>();
    if (column < width) {
        u64 row = blockIdx.y * WARPS + warp(), step = gridDim.y * WARPS;
        // All terms are fetched before any is added, so that their loads are in flight together.
        for (; UNROLL > 1 && row + (UNROLL - 1) * step < rows; row += UNROLL * step) {
            float values[UNROLL][N];
            EACH(turn, UNROLL) term(row + turn * step, column, values[turn]);
            EACH(turn, UNROLL) EACH(i, N) sums[i] += values[turn][i];
        }
#pragma unroll 1
        for (; row < rows; row += step) {
            float values[N];
            term(row, column, values);
            EACH(i, N) sums[i] += values[i];
        }
    }
    across_warps(sums);
    return warp() == 0 && column < width;
}

// Leaves the block's sums in its row of `partial`, if that is not null.
template <int N, int UNROLL, typename Term>
INLINE void sum_rows_into(float* partial, u64 rows, int width, Term term) {
    float sums[N] = {};
    if (sum_rows<N, UNROLL>(rows, width, sums, term) && partial)
        store(partial + (u64)blockIdx.y * width + summed_column<N>(), sums);
}

template <int N>
INLINE void sum_products(const scalar_t* values, const scalar_t* factors, float* partial, u64 rows,
                         int width, u64 stride, u64 factor_stride) {
    if (!factors) {
        sum_rows_into<N, 4>(partial, rows, width, [&](u64 row, int column, float(&terms)[N]) {
            load(values + row * stride + column, terms);
        });
        return;
    }
    sum_rows_into<N, 2>(partial, rows, width, [&](u64 row, int column, float(&terms)[N]) {
        Pack<scalar_t, N> scales = pack_at<N>(factors + row * factor_stride + column);
        load(values + row * stride + column, terms);
        EACH(i, N) terms[i] *= scales[i];
    });
}

// Each element counts times its factor, if there are any.
KERNEL sum_columns(const scalar_t* __restrict__ values, const scalar_t* __restrict__ factors,
                   float* __restrict__ partial, u64 rows, int width, u64 stride, u64 factor_stride,
                   bool wide) {
    IN_PACKS(wide, sum_products, values, factors, partial, rows, width, stride, factor_stride);
}

KERNEL add_partial_sums(const float* __restrict__ partial, float* __restrict__ totals, u64 rows,
                        int width, u64 stride) {
    float sum[1] = {};
    auto term = [&](u64 row, int column, float(&terms)[1]) {
        load(partial + row * stride + column, terms);
    };
    if (sum_rows<1, 16>(rows, width, sum, term)) totals[summed_column<1>()] += sum[0];
}
