// Products of 16-bit tiles on tensor cores. A tile has TILE rows of D columns, and each warp of a
// block owns 16 of them, which it keeps in registers as the PTX manual lays out mma's fragments.

#define HAS_TENSOR_CORES (PRECISION != F32 && __CUDA_ARCH__ >= 750)
#if HAS_TENSOR_CORES

constexpr int WARP_ROWS = 16;
// The columns of scores that attention's backward pass holds at once.
constexpr int STEP = 32;
static_assert(WARPS * WARP_ROWS == TILE, "the warps share out a tile");

// Rows that are an odd multiple of 16 bytes apart put any eight of them in different banks.
template <int D> struct alignas(16) SharedTile {
    scalar_t rows[TILE][D + WIDE];
};

// A warp's rows of a left factor.
template <int COLUMNS> struct Factor {
    u32 pairs[COLUMNS / 16][4];
};

// A warp's rows of a product. A thread holds `at[block][e]`, whose place these two give.
template <int COLUMNS> struct Product {
    float at[COLUMNS / 8][4];
};
INLINE int product_row(int e) { return warp() * WARP_ROWS + lane() / 4 + e / 2 * 8; }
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
template <int D> INLINE void start_tile(SharedTile<D>& tile, View view) {
    constexpr int PACKS = D / WIDE;
    int column = threadIdx.x % PACKS * WIDE;
    EACH(i, TILE * PACKS / THREADS) {
        int row = threadIdx.x / PACKS + i * (THREADS / PACKS);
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

template <int D> INLINE Factor<D> own_rows(const SharedTile<D>& tile) {
    Factor<D> factor;
    const scalar_t* row = &tile.rows[warp() * WARP_ROWS + lane() % 16][lane() / 16 * 8];
    EACH(k, D / 16) ptx::ldmatrix_x4(factor.pairs[k], row + 16 * k);
    return factor;
}

// The same from global memory. Rows beyond the last repeat it.
template <int D> INLINE Factor<D> own_rows(View view) {
    Factor<D> factor;
    EACH(half, 2) {
        const scalar_t* row = view.from(min(product_row(2 * half), view.rows - 1), 0).first;
        EACH(block, D / 8) {
            factor.pairs[block / 2][block % 2 * 2 + half] =
                *(const u32*)(row + product_column(block, 0));
        }
    }
    return factor;
}

// The dot product of the first or the second of a thread's rows in two factors.
template <int D> INLINE float dot_rows(const Factor<D>& left, const Factor<D>& right, int half) {
    float sum = 0.0f;
    EACH(k, D / 16) EACH(side, 2) EACH(e, 2) {
        int i = 2 * side + half;
        sum += widen_half(left.pairs[k][i], e) * widen_half(right.pairs[k][i], e);
    }
    return across_lanes<ROW_LANES>(sum, Sum());
}

// left · (N rows of `tile` from `first`)ᵀ.
template <int N, int D>
INLINE Product<N> dot_products(const Factor<D>& left, const SharedTile<D>& tile, int first) {
    Product<N> product = {};
    int row = first + lane() % 8 + lane() / 16 * 8, column = lane() / 8 % 2 * 8;
    EACH(k, D / 16) EACH(n, N / 16) {
        u32 right[4];
        ptx::ldmatrix_x4(right, &tile.rows[row + 16 * n][column + 16 * k]);
        mma(product.at[2 * n], left.pairs[k], right[0], right[1]);
        mma(product.at[2 * n + 1], left.pairs[k], right[2], right[3]);
    }
    return product;
}

// sums += weights · (N rows of `tile` from `first`). Two blocks of a product lie in the threads
// just as one of a left factor does.
template <int N, int D>
INLINE void add_weighted_rows(Product<D>& sums, const Product<N>& weights,
                              const SharedTile<D>& tile, int first) {
    int row = first + lane() % 16, column = lane() / 16 * 8;
    EACH(k, N / 16) {
        u32 left[4];
        EACH(i, 4) {
            const float* pair = &weights.at[2 * k + i / 2][i % 2 * 2];
            left[i] = narrow_pair(pair[0], pair[1]);
        }
        EACH(n, D / 16) {
            u32 right[4];
            ptx::ldmatrix_x4_trans(right, &tile.rows[row + 16 * k][column + 16 * n]);
            mma(sums.at[2 * n], left, right[0], right[1]);
            mma(sums.at[2 * n + 1], left, right[2], right[3]);
        }
    }
}

// Writes a warp's rows, a thread's two times its `factors`, to the first rows of `to`. They pass
// through `tile`, which no warp may still be reading, to leave 16 bytes at a time.
template <int D>
INLINE void store_rows(const Product<D>& product, const float (&factors)[2], SharedTile<D>& tile,
                       View to) {
    EACH(block, D / 8) EACH(half, 2) {
        const float* pair = &product.at[block][2 * half];
        *(u32*)&tile.rows[product_row(2 * half)][product_column(block, 0)] =
            narrow_pair(pair[0] * factors[half], pair[1] * factors[half]);
    }
    __syncwarp();
    constexpr int PACKS = D / WIDE;
    int column = lane() % PACKS * WIDE;
    EACH(i, WARP_ROWS * PACKS / WARP) {
        int row = warp() * WARP_ROWS + lane() / PACKS + i * (WARP / PACKS);
        if (row >= to.rows) return;
        scalar_t* place = to.writable() + (row * (u32)to.stride + column);
        *(Pack<scalar_t, WIDE>*)place = pack_at<WIDE>(&tile.rows[row][column]);
    }
}

#endif
