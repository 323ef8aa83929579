// Adding rows to a table, in parallel and in a fixed order however often an index repeats. The
// rows are sorted by index and cut into pieces of equal length, and a warp sums each piece.

// As in scatter.rs: the rows that are sorted together at first, and the rows of a piece.
constexpr u32 RUN = 1024;
constexpr u32 PIECE = 64;

// A row's index, and below it the row's number, so that no two keys are equal.
INLINE u64 key_of(const u32* indices, u32 row) { return (u64)indices[row] << 32 | row; }
INLINE u32 index_of(u64 key) { return key >> 32; }

// How many of `count` rising keys are less than `key`.
INLINE u32 keys_below(const u64* keys, u32 count, u64 key) {
    u32 low = 0;
    while (low < count) {
        u32 middle = (low + count) / 2;
        if (keys[middle] < key) low = middle + 1;
        else count = middle;
    }
    return low;
}

// A key's place in its run is the number of smaller ones.
KERNEL sort_runs(const u32* __restrict__ indices, u64* __restrict__ runs, u32 rows) {
    __shared__ u64 keys[RUN];
    u32 first = blockIdx.x * THREADS / RUN * RUN, count = min(RUN, rows - first);
    for (u32 at = threadIdx.x; at < count; at += THREADS) keys[at] = key_of(indices, first + at);
    __syncthreads();
    if (first_element() >= rows) return;
    u64 key = keys[first_element() - first];
    u32 place = 0;
#pragma unroll 8
    for (u32 at = 0; at < count; ++at) place += keys[at] < key;
    runs[first + place] = key;
}

// The lanes that share out the runs in which one key is looked up. As in scatter.rs.
constexpr int SEARCHERS = 8;

KERNEL merge_runs(const u64* __restrict__ runs, u64* __restrict__ sorted, u32 rows) {
    u32 at = first_element() / SEARCHERS, searcher = lane() % SEARCHERS, place = 0;
    u64 key = runs[min(at, rows - 1)];
    for (u32 first = searcher * RUN; first < rows; first += SEARCHERS * RUN)
        place += keys_below(runs + first, min(RUN, rows - first), key);
    place = across_lanes<SEARCHERS>(place, Sum());
    if (at < rows && searcher == 0) sorted[place] = key;
}

// A table of `float` or of `scalar_t`.
struct Table {
    void* values;
    u32 rows, width;
    bool holds_floats;
    // The row that nothing is added to. Without one, it is beyond the table.
    u32 padding;

    template <int N> INLINE void add_to(u32 index, int column, float (&sums)[N]) const {
        if (index >= rows || index == padding) return;
        u64 at = (u64)index * width + column;
        holds_floats ? add((float*)values + at, sums) : add((scalar_t*)values + at, sums);
        holds_floats ? store((float*)values + at, sums) : store((scalar_t*)values + at, sums);
    }
};

// Whether a piece starts with the index that the one before it ends with.
INLINE bool continues(const u64* sorted, u32 piece) {
    return piece > 0 && index_of(sorted[piece * PIECE - 1]) == index_of(sorted[piece * PIECE]);
}

// A warp's piece and a lane's columns, in both of the kernels below.
INLINE u32 own_piece() { return warp_row(); }
template <int N> INLINE u32 own_column() { return (blockIdx.y * WARP + lane()) * N; }

// The rows that a warp of each kernel asks for at once. As in sums.cu, those beyond the last repeat
// it, so that no branch comes between the loads.
constexpr int ROWS_OF_A_PIECE_AT_ONCE = 4, CARRIED_AT_ONCE = 16;

template <int N>
INLINE void sum_piece(const scalar_t* input, const u64* sorted, u32 rows, Table table,
                      float* carried) {
    u32 piece = own_piece(), column = own_column<N>(), end = min(rows, (piece + 1) * PIECE);
    if (column >= table.width) return;
    bool carries = continues(sorted, piece);
    float sums[N] = {};
    constexpr int BATCH = ROWS_OF_A_PIECE_AT_ONCE;
#pragma unroll 1
    for (u32 first = piece * PIECE; first < end; first += BATCH) {
        u64 keys[BATCH + 1];
        Pack<scalar_t, N> terms[BATCH];
        EACH(turn, BATCH + 1) keys[turn] = sorted[min(first + turn, end - 1)];
        EACH(turn, BATCH) {
            terms[turn] = pack_at<N>(input + (u64)(u32)keys[turn] * table.width + column);
        }
        EACH(turn, BATCH) {
            u32 at = first + turn, index = index_of(keys[turn]);
            EACH(i, N) sums[i] += terms[turn][i];
            bool ends = at + 1 == end || index_of(keys[turn + 1]) != index;
            if (!ends) continue;
            if (carries) store(carried + (u64)piece * table.width + column, sums);
            else table.add_to(index, column, sums);
            carries = false;
            EACH(i, N) sums[i] = 0.0f;
        }
    }
}

// Only the piece in which an index begins adds to the table. The later ones leave their sums in
// `carried`, a row for each piece. Without a bound, it spills on Blackwell in f32.
RESIDENT_KERNEL(6)
scatter_pieces(const scalar_t* __restrict__ input, const u64* __restrict__ sorted, u32 rows,
               Table table, float* __restrict__ carried, bool wide, u32* fault) {
    if (own_piece() * PIECE >= rows) return;
    if (first_element() + blockIdx.y == 0 && index_of(sorted[rows - 1]) >= table.rows) *fault = 1;
    IN_PACKS(wide, sum_piece, input, sorted, rows, table, carried);
}

// The first piece that carries an index adds what all of them carry.
KERNEL scatter_carried(const u64* __restrict__ sorted, u32 rows, Table table,
                       const float* __restrict__ carried) {
    u32 piece = own_piece(), column = own_column<1>();
    if (piece * PIECE >= rows || column >= table.width || !continues(sorted, piece)) return;
    u32 index = index_of(sorted[piece * PIECE]);
    if (continues(sorted, piece - 1) && index_of(sorted[(piece - 1) * PIECE]) == index) return;
    u32 end = (keys_below(sorted, rows, (u64)index << 32 | 0xffffffffu) + PIECE - 1) / PIECE;
    float sum[1] = {};
#pragma unroll 1
    for (u32 first = piece; first < end; first += CARRIED_AT_ONCE) {
        float terms[CARRIED_AT_ONCE];
        EACH(i, CARRIED_AT_ONCE) {
            terms[i] = carried[(u64)min(first + i, end - 1) * table.width + column];
        }
        EACH(i, CARRIED_AT_ONCE) sum[0] += first + i < end ? terms[i] : 0.0f;
    }
    table.add_to(index, column, sum);
}
