// How both kinds of attention share out their work. A block takes one tile of rows of one sequence
// for one head, on a grid of [tiles, heads].

constexpr int TILE = 64;  // As in attention.rs.

// Blocks that start together take the heads of one tile, and so between them read whole rows.
INLINE u32 block_number() { return blockIdx.y * gridDim.x + blockIdx.x; }
INLINE u32 own_head() { return block_number() % gridDim.y; }
INLINE u32 own_tile() { return block_number() / gridDim.y; }

struct Sequences {
    const u32* starts;
    u32 tiles_each, rows;
    bool causal;
};

// Part of a matrix in global memory.
struct View {
    const scalar_t* first;
    u64 stride;
    int rows, columns;

    INLINE View from(int row, int column) const {
        return {first + row * stride + column, stride, rows - row, columns - column};
    }
};

// A block's share of the work.
struct Share {
    u64 start;   // The sequence's first row.
    int length;  // The sequence's rows.
    int row;     // The tile's first, within the sequence.
    int head_size;
    bool causal;
    u64 width;       // Of all heads together.
    u64 statistics;  // The sequence's place in an array of [heads, rows].

    INLINE Share(const Sequences& sequences, int size) {
        u32 sequence = own_tile() / sequences.tiles_each;
        start = sequences.starts[sequence];
        length = sequences.starts[sequence + 1] - start;
        row = own_tile() % sequences.tiles_each * TILE;
        head_size = size;
        causal = sequences.causal;
        width = (u64)gridDim.y * size;
        statistics = (u64)own_head() * sequences.rows + start;
    }

    // Where this sequence and head start in part `part` of [rows, parts, heads, head_size].
    INLINE u64 offset(int part, int parts) const {
        return (start * parts + part) * width + (u64)own_head() * head_size;
    }

    INLINE View view(const scalar_t* matrix, int part, int parts) const {
        return {matrix + offset(part, parts), parts * width, length, head_size};
    }

    // Where the block's tile starts.
    INLINE scalar_t* own(scalar_t* matrix, int part, int parts) const {
        return matrix + offset(part, parts) + row * (parts * width);
    }

    // How many keys a query sees.
    INLINE int seen_by(int query) const { return causal ? min(query + 1, length) : length; }

    // Rows beyond the sequence are computed and not stored; they read its last row's numbers.
    INLINE int clamped(int index) const { return min(index, length - 1); }

    INLINE RowMask mask(const Dropout& dropout, int query) const {
        return row_mask(dropout, start + clamped(query), own_head());
    }
};

// `PositionBias` of ops.rs. Without one, `table` is null.
struct PositionBias {
    const float* table;
    const u32* buckets;
    int reach;
    u32 table_rows;

    // `distance` is the key's place less the query's.
    INLINE u32 bucket(int distance) const {
        return buckets[min(max(distance, -reach), reach) + reach];
    }

    // A bucket beyond the table reads the last row; `check` reports it.
    INLINE float at(int distance) const {
        if (!table) return 0.0f;
        return table[min(bucket(distance), table_rows - 1) * gridDim.y + own_head()];
    }

    INLINE void check(u32* fault) const {
        if (!table || own_tile() + own_head() + blockIdx.z != 0) return;
        for (int entry = threadIdx.x; entry <= 2 * reach; entry += blockDim.x)
            if (buckets[entry] >= table_rows) *fault = 1;
    }

    // Leaves part of the table's gradient in `partial`: [parts, buckets, heads].
    INLINE void store_grad(float* partial, u64 part, u32 bucket, float grad) const {
        if (bucket >= table_rows) return;
        partial[(part * table_rows + bucket) * gridDim.y + own_head()] = grad;
    }
};
