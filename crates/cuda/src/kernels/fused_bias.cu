// The position bias within attention on tensor cores. All scores on a diagonal of a tile share
// their distance, and so their bias and their bucket. A warp has 16 rows here.

#if HAS_TENSOR_CORES

static_assert(THREADS == 2 * TILE && STEP == WARP, "a thread to a diagonal, a lane to a column");

INLINE float* staged_bias(int stage) {
    __shared__ float diagonals[2][2 * TILE];
    return diagonals[stage];
}

// Looks up a tile whose corner is at `distance`. The scores are yet to be scaled.
INLINE void stage_bias(int stage, const PositionBias& bias, const Heads& heads, u32 head,
                       int distance) {
    float value = bias.at(distance + (int)threadIdx.x - TILE, head, heads.count);
    staged_bias(stage)[threadIdx.x] = value * ptx::reciprocal(heads.scale);
}

// `scores` start at the tile's column `first`.
template <Rows ROWS, int N> INLINE void add_bias(Product<N, 1>& scores, int stage, int first) {
    const float* diagonal = staged_bias(stage) + TILE;
    EACH(block, N / 8) EACH(e, 4) {
        int column = first + product_column(block, e);
        scores.at[block][e] += diagonal[ROWS * (column - product_row<1>(e))];
    }
}

// A warp's part of the table's gradient, summed as the warp meets its keys in steps.
struct BiasGrad {
    // Of the next step's first key, from the warp's first query.
    int distance;
    // The start of the diagonal at `distance - STEP + lane()`, which the next step completes.
    float begun;
    // Of buckets lane() and lane() + WARP.
    float sums[2];

    INLINE void add(const PositionBias& bias, const Product<STEP, 1>& grads) {
        // The padding gives the pairs that a half-warp writes different banks.
        __shared__ Pack<float, 2> pairs[TILE][(STEP + 8) / 2];
        __syncwarp();
        EACH(block, STEP / 8) EACH(half, 2) {
            const float* pair = &grads.at[block][2 * half];
            pairs[product_row<1>(2 * half)][product_column(block, 0) / 2] = {pair[0], pair[1]};
        }
        __syncwarp();
        // Going down from its column and round the edge, a lane meets two diagonals.
        float upper = 0.0f;
        EACH(row, MMA_ROWS) {
            int column = lane() + row;
            float grad = ((const float*)pairs[warp() * MMA_ROWS + row])[column % STEP];
            upper += column < STEP ? grad : 0.0f;
            begun += column < STEP ? 0.0f : grad;
        }
        hand_in(bias);
        begun = upper;
        distance += STEP;
    }

    INLINE void hand_in(const PositionBias& bias) {
        u32 own_bucket = bias.bucket(distance - STEP + lane());
#pragma unroll 4
        for (int from = 0; from < WARP; ++from) {
            u32 bucket = __shfl_sync(ALL_LANES, own_bucket, from);
            float grad = __shfl_sync(ALL_LANES, begun, from);
            EACH(half, 2) sums[half] += bucket == (u32)(lane() + half * WARP) ? grad : 0.0f;
        }
    }

    INLINE void finish(const PositionBias& bias, float factor, float* partial) {
        hand_in(bias);
        u64 part = (u64)own_tile(BY_QUERY) * WARPS + warp();
        EACH(half, 2) bias.store_grad(partial, part, lane() + half * WARP, sums[half] * factor);
    }
};

#endif
