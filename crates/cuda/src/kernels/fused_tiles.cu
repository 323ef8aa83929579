// What the three kernels of attention on tensor cores share: the walk over tiles, and the masks.

#if HAS_TENSOR_CORES

template <int D> struct TilePair {
    SharedTile<D> first, second;

    INLINE void start(View of_first, View of_second, int row) {
        start_tile(first, of_first.from(row, 0));
        start_tile(second, of_second.from(row, 0));
    }
};

// There are `lead + 1` of them: `lead` is 1 where the next tiles are copied during the work on the
// present ones, and 0 on a card that is short of shared memory. fused.rs gives their size.
template <int D> INLINE TilePair<D>* shared_stages() {
    extern __shared__ __align__(16) char memory[];
    return (TilePair<D>*)memory;
}

// A tile that a block meets: its first row, and the head of its queries.
struct Place {
    int first;
    u32 head;
};

INLINE Place first_place(const Share& share) { return {share.begin(), share.head}; }
INLINE int warp_first_row(const Share& share) { return share.row + warp() * WARP_ROWS; }

// Calls start(stage, place) to copy each tile that the block meets, and visit(stage, first) once
// it has arrived. With a lead, the caller has started the first. Afterwards no stage is in use.
template <typename Start, typename Visit>
INLINE void walk(const Share& share, int lead, Start start, Visit visit) {
    Place place = first_place(share);
    for (int stage = 0; place.head < share.end_head; stage ^= lead) {
        Place next = {place.first + TILE, place.head};
        if (next.first >= share.end()) next = {share.begin(), place.head + 1};
        Place copied = lead ? next : place;
        finish_copies();
        if (copied.head < share.end_head) start(stage ^ lead, copied);
        if (!lead) finish_copies();
        if (warp_first_row(share) < share.length) visit(stage, place.first);
        place = next;
    }
    __syncthreads();
}

// Whether any of the warp's rows sees any of the N from `first` on.
template <int N> INLINE bool warp_sees(const Share& share, int first) {
    int own = warp_first_row(share);
    return first + N > own - share.before &&
           first < min(own + WARP_ROWS + share.after, share.length);
}

// Sets to minus infinity the scores of the rows, from `first` on, that an own row cannot see.
template <int N> INLINE void hide(Product<N>& scores, const Share& share, int first) {
    int own = warp_first_row(share);
    if (share.sees(own + WARP_ROWS - 1, first) && share.sees(own, first + N - 1)) return;
    EACH(block, N / 8) EACH(e, 4) {
        if (!share.sees(share.row + product_row(e), first + product_column(block, e)))
            scores.at[block][e] = negative_infinity();
    }
}

INLINE float dropout_scale(const Dropout& dropout) {
    return dropout.origins ? dropout.scale : 1.0f;
}

template <int N>
INLINE void drop_keys(Product<N>& values, const Dropout& dropout, const RowMask (&masks)[2],
                      int first) {
    if (!dropout.origins) return;
    EACH(block, N / 8) EACH(e, 4) {
        if (!keeps(dropout, masks[e / 2], first + product_column(block, e)))
            values.at[block][e] = 0.0f;
    }
}

// Three blocks share a multiprocessor where it has the shared memory for them (A100 and H100), and
// the registers, which a bias and the largest heads need more of.
#define FUSED_KERNEL(D, BIASED) \
    RESIDENT_KERNEL((__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900) && D < 128 && !BIASED ? 3 : 2)

// Gives DECLARE the end of each kernel's name, its head size, and whether it has a position bias.
#define EACH_FUSED_VARIANT(DECLARE) \
    DECLARE(32, 32, false)          \
    DECLARE(64, 64, false)          \
    DECLARE(128, 128, false)        \
    DECLARE(biased_64, 64, true)

#endif
