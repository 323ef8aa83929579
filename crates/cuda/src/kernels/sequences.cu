// How both kinds of attention share out their work. A block owns one tile of rows of one sequence,
// for one head, on a grid of [tiles, heads]. It meets only the rows that the mask lets it see.

constexpr int TILE = 64;  // `Sequences::TILE`.

struct Sequences {
    // Three words each: the sequence's first row and length, and the tile's first row within it.
    const u32* tiles;
    u32 rows;
    // How many keys a query sees before itself, and after.
    int behind, ahead;
};

struct Heads {
    // [rows, 2, size / 2], or null.
    const float* rotary;
    // Of queries, and of keys and values.
    u32 count, shared;
    int size;
    float scale;
};

// What a block's own rows are, as the way in which `key - query` changes along one.
enum Rows { BY_QUERY = 1, BY_KEY = -1 };

// Blocks that start together take the heads of one tile, and so between them read whole rows.
INLINE u32 block_number() { return blockIdx.y * gridDim.x + blockIdx.x; }
INLINE u32 own_head() { return block_number() % gridDim.y; }

// Under a causal mask the last queries and the first keys have the most work, so they start first.
INLINE u32 own_tile(Rows rows) {
    u32 number = block_number() / gridDim.y;
    return rows == BY_QUERY ? gridDim.x - 1 - number : number;
}

// Part of a matrix in global memory.
struct View {
    const scalar_t* first;
    u64 stride;
    int rows, columns;

    INLINE View from(int row, int column) const {
        return {first + row * stride + column, stride, rows - row, columns - column};
    }

    // For a view of one of the kernel's outputs.
    INLINE scalar_t* writable() const { return const_cast<scalar_t*>(first); }
};

// The compiler knows that a shuffle's result is the same in all lanes, and keeps what follows from
// it in the warp's uniform registers, which leaves a thread's own for the tiles.
INLINE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// A block's share of the work. Rows are counted from the start of its sequence.
struct Share {
    u32 start, all_rows;
    int length;
    int row;            // The tile's first.
    int before, after;  // How far an own row sees.
    int own_warp;
    int head_size;
    u32 heads, shared_heads;
    u32 key_head;
    u32 head, end_head;  // Of queries. A block of keys meets all that share it.

    Share() = default;

    INLINE Share(const Sequences& sequences, const Heads& shape, int size, Rows rows) {
        const u32* tile = sequences.tiles + 3 * (u64)own_tile(rows);
        start = uniform(tile[0]);
        length = uniform(tile[1]);
        row = uniform(tile[2]);
        own_warp = uniform(warp());
        all_rows = sequences.rows;
        before = rows == BY_QUERY ? sequences.behind : sequences.ahead;
        after = rows == BY_QUERY ? sequences.ahead : sequences.behind;
        head_size = size;
        heads = shape.count;
        shared_heads = shape.shared;
        u32 group = heads / shared_heads;
        key_head = rows == BY_QUERY ? own_head() / group : own_head();
        head = rows == BY_QUERY ? own_head() : own_head() * group;
        end_head = head + (rows == BY_QUERY ? 1 : group);
    }

    // One head of the sequence in a matrix of [rows, count, head_size].
    INLINE View view(const scalar_t* matrix, u32 index, u32 count) const {
        u32 stride = count * head_size;
        return {matrix + ((u64)start * stride + index * head_size), stride, length, head_size};
    }

    INLINE View queries(const scalar_t* qkv, u32 index) const {
        return view(qkv, index, heads + 2 * shared_heads);
    }
    INLINE View keys(const scalar_t* qkv) const { return queries(qkv, heads + key_head); }
    INLINE View values(const scalar_t* qkv) const {
        return queries(qkv, heads + shared_heads + key_head);
    }
    INLINE View outputs(const scalar_t* matrix, u32 index) const {
        return view(matrix, index, heads);
    }

    // A query's place in an array of [heads, rows].
    INLINE u64 statistic(u32 index, int query) const {
        return (u64)index * all_rows + start + query;
    }

    // The rows that the tile meets. Each own row sees one of the first TILE of them, so a running
    // softmax has a finite maximum from then on.
    INLINE int begin() const { return max(row - before, 0); }
    INLINE int end() const { return min(row + TILE + after, length); }

    INLINE bool sees(int own, int other) const {
        return other >= own - before && other < min(own + after + 1, length);
    }

    // Rows beyond the sequence are computed and not stored; they read its last row's numbers.
    INLINE int clamped(int index) const { return min(index, length - 1); }

    INLINE RowMask mask(const Dropout& dropout, u32 index, int query) const {
        return row_mask(dropout, start + clamped(query), index);
    }
};

// `PositionBias` of position_bias.rs. Without one, `table` is null.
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
    INLINE float at(int distance, u32 head, u32 heads) const {
        if (!table) return 0.0f;
        return table[min(bucket(distance), table_rows - 1) * heads + head];
    }

    INLINE void check(u32* fault) const {
        if (!table || block_number() + blockIdx.z != 0) return;
        for (int entry = threadIdx.x; entry <= 2 * reach; entry += blockDim.x)
            if (buckets[entry] >= table_rows) *fault = 1;
    }

    // A block of queries leaves part of the table's gradient in `partial`: [parts, buckets, heads].
    INLINE void store_grad(float* partial, u64 part, u32 bucket, float grad) const {
        if (bucket >= table_rows) return;
        partial[(part * table_rows + bucket) * gridDim.y + own_head()] = grad;
    }
};

#define ATTENTION_PARAMETERS \
    const scalar_t *qkv, Sequences sequences, Heads heads, Dropout dropout, PositionBias bias
#define ATTENTION_ARGUMENTS qkv, sequences, heads, dropout, bias
