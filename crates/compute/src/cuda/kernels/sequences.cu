// How both kinds of attention share out their work. Block (x, y) takes one tile of rows of one
// sequence, for head y.

constexpr int TILE = 64;  // As in attention.rs.

struct Sequences {
    const u32* starts;
    u32 tiles_each, rows;
    bool causal;
};

// Part of a matrix in global memory.
struct View {
    const real* first;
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
        u32 sequence = blockIdx.x / sequences.tiles_each;
        start = sequences.starts[sequence];
        length = sequences.starts[sequence + 1] - start;
        row = blockIdx.x % sequences.tiles_each * TILE;
        head_size = size;
        causal = sequences.causal;
        width = (u64)gridDim.y * size;
        statistics = (u64)blockIdx.y * sequences.rows + start;
    }

    // Where this sequence and head start in part `part` of [rows, parts, heads, head_size].
    INLINE u64 offset(int part, int parts) const {
        return (start * parts + part) * width + (u64)blockIdx.y * head_size;
    }

    INLINE View view(const real* matrix, int part, int parts) const {
        return {matrix + offset(part, parts), parts * width, length, head_size};
    }

    // Where the block's tile starts.
    INLINE real* own(real* matrix, int part, int parts) const {
        return matrix + offset(part, parts) + row * (parts * width);
    }

    // How many keys a query sees.
    INLINE int seen_by(int query) const { return causal ? min(query + 1, length) : length; }

    // Rows beyond the sequence are computed and not stored; they read its last row's numbers.
    INLINE int clamped(int index) const { return min(index, length - 1); }

    INLINE RowMask mask(const Dropout& dropout, int query) const {
        return row_mask(dropout, start + clamped(query), blockIdx.y);
    }
};
