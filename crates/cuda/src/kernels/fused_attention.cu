// Attention on tensor cores, after FlashAttention-2. A block owns a tile of one sequence and head,
// and walks over the tiles that it meets, copying the next while it works on one. The backward
// pass is two kernels, one by queries and one by keys, so that each sum has one writer.

#if HAS_TENSOR_CORES

#define ATTENTION_PARAMETERS \
    const scalar_t *qkv, Sequences sequences, float scale, Dropout dropout, PositionBias bias
#define ATTENTION_ARGUMENTS qkv, sequences, scale, dropout, bias

template <int D> struct TilePair {
    SharedTile<D> first, second;

    INLINE void start(View of_first, View of_second, int row) {
        start_tile(first, of_first.from(row, 0));
        start_tile(second, of_second.from(row, 0));
    }
};

// What the pass by queries leaves for the pass by keys: [heads, rows].
struct alignas(16) Query {
    float log2_sum_exp;
    // output · output_grad, without dropout's scale.
    float mean_grad;
    RowMask mask;
};

INLINE float dropout_scale(const Dropout& dropout) {
    return dropout.origins ? dropout.scale : 1.0f;
}

INLINE bool warp_has_rows(const Share& share) {
    return share.row + warp() * WARP_ROWS < share.length;
}

// Sets to minus infinity the scores of keys, from `first` on, that the block's queries cannot see.
template <int N> INLINE void hide_keys(Product<N>& scores, const Share& share, int first) {
    if (first + N <= share.seen_by(share.row)) return;
    EACH(block, N / 8) EACH(e, 4) {
        if (first + product_column(block, e) >= share.seen_by(share.row + product_row(e)))
            scores.at[block][e] = negative_infinity();
    }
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

// The running softmax of a thread's two rows. `total` is the thread's part of the sum.
struct Softmax {
    float largest[2], total[2];

    // Turns scores into weights, and shrinks what was mixed under an earlier maximum.
    template <int D> INLINE void weigh(Product<TILE>& scores, Product<D>& mixed, float to_log2) {
        EACH(half, 2) {
            float peak = largest[half];
            EACH(block, TILE / 8) EACH(e, 2) peak = fmaxf(peak, scores.at[block][2 * half + e]);
            peak = across_lanes<ROW_LANES>(peak, Largest());
            float shrink = ptx::exp2((largest[half] - peak) * to_log2), shift = -peak * to_log2;
            largest[half] = peak;
            total[half] *= shrink;
            EACH(block, D / 8) EACH(e, 2) mixed.at[block][2 * half + e] *= shrink;
            EACH(block, TILE / 8) EACH(e, 2) {
                float& score = scores.at[block][2 * half + e];
                score = ptx::exp2(fmaf(score, to_log2, shift));
                total[half] += score;
            }
        }
    }
};

template <int D, bool BIASED>
INLINE void attend(ATTENTION_PARAMETERS, float* log_sum_exp, scalar_t* output, u32* fault) {
    __shared__ TilePair<D> stages[2];
    Share share(sequences, D);
    if (share.row >= share.length) return;
    View keys = share.view(qkv, 1, 3), values = share.view(qkv, 2, 3);
    if constexpr (BIASED) bias.check(fault);
    auto start = [&](int stage, int first) {
        stages[stage].start(keys, values, first);
        if constexpr (BIASED) stage_bias(stage, bias, first - share.row, scale);
    };
    start_tile(stages[1].first, share.view(qkv, 0, 3).from(share.row, 0));
    start(0, 0);
    RowMask masks[2];
    EACH(half, 2) masks[half] = share.mask(dropout, share.row + product_row(2 * half));
    finish_copies();
    Factor<D> queries = own_rows(stages[1].first);

    Product<D> mixed = {};
    Softmax softmax = {{negative_infinity(), negative_infinity()}, {}};
    int end = share.seen_by(share.row + TILE - 1);
    for (int first = 0, stage = 0; first < end; first += TILE, stage ^= 1) {
        finish_copies();
        if (first + TILE < end) start(stage ^ 1, first + TILE);
        if (!warp_has_rows(share)) continue;
        Product<TILE> scores = dot_products<TILE>(queries, stages[stage].first, 0);
        if constexpr (BIASED) add_bias<BY_QUERY>(scores, stage, 0);
        hide_keys(scores, share, first);
        softmax.weigh(scores, mixed, scale * LOG2_E);
        drop_keys(scores, dropout, masks, first);
        add_weighted_rows(mixed, scores, stages[stage].second, 0);
    }
    __syncthreads();
    if (!warp_has_rows(share)) return;

    float factors[2];
    EACH(half, 2) {
        float sum = across_lanes<ROW_LANES>(softmax.total[half], Sum());
        factors[half] = dropout_scale(dropout) * ptx::reciprocal(sum);
        int query = share.row + product_row(2 * half);
        if (query < share.length && lane() % ROW_LANES == 0)
            log_sum_exp[share.statistics + query] = softmax.largest[half] * scale + logf(sum);
    }
    store_rows(mixed, factors, stages[0].first, share.own(output, 0, 1), share.width,
               share.length - share.row);
}

template <int D, bool BIASED>
INLINE void grads_by_query(ATTENTION_PARAMETERS, const float* log_sum_exp, const scalar_t* output,
                           Query* notes, const scalar_t* output_grad, scalar_t* qkv_grad,
                           float* partial) {
    __shared__ TilePair<D> stages[2];
    Share share(sequences, D);
    BiasGrad bias_grad = {-share.row - warp() * WARP_ROWS};
    if (share.row >= share.length) {
        if constexpr (BIASED) bias_grad.finish(bias, 0.0f, partial);
        return;
    }
    View keys = share.view(qkv, 1, 3), values = share.view(qkv, 2, 3);
    auto start = [&](int stage, int first) {
        stages[stage].start(keys, values, first);
        if constexpr (BIASED) stage_bias(stage, bias, first - share.row, scale);
    };
    stages[1].start(share.view(qkv, 0, 3), share.view(output_grad, 0, 1), share.row);
    start(0, 0);

    // These loads are in flight together with the copies.
    Factor<D> mixed = own_rows<D>(share.view(output, 0, 1).from(share.row, 0));
    float log2_sum_exp[2], mean_grad[2];
    RowMask masks[2];
    EACH(half, 2) {
        int query = share.row + product_row(2 * half);
        // A query beyond the sequence gives every key the weight 0.
        log2_sum_exp[half] = query < share.length ? log_sum_exp[share.statistics + query] * LOG2_E
                                                  : -negative_infinity();
        masks[half] = share.mask(dropout, query);
    }
    finish_copies();
    Factor<D> queries = own_rows(stages[1].first), incoming = own_rows(stages[1].second);
    EACH(half, 2) {
        int query = share.row + product_row(2 * half);
        mean_grad[half] = dot_rows(incoming, mixed, half) * ptx::reciprocal(dropout_scale(dropout));
        if (query < share.length && lane() % ROW_LANES == 0)
            notes[share.statistics + query] = {log2_sum_exp[half], mean_grad[half], masks[half]};
    }

    Product<D> query_grad = {};
    int end = share.seen_by(share.row + TILE - 1);
    for (int first = 0, stage = 0; first < end; first += TILE, stage ^= 1) {
        finish_copies();
        if (first + TILE < end) start(stage ^ 1, first + TILE);
        if (!warp_has_rows(share)) continue;
#pragma unroll 1
        for (int step = 0; step < TILE && first + step < end; step += STEP) {
            Product<STEP> scores = dot_products<STEP>(queries, stages[stage].first, step);
            Product<STEP> grads = dot_products<STEP>(incoming, stages[stage].second, step);
            if constexpr (BIASED) add_bias<BY_QUERY>(scores, stage, step);
            hide_keys(scores, share, first + step);
            drop_keys(grads, dropout, masks, first + step);
            EACH(block, STEP / 8) EACH(e, 4) {
                float exponent = fmaf(scores.at[block][e], scale * LOG2_E, -log2_sum_exp[e / 2]);
                grads.at[block][e] = ptx::exp2(exponent) * (grads.at[block][e] - mean_grad[e / 2]);
            }
            if constexpr (BIASED) bias_grad.add(bias, grads);
            add_weighted_rows(query_grad, grads, stages[stage].first, step);
        }
    }
    if constexpr (BIASED) bias_grad.finish(bias, dropout_scale(dropout), partial);
    __syncthreads();
    float factor = scale * dropout_scale(dropout);
    store_rows(query_grad, {factor, factor}, stages[0].first, share.own(qkv_grad, 0, 3),
               3 * share.width, share.length - share.row);
}

// Turns scores into the weights of the values, and `grads` from those weights' gradients into the
// scores'. Here rows are keys, from `key`, and columns are `queries`.
template <bool DROPS>
INLINE void weigh_by_key(Product<STEP>& scores, Product<STEP>& grads, const Query* queries,
                         const Dropout& dropout, int key, float to_log2) {
    EACH(block, STEP / 8) EACH(column, 2) {
        Query query = queries[product_column(block, column)];
        EACH(half, 2) {
            int e = 2 * half + column;
            float weight = ptx::exp2(fmaf(scores.at[block][e], to_log2, -query.log2_sum_exp));
            bool dropped = DROPS && !keeps(dropout, query.mask, key + product_row(e));
            scores.at[block][e] = dropped ? 0.0f : weight;
            grads.at[block][e] =
                fmaf(scores.at[block][e], grads.at[block][e], -weight * query.mean_grad);
        }
    }
}

// Queries beyond the sequence arrive as zeros, and so add nothing.
template <int D, bool BIASED>
INLINE void grads_by_key(ATTENTION_PARAMETERS, const Query* notes, const scalar_t* output_grad,
                         scalar_t* qkv_grad) {
    __shared__ TilePair<D> stages[2];
    __shared__ Query staged_notes[2][TILE];
    Share share(sequences, D);
    if (share.row >= share.length) return;
    auto start = [&](int stage, int first) {
        stages[stage].start(share.view(qkv, 0, 3), share.view(output_grad, 0, 1), first);
        if constexpr (BIASED) stage_bias(stage, bias, share.row - first, scale);
        int query = first + threadIdx.x;
        if (threadIdx.x < TILE)
            start_copy(&staged_notes[stage][threadIdx.x],
                       notes + share.statistics + share.clamped(query), query < share.length);
    };
    int begin = share.causal ? share.row : 0;
    stages[1].start(share.view(qkv, 1, 3), share.view(qkv, 2, 3), share.row);
    start(0, begin);
    finish_copies();
    Factor<D> keys = own_rows(stages[1].first), values = own_rows(stages[1].second);

    Product<D> key_grad = {}, value_grad = {};
    for (int first = begin, stage = 0; first < share.length; first += TILE, stage ^= 1) {
        finish_copies();
        if (first + TILE < share.length) start(stage ^ 1, first + TILE);
        if (!warp_has_rows(share)) continue;
#pragma unroll 1
        for (int step = 0; step < TILE && first + step < share.length; step += STEP) {
            Product<STEP> scores = dot_products<STEP>(keys, stages[stage].first, step);
            Product<STEP> grads = dot_products<STEP>(values, stages[stage].second, step);
            // Not for queries beyond the sequence, whose weights nothing would keep finite.
            if constexpr (BIASED) add_bias<BY_KEY>(scores, stage, step, share.length - first);
            if (share.causal && first == share.row) {
                EACH(block, STEP / 8) EACH(e, 4) {
                    if (step + product_column(block, e) < product_row(e))
                        scores.at[block][e] = negative_infinity();
                }
            }
            const Query* queries = &staged_notes[stage][step];
            if (dropout.origins)
                weigh_by_key<true>(scores, grads, queries, dropout, share.row, scale * LOG2_E);
            else
                weigh_by_key<false>(scores, grads, queries, dropout, share.row, scale * LOG2_E);
            add_weighted_rows(value_grad, scores, stages[stage].second, step);
            add_weighted_rows(key_grad, grads, stages[stage].first, step);
        }
    }
    __syncthreads();
    float factor = dropout_scale(dropout);
    int rows = share.length - share.row;
    store_rows(key_grad, {scale * factor, scale * factor}, stages[0].first,
               share.own(qkv_grad, 1, 3), 3 * share.width, rows);
    store_rows(value_grad, {factor, factor}, stages[0].second, share.own(qkv_grad, 2, 3),
               3 * share.width, rows);
}

// Three blocks share a multiprocessor where it has the shared memory for them (A100 and H100), and
// the registers, which a bias needs more of.
#define FUSED_KERNEL(BIASED) \
    RESIDENT_KERNEL((__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900) && !BIASED ? 3 : 2)

#define FUSED_ATTENTION(NAME, D, BIASED)                                                        \
    FUSED_KERNEL(BIASED)                                                                        \
    fused_attention_##NAME(ATTENTION_PARAMETERS, float* log_sum_exp, scalar_t* output,          \
                           u32* fault) {                                                        \
        attend<D, BIASED>(ATTENTION_ARGUMENTS, log_sum_exp, output, fault);                     \
    }                                                                                           \
    FUSED_KERNEL(BIASED)                                                                        \
    fused_query_grad_##NAME(ATTENTION_PARAMETERS, const float* log_sum_exp,                     \
                            const scalar_t* output, Query* notes, const scalar_t* output_grad,  \
                            scalar_t* qkv_grad, float* partial) {                               \
        grads_by_query<D, BIASED>(ATTENTION_ARGUMENTS, log_sum_exp, output, notes, output_grad, \
                                  qkv_grad, partial);                                           \
    }                                                                                           \
    FUSED_KERNEL(BIASED)                                                                        \
    fused_key_value_grad_##NAME(ATTENTION_PARAMETERS, const Query* notes,                       \
                                const scalar_t* output_grad, scalar_t* qkv_grad) {              \
        grads_by_key<D, BIASED>(ATTENTION_ARGUMENTS, notes, output_grad, qkv_grad);             \
    }

FUSED_ATTENTION(32, 32, false)
FUSED_ATTENTION(64, 64, false)
FUSED_ATTENTION(biased_64, 64, true)

#endif
