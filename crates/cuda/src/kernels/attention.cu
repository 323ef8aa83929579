// Attention for any card, precision and head size. It works in tiles, with a running softmax, so
// that no matrix of scores is ever stored.
//
// Block z writes the z-th tile of a head's columns. Its threads form a square, and each
// holds a patch of every tile in registers.

constexpr int SIDE = 16;
constexpr int PATCH = TILE / SIDE;

#define TILE_KERNEL extern "C" __global__ void __launch_bounds__(SIDE * SIDE)
#define EACH_IN_PATCH(i, j) EACH(i, PATCH) EACH(j, PATCH)

typedef float Patch[PATCH][PATCH];
// The odd length spreads a column over the banks of shared memory.
typedef float Tile[TILE][TILE + 1];

struct Tiles {
    Tile left, right;
};

INLINE int patch_row(int i) { return threadIdx.x / SIDE + SIDE * i; }
INLINE int patch_column(int j) { return threadIdx.x % SIDE + SIDE * j; }
INLINE int first_column() { return blockIdx.z * TILE; }

// Copies the top left of `view`, with zeros beyond its edges.
INLINE void load_tile(Tile& tile, View view) {
    int column = threadIdx.x % TILE;
    for (int row = threadIdx.x / TILE; row < TILE; row += SIDE * SIDE / TILE) {
        bool inside = row < view.rows && column < view.columns;
        tile[row][column] = inside ? widen(view.first[row * view.stride + column]) : 0.0f;
    }
}

// products += left · rightᵀ, for the first tile of rows of each.
INLINE void add_dot_products(Patch& products, View left, View right, Tiles& tiles) {
    for (int start = 0; start < left.columns; start += TILE) {
        __syncthreads();
        load_tile(tiles.left, left.from(0, start));
        load_tile(tiles.right, right.from(0, start));
        __syncthreads();
        int depth = min(TILE, left.columns - start);
        for (int k = 0; k < depth; ++k) {
            EACH_IN_PATCH(i, j) {
                products[i][j] += tiles.left[patch_row(i)][k] * tiles.right[patch_column(j)][k];
            }
        }
    }
}

// sums += weights · the top left tile of `values`. The weights stay in `tiles.left`.
INLINE void add_weighted_rows(Patch& sums, const Patch& weights, View values, Tiles& tiles) {
    __syncthreads();
    EACH_IN_PATCH(i, j) tiles.left[patch_row(i)][patch_column(j)] = weights[i][j];
    load_tile(tiles.right, values);
    __syncthreads();
    int depth = min(TILE, values.rows);
    for (int k = 0; k < depth; ++k) {
        EACH_IN_PATCH(i, j) {
            sums[i][j] += tiles.left[patch_row(i)][k] * tiles.right[k][patch_column(j)];
        }
    }
}

INLINE void store_patch(const Patch& patch, float factor, View to) {
    EACH_IN_PATCH(i, j) {
        int row = patch_row(i), column = first_column() + patch_column(j);
        if (row < to.rows && column < to.columns)
            to.writable()[row * to.stride + column] = narrow(patch[i][j] * factor);
    }
}

// The score of a query of `head` and a key. One is the block's `own` row, and one the `other`.
template <Rows ROWS>
INLINE float score(float product, const Heads& heads, const PositionBias& bias, const Share& share,
                   u32 head, int own, int other) {
    if (!share.sees(own, other)) return negative_infinity();
    return product * heads.scale + bias.at(ROWS * (other - own), head, heads.count);
}

TILE_KERNEL attention(ATTENTION_PARAMETERS, float* log_sum_exp, scalar_t* output, u32* fault) {
    __shared__ Tiles tiles;
    Share share(sequences, heads, heads.size, BY_QUERY);
    bias.check(fault);
    View queries = share.queries(qkv, share.head).from(share.row, 0);
    View keys = share.keys(qkv), values = share.values(qkv);

    Patch mixed = {};
    float largest[PATCH], total[PATCH] = {};
    EACH(i, PATCH) largest[i] = negative_infinity();
    for (int first = share.begin(); first < share.end(); first += TILE) {
        Patch scores = {};
        add_dot_products(scores, queries, keys.from(first, 0), tiles);
        EACH(i, PATCH) {
            int query = share.clamped(share.row + patch_row(i));
            float peak = largest[i], sum = 0.0f;
            EACH(j, PATCH) {
                int key = first + patch_column(j);
                scores[i][j] =
                    score<BY_QUERY>(scores[i][j], heads, bias, share, share.head, query, key);
                peak = fmaxf(peak, scores[i][j]);
            }
            peak = across_lanes<SIDE>(peak, Largest());
            float shrink = expf(largest[i] - peak);
            RowMask mask = share.mask(dropout, share.head, query);
            EACH(j, PATCH) {
                float weight = expf(scores[i][j] - peak);
                sum += weight;
                scores[i][j] = weight * kept(dropout, mask, first + patch_column(j));
                mixed[i][j] *= shrink;
            }
            total[i] = total[i] * shrink + sum;
            largest[i] = peak;
        }
        add_weighted_rows(mixed, scores, values.from(first, first_column()), tiles);
    }
    EACH(i, PATCH) {
        float sum = across_lanes<SIDE>(total[i], Sum());
        EACH(j, PATCH) mixed[i][j] /= sum;
        int query = share.row + patch_row(i);
        if (query < share.length && first_column() + patch_column(0) == 0)
            log_sum_exp[share.statistic(share.head, query)] = largest[i] + logf(sum);
    }
    store_patch(mixed, 1.0f, share.outputs(output, share.head).from(share.row, 0));
}

// The mean gradient of each query's probabilities, which is output · output_grad: [heads, rows].
KERNEL attention_mean_grad(const scalar_t* output, const scalar_t* output_grad, u64 rows,
                           int head_size, float* mean_grad) {
    u64 row = warp_row();
    if (row >= rows) return;
    u64 start = (row * gridDim.y + blockIdx.y) * head_size;
    float sum = 0.0f;
    for (int column = lane(); column < head_size; column += WARP)
        sum += widen(output[start + column]) * widen(output_grad[start + column]);
    sum = across_lanes(sum, Sum());
    if (lane() == 0) mean_grad[blockIdx.y * rows + row] = sum;
}

// For thread b, the sum of the gradients in bucket b of a tile of `rows` queries, whose corner is
// at `distance`. The scores on a diagonal share their bucket.
INLINE float sum_by_bucket(const Tile& grads, int rows, int distance, const PositionBias& bias) {
    constexpr int DIAGONALS = 2 * TILE - 1;
    __shared__ float diagonals[DIAGONALS];
    if (threadIdx.x < DIAGONALS) {
        int shift = (int)threadIdx.x - (TILE - 1);
        float sum = 0.0f;
        for (int row = max(0, -shift); row < min(min(rows, TILE), TILE - shift); ++row)
            sum += grads[row][row + shift];
        diagonals[threadIdx.x] = sum;
    }
    __syncthreads();
    float sum = 0.0f;
    for (int at = 0; at < DIAGONALS && threadIdx.x < bias.table_rows; ++at)
        if (bias.bucket(distance + at - (TILE - 1)) == threadIdx.x) sum += diagonals[at];
    return sum;
}

// With a bias, each tile also leaves its part of the table's gradient in `partial`.
TILE_KERNEL attention_query_grad(ATTENTION_PARAMETERS, const float* log_sum_exp,
                                 const float* mean_grad, const scalar_t* output_grad,
                                 scalar_t* qkv_grad, float* partial) {
    __shared__ Tiles tiles;
    Share share(sequences, heads, heads.size, BY_QUERY);
    View queries = share.queries(qkv, share.head).from(share.row, 0);
    View incoming = share.outputs(output_grad, share.head).from(share.row, 0);
    View keys = share.keys(qkv), values = share.values(qkv);
    bool sums_buckets = bias.table && blockIdx.z == 0;

    Patch query_grad = {};
    float bucket_grad = 0.0f;
    for (int first = share.begin(); first < share.end(); first += TILE) {
        Patch scores = {}, grads = {};
        add_dot_products(scores, queries, keys.from(first, 0), tiles);
        add_dot_products(grads, incoming, values.from(first, 0), tiles);
        EACH(i, PATCH) {
            int query = share.clamped(share.row + patch_row(i));
            RowMask mask = share.mask(dropout, share.head, query);
            u64 at = share.statistic(share.head, query);
            EACH(j, PATCH) {
                int key = first + patch_column(j);
                float logit =
                    score<BY_QUERY>(scores[i][j], heads, bias, share, share.head, query, key);
                float grad = grads[i][j] * kept(dropout, mask, key) - mean_grad[at];
                grads[i][j] = expf(logit - log_sum_exp[at]) * grad;
            }
        }
        add_weighted_rows(query_grad, grads, keys.from(first, first_column()), tiles);
        if (sums_buckets)
            bucket_grad += sum_by_bucket(tiles.left, queries.rows, first - share.row, bias);
    }
    store_patch(query_grad, heads.scale, share.queries(qkv_grad, share.head).from(share.row, 0));
    if (sums_buckets) bias.store_grad(partial, own_tile(BY_QUERY), threadIdx.x, bucket_grad);
}

// Here a tile's rows are keys, and its columns are queries of each head that shares those.
TILE_KERNEL attention_key_value_grad(ATTENTION_PARAMETERS, const float* log_sum_exp,
                                     const float* mean_grad, const scalar_t* output_grad,
                                     scalar_t* qkv_grad) {
    __shared__ Tiles tiles;
    Share share(sequences, heads, heads.size, BY_KEY);
    View keys = share.keys(qkv).from(share.row, 0), values = share.values(qkv).from(share.row, 0);

    Patch key_grad = {}, value_grad = {};
    for (u32 head = share.head; head < share.end_head; ++head) {
        View queries = share.queries(qkv, head), incoming = share.outputs(output_grad, head);
        for (int first = share.begin(); first < share.end(); first += TILE) {
            Patch weights = {}, grads = {};
            add_dot_products(weights, keys, queries.from(first, 0), tiles);
            add_dot_products(grads, values, incoming.from(first, 0), tiles);
            EACH(j, PATCH) {
                int query = share.clamped(first + patch_column(j));
                RowMask mask = share.mask(dropout, head, query);
                u64 at = share.statistic(head, query);
                EACH(i, PATCH) {
                    int key = share.row + patch_row(i);
                    float logit =
                        score<BY_KEY>(weights[i][j], heads, bias, share, head, key, query);
                    float probability = expf(logit - log_sum_exp[at]);
                    float keep = kept(dropout, mask, key);
                    weights[i][j] = probability * keep;
                    grads[i][j] = probability * (grads[i][j] * keep - mean_grad[at]);
                }
            }
            add_weighted_rows(value_grad, weights, incoming.from(first, first_column()), tiles);
            add_weighted_rows(key_grad, grads, queries.from(first, first_column()), tiles);
        }
    }
    store_patch(key_grad, heads.scale, share.keys(qkv_grad).from(share.row, 0));
    store_patch(value_grad, 1.0f, share.values(qkv_grad).from(share.row, 0));
}
