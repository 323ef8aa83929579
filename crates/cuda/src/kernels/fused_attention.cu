// Attention on tensor cores, after FlashAttention-2. A block owns a tile of queries, and walks over
// the tiles of keys and values that they see.

#if HAS_TENSOR_CORES

// The running softmax of a thread's rows. `total` is the thread's part of the sum.
template <int M> struct Softmax {
    float largest[2 * M], total[2 * M];

    // Turns scores into weights, and shrinks what was mixed under an earlier maximum.
    template <int D>
    INLINE void weigh(Product<TILE, M>& scores, Product<D, M>& mixed, float to_log2) {
        EACH(held, 2 * M) {
            float peak = largest[held];
            EACH(block, TILE / 8) EACH(e, 2) peak = fmaxf(peak, scores.at[block][2 * held + e]);
            peak = across_lanes<ROW_LANES>(peak, Largest());
            float shrink = ptx::exp2((largest[held] - peak) * to_log2), shift = -peak * to_log2;
            largest[held] = peak;
            total[held] *= shrink;
            EACH(block, D / 8) EACH(e, 2) mixed.at[block][2 * held + e] *= shrink;
            EACH(block, TILE / 8) EACH(e, 2) {
                float& score = scores.at[block][2 * held + e];
                score = ptx::exp2(fmaf(score, to_log2, shift));
                total[held] += score;
            }
        }
    }
};

template <int D, int M, bool BIASED>
INLINE void attend(ATTENTION_PARAMETERS, int lead, float* log_sum_exp, scalar_t* output,
                   u32* fault) {
    TilePair<D, M>* stages = shared_stages<D, M>();
    Share share(sequences, heads, D, BY_QUERY);
    if constexpr (BIASED) bias.check(fault);
    auto start = [&](int stage, Place place) {
        stages[stage].start(share.keys(qkv), share.values(qkv), place.first);
        if constexpr (BIASED) stage_bias(stage, bias, heads, place.head, place.first - share.row);
    };
    start_tile<M>(stages[lead].first, share.queries(qkv, share.head).from(share.row, 0));
    if (lead) start(0, first_place(share));
    RowMask masks[2 * M];
    EACH(held, 2 * M)
        masks[held] = share.mask(dropout, share.head, share.row + product_row<M>(2 * held));
    finish_copies();
    Factor<D, M> queries = own_rows<M>(stages[lead].first);

    Product<D, M> mixed = {};
    Softmax<M> softmax = {};
    EACH(held, 2 * M) softmax.largest[held] = negative_infinity();
    walk<M>(share, lead, start, [&](int stage, int first) {
        if (!warp_sees<TILE, M>(share, first)) return;
        Product<TILE, M> scores = dot_products<TILE>(queries, stages[stage].first, 0);
        if constexpr (BIASED) add_bias<BY_QUERY>(scores, stage, 0);
        hide(scores, share, first);
        softmax.weigh(scores, mixed, heads.scale * LOG2_E);
        drop_keys(scores, dropout, masks, first);
        add_weighted_rows(mixed, scores, stages[stage].second, 0);
    });
    if (warp_first_row<M>(share) >= share.length) return;

    float factors[2 * M];
    EACH(held, 2 * M) {
        float sum = across_lanes<ROW_LANES>(softmax.total[held], Sum());
        factors[held] = dropout_scale(dropout) * ptx::reciprocal(sum);
        int query = share.row + product_row<M>(2 * held);
        if (query < share.length && lane() % ROW_LANES == 0) {
            log_sum_exp[share.statistic(share.head, query)] =
                softmax.largest[held] * heads.scale + logf(sum);
        }
    }
    store_rows(mixed, [&](int held) { return factors[held]; }, stages[0].first,
               share.outputs(output, share.head).from(share.row, 0));
}

#define FUSED_ATTENTION(NAME, D, M, BIASED)                                          \
    FUSED_KERNEL(D, M, BIASED)                                                       \
    fused_attention_##NAME(ATTENTION_PARAMETERS, int lead, float* log_sum_exp,       \
                           scalar_t* output, u32* fault) {                           \
        attend<D, M, BIASED>(ATTENTION_ARGUMENTS, lead, log_sum_exp, output, fault); \
    }
EACH_FUSED_VARIANT(FUSED_ATTENTION)
#if HAS_TALL_WARPS
FUSED_ATTENTION(tall_64, 64, 2, false)
#endif

#endif
