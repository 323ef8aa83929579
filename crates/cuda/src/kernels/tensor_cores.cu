// Products of 16-bit tiles on tensor cores. A tile has TILE rows of D columns, and each warp of a
// block owns 16 · M of them, which it keeps in registers as the PTX manual lays out mma's fragments.
// With an M of 2 a block has half the warps, and what they read from shared memory serves twice.

#define HAS_TENSOR_CORES (PRECISION != F32 && __CUDA_ARCH__ >= 750)
#if HAS_TENSOR_CORES

constexpr int MMA_ROWS = 16;
// The columns of scores that attention's backward pass holds at once.
constexpr int STEP = 32;
static_assert(WARPS * MMA_ROWS == TILE, "the warps share out a tile");

// Rows that are an odd multiple of 16 bytes apart put any eight of them in different banks.
template <int D> struct alignas(16) SharedTile {
    scalar_t rows[TILE][D + WIDE];
};

// A warp's rows of a left factor.
template <int COLUMNS, int M> struct Factor {
    u32 pairs[M][COLUMNS / 16][4];
};

template <int M> INLINE int first_own_row() { return warp() * MMA_ROWS * M; }

// A warp's rows of a product. A thread holds `at[block][e]`, whose place these two give. It has a
// share of 2M rows, which are counted as `held`, e / 2.
template <int COLUMNS, int M> struct Product {
    float at[COLUMNS / 8][4 * M];
};
template <int M> INLINE int product_row(int e) {
    return first_own_row<M>() + lane() / 4 + e / 2 * 8;
}
INLINE int product_column(int block, int e) { return block * 8 + lane() % 4 * 2 + e % 2; }
// The lanes that hold a row between them.
constexpr int ROW_LANES = 4;

// Starts to copy 16 bytes, or to write zeros. `from` is a valid address either way.
INLINE void start_copy(void* to, const void* from, bool present) {
#if __CUDA_ARCH__ >= 800
    ptx::cp_async_16(to, from, present ? 16 : 0);
#else
    *(Pack<scalar_t, WIDE>*)to =
        present ? pack_at<WIDE>((const scalar_t*)from) : Pack<scalar_t, WIDE>{};
#endif
}

// After this, every copy that the block has started can be read, and every earlier read is over.
INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    ptx::cp_async_wait_all();
#endif
    __syncthreads();
}

// Starts to copy the first rows of `view`, which has at least one, with zeros after its last.
template <int M, int D> INLINE void start_tile(SharedTile<D>& tile, View view) {
    constexpr int PACKS = D / WIDE, ROWS_AT_ONCE = THREADS / M / PACKS;
    int column = threadIdx.x % PACKS * WIDE, first = threadIdx.x / PACKS;
    // Most tiles are whole, and their addresses take fewer instructions.
    if (view.rows >= TILE) {
        const scalar_t* from = view.first + (first * (u32)view.stride + column);
        EACH(i, TILE / ROWS_AT_ONCE) {
            start_copy(&tile.rows[first + i * ROWS_AT_ONCE][column], from, true);
            from += ROWS_AT_ONCE * view.stride;
        }
        return;
    }
#pragma unroll 1
    for (int row = first; row < TILE; row += ROWS_AT_ONCE) {
        u32 offset = min(row, view.rows - 1) * (u32)view.stride + column;
        start_copy(&tile.rows[row][column], view.first + offset, row < view.rows);
    }
}

INLINE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if PRECISION == BF16
    ptx::mma_m16n8k16_bf16(sums, a, b0, b1);
#elif __CUDA_ARCH__ >= 800
    ptx::mma_m16n8k16_f16(sums, a, b0, b1);
#else
    ptx::mma_m16n8k8_f16(sums, a[0], a[1], b0);
    ptx::mma_m16n8k8_f16(sums, a[2], a[3], b1);
#endif
}

template <int M, int D> INLINE Factor<D, M> own_rows(const SharedTile<D>& tile) {
    Factor<D, M> factor;
    int row = first_own_row<M>() + lane() % 16, column = lane() / 16 * 8;
    EACH(m, M) EACH(k, D / 16)
        ptx::ldmatrix_x4(factor.pairs[m][k], &tile.rows[row + MMA_ROWS * m][column + 16 * k]);
    return factor;
}

// The same from global memory. Rows beyond the last repeat it.
template <int M, int D> INLINE Factor<D, M> own_rows(View view) {
    Factor<D, M> factor;
    EACH(held, 2 * M) {
        const scalar_t* row = view.from(min(product_row<M>(2 * held), view.rows - 1), 0).first;
        EACH(block, D / 8) {
            factor.pairs[held / 2][block / 2][block % 2 * 2 + held % 2] =
                *(const u32*)(row + product_column(block, 0));
        }
    }
    return factor;
}

// The dot product of the same one of a thread's rows in two factors.
template <int D, int M>
INLINE float dot_rows(const Factor<D, M>& left, const Factor<D, M>& right, int held) {
    float sum = 0.0f;
    EACH(k, D / 16) EACH(side, 2) EACH(e, 2) {
        int m = held / 2, i = 2 * side + held % 2;
        sum += widen_half(left.pairs[m][k][i], e) * widen_half(right.pairs[m][k][i], e);
    }
    return across_lanes<ROW_LANES>(sum, Sum());
}

// Adds `left` times the 16 columns that one ldmatrix gave to blocks 2n and 2n + 1 of a product's
// m-th 16 rows.
template <int N, int M>
INLINE void mma_pair(Product<N, M>& sums, int m, int n, const u32 (&left)[4],
                     const u32 (&right)[4]) {
    EACH(side, 2) {
        auto& four = *(float(*)[4])&sums.at[2 * n + side][4 * m];
        mma(four, left, right[2 * side], right[2 * side + 1]);
    }
}

// left · (N rows of `tile` from `first`)ᵀ.
template <int N, int D, int M>
INLINE Product<N, M> dot_products(const Factor<D, M>& left, const SharedTile<D>& tile, int first) {
    Product<N, M> product = {};
    int row = first + lane() % 8 + lane() / 16 * 8, column = lane() / 8 % 2 * 8;
    EACH(k, D / 16) EACH(n, N / 16) {
        u32 right[4];
        ptx::ldmatrix_x4(right, &tile.rows[row + 16 * n][column + 16 * k]);
        EACH(m, M) mma_pair(product, m, n, left.pairs[m][k], right);
    }
    return product;
}

// sums += weights · (N rows of `tile` from `first`). Two blocks of a product lie in the threads
// just as one of a left factor does.
template <int N, int D, int M>
INLINE void add_weighted_rows(Product<D, M>& sums, const Product<N, M>& weights,
                              const SharedTile<D>& tile, int first) {
    int row = first + lane() % 16, column = lane() / 16 * 8;
    EACH(k, N / 16) {
        u32 left[M][4];
        EACH(m, M) EACH(i, 4) {
            const float* pair = &weights.at[2 * k + i / 2][4 * m + i % 2 * 2];
            left[m][i] = narrow_pair(pair[0], pair[1]);
        }
        EACH(n, D / 16) {
            u32 right[4];
            ptx::ldmatrix_x4_trans(right, &tile.rows[row + 16 * k][column + 16 * n]);
            EACH(m, M) mma_pair(sums, m, n, left[m], right);
        }
    }
}

// Writes a warp's rows, each of a thread's times factor(held), to the first rows of `to`. They pass
// through `tile`, which no warp may still be reading, to leave 16 bytes at a time. It keeps them,
// with zeros after the last.
template <int D, int M, typename Scale>
INLINE void store_rows(const Product<D, M>& product, Scale factor, SharedTile<D>& tile, View to) {
    EACH(block, D / 8) EACH(held, 2 * M) {
        const float* pair = &product.at[block][2 * held];
        int row = product_row<M>(2 * held);
        *(u32*)&tile.rows[row][product_column(block, 0)] =
            row < to.rows ? narrow_pair(pair[0] * factor(held), pair[1] * factor(held)) : 0;
    }
    __syncwarp();
    constexpr int PACKS = D / WIDE;
    int column = lane() % PACKS * WIDE;
    EACH(i, MMA_ROWS * M * PACKS / WARP) {
        int row = first_own_row<M>() + lane() / PACKS + i * (WARP / PACKS);
        if (row >= to.rows) return;
        scalar_t* place = to.writable() + (row * (u32)to.stride + column);
        *(Pack<scalar_t, WIDE>*)place = pack_at<WIDE>(&tile.rows[row][column]);
    }
}

// The sums of the columns of a tile that the block has just stored, as a product with ones.
template <int M, int D> INLINE void store_column_sums(const SharedTile<D>& tile, float* sums) {
    __syncthreads();
    u32 one = narrow_pair(1.0f, 1.0f), ones[4] = {one, one, one, one};
    for (int column = 16 * warp(); column < D; column += 16 * (WARPS / M)) {
        Product<16, 1> product = {};
        EACH(k, TILE / 16) {
            u32 right[4];
            const scalar_t* row = tile.rows[lane() % 16 + 16 * k];
            ptx::ldmatrix_x4_trans(right, row + column + lane() / 16 * 8);
            mma_pair(product, 0, 0, ones, right);
        }
        if (lane() >= ROW_LANES) continue;
        EACH(block, 2) EACH(e, 2) sums[column + product_column(block, e)] = product.at[block][e];
    }
}

#endif
