// Attention on tensor cores, after FlashAttention-2. A block owns a tile of queries, and walks over
// the tiles of keys and values that they see.

#if HAS_TENSOR_CORES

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
INLINE void attend(ATTENTION_PARAMETERS, int lead, float* log_sum_exp, scalar_t* output,
                   u32* fault) {
    TilePair<D>* stages = shared_stages<D>();
    Share share(sequences, heads, D, BY_QUERY);
    if constexpr (BIASED) bias.check(fault);
    auto start = [&](int stage, Place place) {
        stages[stage].start(share.keys(qkv), share.values(qkv), place.first);
        if constexpr (BIASED) stage_bias(stage, bias, heads, place.head, place.first - share.row);
    };
    start_tile(stages[lead].first, share.queries(qkv, share.head).from(share.row, 0));
    if (lead) start(0, first_place(share));
    RowMask masks[2];
    EACH(half, 2) masks[half] = share.mask(dropout, share.head, share.row + product_row(2 * half));
    finish_copies();
    Factor<D> queries = own_rows(stages[lead].first);

    Product<D> mixed = {};
    Softmax softmax = {{negative_infinity(), negative_infinity()}, {}};
    walk(share, lead, start, [&](int stage, int first) {
        if (!warp_sees<TILE>(share, first)) return;
        Product<TILE> scores = dot_products<TILE>(queries, stages[stage].first, 0);
        if constexpr (BIASED) add_bias<BY_QUERY>(scores, stage, 0);
        hide(scores, share, first);
        softmax.weigh(scores, mixed, heads.scale * LOG2_E);
        drop_keys(scores, dropout, masks, first);
        add_weighted_rows(mixed, scores, stages[stage].second, 0);
    });
    if (warp_first_row(share) >= share.length) return;

    float factors[2];
    EACH(half, 2) {
        float sum = across_lanes<ROW_LANES>(softmax.total[half], Sum());
        factors[half] = dropout_scale(dropout) * ptx::reciprocal(sum);
        int query = share.row + product_row(2 * half);
        if (query < share.length && lane() % ROW_LANES == 0) {
            log_sum_exp[share.statistic(share.head, query)] =
                softmax.largest[half] * heads.scale + logf(sum);
        }
    }
    store_rows(mixed, factors, stages[0].first,
               share.outputs(output, share.head).from(share.row, 0));
}

#define FUSED_ATTENTION(NAME, D, BIASED)                                          \
    FUSED_KERNEL(D, BIASED)                                                       \
    fused_attention_##NAME(ATTENTION_PARAMETERS, int lead, float* log_sum_exp,    \
                           scalar_t* output, u32* fault) {                        \
        attend<D, BIASED>(ATTENTION_ARGUMENTS, lead, log_sum_exp, output, fault); \
    }
EACH_FUSED_VARIANT(FUSED_ATTENTION)

#endif
