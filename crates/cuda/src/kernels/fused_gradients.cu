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
template <int D>
INLINE void rotate_back(Product<D>& grads, const float* rotary, const Share& share) {
    if (!rotary) return;
    EACH(half, 2) {
        u64 row = share.start + share.clamped(share.row + product_row(2 * half));
        EACH(block, D / 16) {
            const float* entry = rotary + row * D + product_column(block, 0);
            Pack<float, 2> cosines = pack_at<2>(entry), sines = pack_at<2>(entry + D / 2);
            EACH(e, 2) {
                rotate(grads.at[block][2 * half + e], grads.at[block + D / 16][2 * half + e],
                       cosines[e], -sines[e]);
            }
        }
    }
}

template <int D, bool BIASED>
INLINE void grads_by_query(ATTENTION_PARAMETERS, int lead, const float* log_sum_exp,
                           const scalar_t* output, Query* notes, const scalar_t* output_grad,
                           scalar_t* qkv_grad, float* partial) {
    TilePair<D>* stages = shared_stages<D>();
    Share share(sequences, heads, D, BY_QUERY);
    auto start = [&](int stage, Place place) {
        stages[stage].start(share.keys(qkv), share.values(qkv), place.first);
        if constexpr (BIASED) stage_bias(stage, bias, heads, place.head, place.first - share.row);
    };
    stages[lead].start(share.queries(qkv, share.head), share.outputs(output_grad, share.head),
                       share.row);
    if (lead) start(0, first_place(share));

    // These loads are in flight together with the copies.
    Factor<D> mixed = own_rows<D>(share.outputs(output, share.head).from(share.row, 0));
    float log2_sum_exp[2], mean_grad[2];
    RowMask masks[2];
    EACH(half, 2) {
        int query = share.row + product_row(2 * half);
        // A query beyond the sequence gives every key the weight 0.
        log2_sum_exp[half] = query < share.length
                                 ? log_sum_exp[share.statistic(share.head, query)] * LOG2_E
                                 : -negative_infinity();
        masks[half] = share.mask(dropout, share.head, query);
    }
    finish_copies();
    Factor<D> queries = own_rows(stages[lead].first), incoming = own_rows(stages[lead].second);
    EACH(half, 2) {
        int query = share.row + product_row(2 * half);
        mean_grad[half] = dot_rows(incoming, mixed, half) * ptx::reciprocal(dropout_scale(dropout));
        Query note = {log2_sum_exp[half], mean_grad[half], masks[half]};
        if (query < share.length && lane() % ROW_LANES == 0)
            notes[share.statistic(share.head, query)] = note;
    }

    Product<D> query_grad = {};
    BiasGrad bias_grad = {share.begin() - warp_first_row(share)};
    float to_log2 = heads.scale * LOG2_E;
    walk(share, lead, start, [&](int stage, int first) {
#pragma unroll 1
        for (int step = 0; step < TILE && first + step < share.end(); step += STEP) {
            // The bias's gradient follows its diagonals from each step into the next.
            if (!BIASED && !warp_sees<STEP>(share, first + step)) continue;
            Product<STEP> scores = dot_products<STEP>(queries, stages[stage].first, step);
            Product<STEP> grads = dot_products<STEP>(incoming, stages[stage].second, step);
            if constexpr (BIASED) add_bias<BY_QUERY>(scores, stage, step);
            hide(scores, share, first + step);
            drop_keys(grads, dropout, masks, first + step);
            EACH(block, STEP / 8) EACH(e, 4) {
                float exponent = fmaf(scores.at[block][e], to_log2, -log2_sum_exp[e / 2]);
                grads.at[block][e] = ptx::exp2(exponent) * (grads.at[block][e] - mean_grad[e / 2]);
            }
            if constexpr (BIASED) bias_grad.add(bias, grads);
            add_weighted_rows(query_grad, grads, stages[stage].first, step);
        }
    });
    if constexpr (BIASED) bias_grad.finish(bias, dropout_scale(dropout), partial);
    rotate_back(query_grad, heads.rotary, share);
    float factor = heads.scale * dropout_scale(dropout);
    store_rows(query_grad, {factor, factor}, stages[0].first,
               share.queries(qkv_grad, share.head).from(share.row, 0));
}

// Turns scores into the weights of the values, and `grads` from those weights' gradients into the
// scores'. Here rows are keys, from `key`, and columns are `queries`.
template <bool DROPS, int N>
INLINE void weigh_by_key(Product<N>& scores, Product<N>& grads, const Query* queries,
                         const Dropout& dropout, int key, float to_log2) {
    EACH(block, N / 8) EACH(column, 2) {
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

// For Turing the compiler would overlap two products, and spill the largest heads' registers.
template <int D> INLINE void keep_apart() {
    if constexpr (__CUDA_ARCH__ < 800 && D == 128) __syncwarp();
}

// The block sums over all the heads of queries that share its keys.
template <int D, bool BIASED>
INLINE void grads_by_key(ATTENTION_PARAMETERS, int lead, const Query* notes,
                         const scalar_t* output_grad, scalar_t* qkv_grad) {
    // The largest heads leave registers for fewer scores.
    constexpr int N = D < 128 ? STEP : STEP / 2;
    __shared__ Query staged_notes[2][TILE];
    TilePair<D>* stages = shared_stages<D>();
    const Share& share = in_shared_memory(Share(sequences, heads, D, BY_KEY));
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
    Factor<D> keys = own_rows(stages[lead].first), values = own_rows(stages[lead].second);

    Product<D> key_grad = {}, value_grad = {};
    float to_log2 = heads.scale * LOG2_E;
    walk(share, lead, start, [&](int stage, int first) {
#pragma unroll 1
        for (int step = 0; step < TILE; step += N) {
            if (!warp_sees<N>(share, first + step)) continue;
            Product<N> scores = dot_products<N>(keys, stages[stage].first, step);
            keep_apart<D>();
            Product<N> grads = dot_products<N>(values, stages[stage].second, step);
            if constexpr (BIASED) add_bias<BY_KEY>(scores, stage, step);
            hide(scores, share, first + step);
            const Query* queries = &staged_notes[stage][step];
            if (dropout.origins)
                weigh_by_key<true>(scores, grads, queries, dropout, share.row, to_log2);
            else
                weigh_by_key<false>(scores, grads, queries, dropout, share.row, to_log2);
            add_weighted_rows(value_grad, scores, stages[stage].second, step);
            keep_apart<D>();
            add_weighted_rows(key_grad, grads, stages[stage].first, step);
        }
    });
    float factor = dropout_scale(dropout);
    store_rows(value_grad, {factor, factor}, stages[0].second,
               share.values(qkv_grad).from(share.row, 0));
    rotate_back(key_grad, heads.rotary, share);
    store_rows(key_grad, {heads.scale * factor, heads.scale * factor}, stages[0].first,
               share.keys(qkv_grad).from(share.row, 0));
}

#define FUSED_GRADIENTS(NAME, D, BIASED)                                                       \
    FUSED_KERNEL(D, BIASED)                                                                    \
    fused_query_grad_##NAME(ATTENTION_PARAMETERS, int lead, const float* log_sum_exp,          \
                            const scalar_t* output, Query* notes, const scalar_t* output_grad, \
                            scalar_t* qkv_grad, float* partial) {                              \
        grads_by_query<D, BIASED>(ATTENTION_ARGUMENTS, lead, log_sum_exp, output, notes,       \
                                  output_grad, qkv_grad, partial);                             \
    }                                                                                          \
    FUSED_KERNEL(D, BIASED)                                                                    \
    fused_key_value_grad_##NAME(ATTENTION_PARAMETERS, int lead, const Query* notes,            \
                                const scalar_t* output_grad, scalar_t* qkv_grad) {             \
        grads_by_key<D, BIASED>(ATTENTION_ARGUMENTS, lead, notes, output_grad, qkv_grad);      \
    }
EACH_FUSED_VARIANT(FUSED_GRADIENTS)

#endif
