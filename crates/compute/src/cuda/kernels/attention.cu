// Attention in tiles, with a running softmax, so that no matrix of scores is ever stored.
//
// Block (x, y, z) writes one tile of rows of one sequence, for head y and the z-th tile of the
// head's columns. Its threads form a square, and each holds a patch of every tile in registers.

constexpr int TILE = 64;  // As in attention.rs.
constexpr int SIDE = 16;
constexpr int PATCH = TILE / SIDE;

#define TILE_KERNEL extern "C" __global__ void __launch_bounds__(SIDE * SIDE)
#define EACH(i) _Pragma("unroll") for (int i = 0; i < PATCH; ++i)

typedef float Patch[PATCH][PATCH];
// The odd length spreads a column over the banks of shared memory.
typedef float Tile[TILE][TILE + 1];

struct Tiles {
    Tile left, right;
};

INLINE int patch_row(int i) { return threadIdx.x / SIDE + SIDE * i; }
INLINE int patch_column(int j) { return threadIdx.x % SIDE + SIDE * j; }

// Part of a matrix in global memory.
struct View {
    const float* first;
    u64 stride;
    int rows, columns;

    INLINE View from(int row, int column) const {
        return {first + row * stride + column, stride, rows - row, columns - column};
    }
};

// Copies the top left of `view`, with zeros beyond its edges.
INLINE void load(Tile& tile, View view) {
    int column = threadIdx.x % TILE;
    for (int row = threadIdx.x / TILE; row < TILE; row += SIDE * SIDE / TILE) {
        bool inside = row < view.rows && column < view.columns;
        tile[row][column] = inside ? view.first[row * view.stride + column] : 0.0f;
    }
}

// products += left · rightᵀ, for the first tile of rows of each.
INLINE void add_dot_products(Patch& products, View left, View right, Tiles& tiles) {
    for (int start = 0; start < left.columns; start += TILE) {
        __syncthreads();
        load(tiles.left, left.from(0, start));
        load(tiles.right, right.from(0, start));
        __syncthreads();
        int depth = min(TILE, left.columns - start);
        for (int k = 0; k < depth; ++k) {
            EACH(i) EACH(j) {
                products[i][j] += tiles.left[patch_row(i)][k] * tiles.right[patch_column(j)][k];
            }
        }
    }
}

// sums += weights · the top left tile of `values`.
INLINE void add_weighted_rows(Patch& sums, const Patch& weights, View values, Tiles& tiles) {
    __syncthreads();
    EACH(i) EACH(j) tiles.left[patch_row(i)][patch_column(j)] = weights[i][j];
    load(tiles.right, values);
    __syncthreads();
    int depth = min(TILE, values.rows);
    for (int k = 0; k < depth; ++k) {
        EACH(i) EACH(j) sums[i][j] += tiles.left[patch_row(i)][k] * tiles.right[k][patch_column(j)];
    }
}

// A block's share of the work.
struct Share {
    u64 start;        // The sequence's first row.
    int length;       // The sequence's rows.
    int row, column;  // The tile's corner, within the sequence and the head.
    int head_size;
    u64 width;       // Of all heads together.
    u64 statistics;  // The sequence's place in an array of [heads, rows].

    INLINE Share(const u32* starts, u32 tiles_per_sequence, u64 rows, int size) {
        u32 sequence = blockIdx.x / tiles_per_sequence;
        start = starts[sequence];
        length = starts[sequence + 1] - starts[sequence];
        row = blockIdx.x % tiles_per_sequence * TILE;
        column = blockIdx.z * TILE;
        head_size = size;
        width = (u64)gridDim.y * size;
        statistics = blockIdx.y * rows + start;
    }

    // Where this sequence and head start in part `part` of [rows, parts, heads, head_size].
    INLINE u64 offset(int part, int parts) const {
        return (start * parts + part) * width + (u64)blockIdx.y * head_size;
    }

    INLINE View view(const float* matrix, int part, int parts) const {
        return {matrix + offset(part, parts), parts * width, length, head_size};
    }

    INLINE void store(const Patch& patch, float* matrix, int part, int parts) const {
        matrix += offset(part, parts);
        EACH(i) EACH(j) {
            int r = row + patch_row(i), c = column + patch_column(j);
            if (r < length && c < head_size) matrix[r * (parts * width) + c] = patch[i][j];
        }
    }

    // Rows beyond the sequence are computed and not stored; they read its last row's numbers.
    INLINE int clamped(int index) const { return min(index, length - 1); }

    INLINE u64 mask(const Dropout& dropout, int query) const {
        return row_mask(dropout, start + clamped(query), blockIdx.y);
    }
};

TILE_KERNEL attention(const float* qkv, const u32* starts, u32 tiles_per_sequence, u64 rows,
                      int head_size, float scale, Dropout dropout, float* log_sum_exp,
                      float* output) {
    __shared__ Tiles tiles;
    Share share(starts, tiles_per_sequence, rows, head_size);
    if (share.row >= share.length) return;
    View queries = share.view(qkv, 0, 3).from(share.row, 0);
    View keys = share.view(qkv, 1, 3), values = share.view(qkv, 2, 3);

    Patch mixed = {};
    float largest[PATCH], total[PATCH] = {};
    EACH(i) largest[i] = negative_infinity();
    for (int first = 0; first < share.length; first += TILE) {
        Patch scores = {};
        add_dot_products(scores, queries, keys.from(first, 0), tiles);
        EACH(i) {
            float peak = largest[i], sum = 0.0f;
            EACH(j) {
                bool inside = first + patch_column(j) < share.length;
                scores[i][j] = inside ? scores[i][j] * scale : negative_infinity();
                peak = fmaxf(peak, scores[i][j]);
            }
            peak = across_lanes<SIDE>(peak, Largest());
            float shrink = expf(largest[i] - peak);
            u64 mask = share.mask(dropout, share.row + patch_row(i));
            EACH(j) {
                float weight = expf(scores[i][j] - peak);
                sum += weight;
                scores[i][j] = weight * kept(dropout, mask, first + patch_column(j));
                mixed[i][j] *= shrink;
            }
            total[i] = total[i] * shrink + sum;
            largest[i] = peak;
        }
        add_weighted_rows(mixed, scores, values.from(first, share.column), tiles);
    }
    EACH(i) {
        float sum = across_lanes<SIDE>(total[i], Sum());
        EACH(j) mixed[i][j] /= sum;
        int query = share.row + patch_row(i);
        if (query < share.length && share.column + patch_column(0) == 0)
            log_sum_exp[share.statistics + query] = largest[i] + logf(sum);
    }
    share.store(mixed, output, 0, 1);
}

// The mean gradient of each query's probabilities, which is output · output_grad: [heads, rows].
KERNEL attention_mean_grad(const float* output, const float* output_grad, u64 rows, int head_size,
                           float* mean_grad) {
    u64 row = warp_row();
    if (row >= rows) return;
    u64 start = (row * gridDim.y + blockIdx.y) * head_size;
    float sum = 0.0f;
    for (int column = lane(); column < head_size; column += WARP)
        sum += output[start + column] * output_grad[start + column];
    sum = across_lanes(sum, Sum());
    if (lane() == 0) mean_grad[blockIdx.y * rows + row] = sum;
}

TILE_KERNEL attention_query_grad(const float* qkv, const u32* starts, u32 tiles_per_sequence,
                                 u64 rows, int head_size, float scale, Dropout dropout,
                                 const float* log_sum_exp, const float* mean_grad,
                                 const float* output_grad, float* qkv_grad) {
    __shared__ Tiles tiles;
    Share share(starts, tiles_per_sequence, rows, head_size);
    if (share.row >= share.length) return;
    View queries = share.view(qkv, 0, 3).from(share.row, 0);
    View keys = share.view(qkv, 1, 3), values = share.view(qkv, 2, 3);
    View incoming = share.view(output_grad, 0, 1).from(share.row, 0);

    Patch query_grad = {};
    for (int first = 0; first < share.length; first += TILE) {
        Patch scores = {}, grads = {};
        add_dot_products(scores, queries, keys.from(first, 0), tiles);
        add_dot_products(grads, incoming, values.from(first, 0), tiles);
        EACH(i) {
            int query = share.clamped(share.row + patch_row(i));
            u64 mask = share.mask(dropout, query), at = share.statistics + query;
            EACH(j) {
                float probability = expf(scores[i][j] * scale - log_sum_exp[at]);
                float keep = kept(dropout, mask, first + patch_column(j));
                grads[i][j] = scale * probability * (grads[i][j] * keep - mean_grad[at]);
            }
        }
        add_weighted_rows(query_grad, grads, keys.from(first, share.column), tiles);
    }
    share.store(query_grad, qkv_grad, 0, 3);
}

// Here a tile's rows are keys and its columns are queries.
TILE_KERNEL attention_key_value_grad(const float* qkv, const u32* starts, u32 tiles_per_sequence,
                                     u64 rows, int head_size, float scale, Dropout dropout,
                                     const float* log_sum_exp, const float* mean_grad,
                                     const float* output_grad, float* qkv_grad) {
    __shared__ Tiles tiles;
    Share share(starts, tiles_per_sequence, rows, head_size);
    if (share.row >= share.length) return;
    View queries = share.view(qkv, 0, 3), incoming = share.view(output_grad, 0, 1);
    View keys = share.view(qkv, 1, 3).from(share.row, 0);
    View values = share.view(qkv, 2, 3).from(share.row, 0);

    Patch key_grad = {}, value_grad = {};
    for (int first = 0; first < share.length; first += TILE) {
        Patch weights = {}, grads = {};
        add_dot_products(weights, keys, queries.from(first, 0), tiles);
        add_dot_products(grads, values, incoming.from(first, 0), tiles);
        EACH(j) {
            int query = share.clamped(first + patch_column(j));
            u64 mask = share.mask(dropout, query), at = share.statistics + query;
            EACH(i) {
                float probability = expf(weights[i][j] * scale - log_sum_exp[at]);
                float keep = kept(dropout, mask, share.row + patch_row(i));
                weights[i][j] = probability * keep;
                grads[i][j] = scale * probability * (grads[i][j] * keep - mean_grad[at]);
            }
        }
        add_weighted_rows(value_grad, weights, incoming.from(first, share.column), tiles);
        add_weighted_rows(key_grad, grads, queries.from(first, share.column), tiles);
    }
    share.store(key_grad, qkv_grad, 1, 3);
    share.store(value_grad, qkv_grad, 2, 3);
}
