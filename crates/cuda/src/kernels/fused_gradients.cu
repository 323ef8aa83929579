// The backward pass of attention on tensor cores. It is two kernels, one by queries and one by
// keys, so that each sum has one writer.

#if HAS_TENSOR_CORES

// What the pass by queries leaves for the pass by keys: [heads, rows].
struct alignas(16) Query {
    float log2_sum_exp;
    // output · output_grad, without dropout's scale.
    float mean_grad;
    RowMask mask;
};

// Carries the gradient of a warp's rows back through their rotation. A thread holds both elements
// of each of its pairs.
template <int D, int M>
INLINE void rotate_back(Product<D, M>& grads, const float* rotary, const Share& share) {
    if (!rotary) return;
    EACH(held, 2 * M) {
        u64 row = share.start + share.clamped(share.row + product_row<M>(2 * held));
        EACH(block, D / 16) {
            const float* entry = rotary + row * D + product_column(block, 0);
            Pack<float, 2> cosines = pack_at<2>(entry), sines = pack_at<2>(entry + D / 2);
            EACH(e, 2) {
                rotate(grads.at[block][2 * held + e], grads.at[block + D / 16][2 * held + e],
                       cosines[e], -sines[e]);
            }
        }
    }
}

// Stores `factor` times a tile of the gradient of the `index`-th head in a row of `qkv`. Unless
// `column_sums` is null, it also leaves the tile's sums there, for the bias of the layer before:
// [tiles, all heads, D].
template <Rows ROWS, int D, int M>
INLINE void store_grads(const Product<D, M>& grads, float factor, SharedTile<D>& tile,
                        const Share& share, u32 index, scalar_t* qkv_grad, float* column_sums) {
    View to = share.queries(qkv_grad, index).from(share.row, 0);
    store_rows(grads, [=](int) { return factor; }, tile, to);
    if (column_sums)
        store_column_sums<M>(tile, column_sums + own_tile(ROWS) * to.stride + index * D);
}

template <int D, int M, bool BIASED>
INLINE void grads_by_query(ATTENTION_PARAMETERS, int lead, const float* log_sum_exp,
                           const scalar_t* output, Query* notes, const scalar_t* output_grad,
                           scalar_t* qkv_grad, float* column_sums, float* partial) {
    constexpr int N = STEP / M;
    TilePair<D, M>* stages = shared_stages<D, M>();
    Share share(sequences, heads, D, BY_QUERY);
    auto start = [&](int stage, Place place) {
        stages[stage].start(share.keys(qkv), share.values(qkv), place.first);
        if constexpr (BIASED) stage_bias(stage, bias, heads, place.head, place.first - share.row);
    };
    stages[lead].start(share.queries(qkv, share.head), share.outputs(output_grad, share.head),
                       share.row);
    if (lead) start(0, first_place(share));

    // These loads are in flight together with the copies.
    Factor<D, M> mixed = own_rows<M, D>(share.outputs(output, share.head).from(share.row, 0));
    float log2_sum_exp[2 * M], mean_grad[2 * M];
    RowMask masks[2 * M];
    EACH(held, 2 * M) {
        int query = share.row + product_row<M>(2 * held);
        // A query beyond the sequence gives every key the weight 0.
        log2_sum_exp[held] = query < share.length
                                 ? log_sum_exp[share.statistic(share.head, query)] * LOG2_E
                                 : -negative_infinity();
        masks[held] = share.mask(dropout, share.head, query);
    }
    finish_copies();
    Factor<D, M> queries = own_rows<M>(stages[lead].first);
    Factor<D, M> incoming = own_rows<M>(stages[lead].second);
    EACH(held, 2 * M) {
        int query = share.row + product_row<M>(2 * held);
        mean_grad[held] = dot_rows(incoming, mixed, held) * ptx::reciprocal(dropout_scale(dropout));
        Query note = {log2_sum_exp[held], mean_grad[held], masks[held]};
        if (query < share.length && lane() % ROW_LANES == 0)
            notes[share.statistic(share.head, query)] = note;
    }

    Product<D, M> query_grad = {};
    BiasGrad bias_grad = {share.begin() - warp_first_row<M>(share)};
    float to_log2 = heads.scale * LOG2_E;
    walk<M>(share, lead, start, [&](int stage, int first) {
#pragma unroll 1
        for (int step = 0; step < TILE && first + step < share.end(); step += N) {
            // The bias's gradient follows its diagonals from each step into the next.
            if (!BIASED && !warp_sees<N, M>(share, first + step)) continue;
            Product<N, M> scores = dot_products<N>(queries, stages[stage].first, step);
            Product<N, M> grads = dot_products<N>(incoming, stages[stage].second, step);
            if constexpr (BIASED) add_bias<BY_QUERY>(scores, stage, step);
            hide(scores, share, first + step);
            drop_keys(grads, dropout, masks, first + step);
            EACH(block, N / 8) EACH(e, 4 * M) {
                float exponent = fmaf(scores.at[block][e], to_log2, -log2_sum_exp[e / 2]);
                grads.at[block][e] = ptx::exp2(exponent) * (grads.at[block][e] - mean_grad[e / 2]);
            }
            if constexpr (BIASED) bias_grad.add(bias, grads);
            add_weighted_rows(query_grad, grads, stages[stage].first, step);
        }
    });
    if constexpr (BIASED) bias_grad.finish(bias, dropout_scale(dropout), partial);
    rotate_back(query_grad, heads.rotary, share);
    store_grads<BY_QUERY>(query_grad, heads.scale * dropout_scale(dropout), stages[0].first, share,
                          share.head, qkv_grad, column_sums);
}

// Turns scores into the weights of the values, and `grads` from those weights' gradients into the
// scores'. Here rows are keys, from `key`, and columns are `queries`.
template <bool DROPS, int N, int M>
INLINE void weigh_by_key(Product<N, M>& scores, Product<N, M>& grads, const Query* queries,
                         const Dropout& dropout, int key, float to_log2) {
    EACH(block, N / 8) EACH(column, 2) {
        Query query = queries[product_column(block, column)];
        EACH(held, 2 * M) {
            int e = 2 * held + column;
            float weight = ptx::exp2(fmaf(scores.at[block][e], to_log2, -query.log2_sum_exp));
            bool dropped = DROPS && !keeps(dropout, query.mask, key + product_row<M>(e));
            scores.at[block][e] = dropped ? 0.0f : weight;
            grads.at[block][e] =
                fmaf(scores.at[block][e], grads.at[block][e], -weight * query.mean_grad);
        }
    }
}

// The compiler would overlap two products, and spill the registers of tall warps, and for Turing
// those of the largest heads.
template <int D, int M> INLINE void keep_apart() {
    if constexpr (M > 1 || (__CUDA_ARCH__ < 800 && D == 128)) __syncwarp();
}

// For a kernel that is short of registers: in shared memory, a share takes none.
INLINE const Share& in_shared_memory(const Share& share) {
    __shared__ Share of_warp[WARPS];
    if (lane() == 0) of_warp[warp()] = share;
    __syncwarp();
    return of_warp[share.own_warp];
}

// The block sums over all the heads of queries that share its keys.
template <int D, int M, bool BIASED>
INLINE void grads_by_key(ATTENTION_PARAMETERS, int lead, const Query* notes,
                         const scalar_t* output_grad, scalar_t* qkv_grad, float* column_sums) {
    // The two gradients take most of the registers, and may leave too few for a whole step.
    constexpr int N = D * M * RESIDENT_WARPS<D, M, BIASED> <= 512 ? STEP : STEP / 2;
    __shared__ Query staged_notes[2][TILE];
    TilePair<D, M>* stages = shared_stages<D, M>();
    const Share own(sequences, heads, D, BY_KEY);
    const Share& share = D == 128 && __CUDA_ARCH__ >= 800 ? in_shared_memory(own) : own;
    auto start = [&](int stage, Place place) {
        stages[stage].start(share.queries(qkv, place.head), share.outputs(output_grad, place.head),
                            place.first);
        if constexpr (BIASED) stage_bias(stage, bias, heads, place.head, share.row - place.first);
        int query = place.first + threadIdx.x;
        if (threadIdx.x < TILE) {
            start_copy(&staged_notes[stage][threadIdx.x],
                       notes + share.statistic(place.head, share.clamped(query)),
                       query < share.length);
        }
    };
    stages[lead].start(share.keys(qkv), share.values(qkv), share.row);
    if (lead) start(0, first_place(share));
    finish_copies();
    Factor<D, M> keys = own_rows<M>(stages[lead].first), values = own_rows<M>(stages[lead].second);

    Product<D, M> key_grad = {}, value_grad = {};
    float to_log2 = heads.scale * LOG2_E;
    walk<M>(share, lead, start, [&](int stage, int first) {
#pragma unroll 1
        for (int step = 0; step < TILE; step += N) {
            if (!warp_sees<N, M>(share, first + step)) continue;
            Product<N, M> scores = dot_products<N>(keys, stages[stage].first, step);
            keep_apart<D, M>();
            Product<N, M> grads = dot_products<N>(values, stages[stage].second, step);
            if constexpr (BIASED) add_bias<BY_KEY>(scores, stage, step);
            hide(scores, share, first + step);
            const Query* queries = &staged_notes[stage][step];
            if (dropout.origins)
                weigh_by_key<true>(scores, grads, queries, dropout, share.row, to_log2);
            else
                weigh_by_key<false>(scores, grads, queries, dropout, share.row, to_log2);
            add_weighted_rows(value_grad, scores, stages[stage].second, step);
            keep_apart<D, M>();
            add_weighted_rows(key_grad, grads, stages[stage].first, step);
        }
    });
    float factor = dropout_scale(dropout);
    u32 index = share.heads + share.key_head;
    store_grads<BY_KEY>(value_grad, factor, stages[0].second, share, index + share.shared_heads,
                        qkv_grad, column_sums);
    rotate_back(key_grad, heads.rotary, share);
    store_grads<BY_KEY>(key_grad, heads.scale * factor, stages[0].first, share, index, qkv_grad,
                        column_sums);
}

#define FUSED_QUERY_GRAD(NAME, D, M, BIASED)                                                   \
    FUSED_KERNEL(D, M, BIASED)                                                                 \
    fused_query_grad_##NAME(ATTENTION_PARAMETERS, int lead, const float* log_sum_exp,          \
                            const scalar_t* output, Query* notes, const scalar_t* output_grad, \
                            scalar_t* qkv_grad, float* column_sums, float* partial) {          \
        grads_by_query<D, M, BIASED>(ATTENTION_ARGUMENTS, lead, log_sum_exp, output, notes,    \
                                     output_grad, qkv_grad, column_sums, partial);             \
    }
EACH_FUSED_VARIANT(FUSED_QUERY_GRAD)
#if HAS_TALL_WARPS
FUSED_QUERY_GRAD(tall_64, 64, 2, false)
#endif

#define FUSED_KEY_VALUE_GRAD(NAME, D, M, BIASED)                                            \
    FUSED_KERNEL(D, M, BIASED)                                                              \
    fused_key_value_grad_##NAME(ATTENTION_PARAMETERS, int lead, const Query* notes,         \
                                const scalar_t* output_grad, scalar_t* qkv_grad,            \
                                float* column_sums) {                                       \
        grads_by_key<D, M, BIASED>(ATTENTION_ARGUMENTS, lead, notes, output_grad, qkv_grad, \
                                   column_sums);                                            \
    }
EACH_FUSED_VARIANT(FUSED_KEY_VALUE_GRAD)
#if HAS_TALL_WARPS
FUSED_KEY_VALUE_GRAD(tall_64, 64, 2, false)
#endif

#endif
