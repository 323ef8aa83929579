// What the three kernels of attention on tensor cores share: the walk over tiles, and the masks.

#if HAS_TENSOR_CORES

template <int D, int M> struct TilePair {
    SharedTile<D> first, second;

    INLINE void start(View of_first, View of_second, int row) {
        start_tile<M>(first, of_first.from(row, 0));
        start_tile<M>(second, of_second.from(row, 0));
    }
};

// There are `lead + 1` of them: `lead` is 1 where the next tiles are copied during the work on the
// present ones, and 0 on a card that is short of shared memory. fused.rs gives their size.
template <int D, int M> INLINE TilePair<D, M>* shared_stages() {
    extern __shared__ __align__(16) char memory[];
    return (TilePair<D, M>*)memory;
}

// A tile that a block meets: its first row, and the head of its queries.
struct Place {
    int first;
    u32 head;

    INLINE Place next(const Share& share) const {
        bool has_more = first + TILE < share.end();
        return has_more ? Place{first + TILE, head} : Place{share.begin(), head + 1};
    }
};

INLINE Place first_place(const Share& share) { return {share.begin(), share.head}; }
template <int M> INLINE int warp_first_row(const Share& share) {
    return share.row + share.own_warp * MMA_ROWS * M;
}

// Calls start(stage, place) to copy each tile that the block meets, and visit(stage, first) once
// it has arrived. With a lead, the caller has started the first. Afterwards no stage is in use.
template <int M, typename Start, typename Visit>
INLINE void walk(const Share& share, int lead, Start start, Visit visit) {
    int stage = 0;
    // The next place is worked out twice, so that no register holds it during the visit.
    for (Place place = first_place(share); place.head < share.end_head; place = place.next(share)) {
        finish_copies();
        Place copied = lead ? place.next(share) : place;
        if (copied.head < share.end_head) start(stage ^ lead, copied);
        if (!lead) finish_copies();
        if (warp_first_row<M>(share) < share.length) visit(stage, place.first);
        stage ^= lead;
    }
    __syncthreads();
}

// Whether any of the warp's rows sees any of the N from `first` on.
template <int N, int M> INLINE bool warp_sees(const Share& share, int first) {
    int own = warp_first_row<M>(share);
    return first + N > own - share.before &&
           first < min(own + MMA_ROWS * M + share.after, share.length);
}

// Sets to minus infinity the scores of the rows, from `first` on, that an own row cannot see.
template <int N, int M> INLINE void hide(Product<N, M>& scores, const Share& share, int first) {
    int own = warp_first_row<M>(share);
    if (share.sees(own + MMA_ROWS * M - 1, first) && share.sees(own, first + N - 1)) return;
    EACH(block, N / 8) EACH(e, 4 * M) {
        if (!share.sees(share.row + product_row<M>(e), first + product_column(block, e)))
            scores.at[block][e] = negative_infinity();
    }
}

INLINE float dropout_scale(const Dropout& dropout) {
    return dropout.origins ? dropout.scale : 1.0f;
}

template <int N, int M>
INLINE void drop_keys(Product<N, M>& values, const Dropout& dropout, const RowMask (&masks)[2 * M],
                      int first) {
    if (!dropout.origins) return;
    EACH(block, N / 8) EACH(e, 4 * M) {
        if (!keeps(dropout, masks[e / 2], first + product_column(block, e)))
            values.at[block][e] = 0.0f;
    }
}

// A100, H100 and B200, whose tensor cores outrun their shared memory, and which have much of it.
// `has_tall_warps` in fused.rs is the same.
#define HAS_TALL_WARPS (__CUDA_ARCH__ == 800 || (__CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1100))

// Twelve warps share a multiprocessor where it has the shared memory for them (A100 and H100), and
// the registers, which a bias, more rows and the largest heads need more of. Else it has eight.
template <int D, int M, bool BIASED>
constexpr int RESIDENT_WARPS =
    (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900) && D < 128 && M == 1 && !BIASED ? 12 : 8;

#define FUSED_KERNEL(D, M, BIASED) \
    extern "C" __global__ void     \
    __launch_bounds__(THREADS / M, (RESIDENT_WARPS<D, M, BIASED>) * M / WARPS)

// Gives DECLARE the end of each kernel's name, its D and M, and whether it has a position bias.
#define EACH_FUSED_VARIANT(DECLARE) \
    DECLARE(32, 32, 1, false)       \
    DECLARE(64, 64, 1, false)       \
    DECLARE(128, 128, 1, false)     \
    DECLARE(biased_64, 64, 1, true)

#endif
