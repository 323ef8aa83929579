// Softmax cross-entropy, a block for each row of logits, which it reads twice.

// A row of logits that lack their bias, which may be null. Only the first `packed` of them are
// read in packs.
struct Logits {
    scalar_t* values;
    const scalar_t* bias;
    u32 packed, classes;

    INLINE void read(u32 at, float (&logit)[1]) const {
        load(values + at, logit);
        if (bias) add(bias + at, logit);
    }

    // Calls visit(at, logits) for this thread's share, in rising order.
    template <typename Visit> INLINE void each(Visit visit) const {
#pragma unroll 1
        for (u32 first = 0; first < packed; first += HELD * THREADS * WIDE) {
            Pack<scalar_t, WIDE> held[HELD];
            each_held_pack<WIDE, A_BLOCK>(
                first, packed, [&](int slot, int at) { held[slot] = pack_at<WIDE>(values + at); });
            each_held_pack<WIDE, A_BLOCK>(first, packed, [&](int slot, int at) {
                float logits[WIDE];
                EACH(i, WIDE) logits[i] = held[slot][i];
                if (bias) add(bias + at, logits);
                visit(at, logits);
            });
        }
        for (u32 at = packed + threadIdx.x; at < classes; at += THREADS) {
            float logit[1];
            read(at, logit);
            visit(at, logit);
        }
    }
};

INLINE float exponential(float x) { return ptx::exp2(x * LOG2_E); }

// The largest logit so far, its first class, and the sum of exponentials relative to it.
struct Peak {
    float largest, sum;
    u32 best;

    template <int N> INLINE void meet(u32 at, const float (&logits)[N]) {
        float before = largest;
        EACH(i, N) {
            if (logits[i] > largest) {
                largest = logits[i];
                best = at + i;
            }
        }
        sum *= exponential(before - largest);
        EACH(i, N) sum += exponential(logits[i] - largest);
    }
};

// `scores` takes each row's weighted loss and weighted hit. With `backward`, the logits become
// their own gradient, and zeros fill their last pack.
RESIDENT_KERNEL(PRECISION == F32 ? 6 : 8)
cross_entropy(scalar_t* logits, u64 stride, const scalar_t* bias, const u32* labels,
              const float* row_weights, float* scores, u32 classes, bool backward, float scale,
              float z_loss, bool wide, u32* fault) {
    u64 row = blockIdx.x;
    Logits own = {logits + row * stride, bias, wide ? classes / WIDE * WIDE : 0, classes};
    u32 label = labels[row];
    if (label >= classes && threadIdx.x == 0) *fault = 1;
    float labelled[1];
    own.read(min(label, classes - 1), labelled);

    Peak peak = {negative_infinity(), 0.0f, classes};
    own.each([&](u32 at, const auto& values) { peak.meet(at, values); });
    float largest = across_block(peak.largest, Largest());
    u32 best = across_block(peak.largest == largest ? peak.best : classes, Smallest());
    float sum = across_block(peak.sum * exponential(peak.largest - largest), Sum());

    float weight = row_weights[row];
    if (threadIdx.x == 0) {
        scores[2 * row] = weight * (logf(sum) - (labelled[0] - largest));
        scores[2 * row + 1] = best == label ? weight : 0.0f;
    }
    if (!backward) return;
    float factor = scale * weight;
    float share = ptx::reciprocal(sum) * (1.0f + 2.0f * z_loss * (logf(sum) + largest));
    own.each([&](u32 at, auto& values) {
        EACH(i, (int)(sizeof values / sizeof(float))) {
            float probability = exponential(values[i] - largest) * share;
            values[i] = factor * (at + i == label ? probability - 1.0f : probability);
        }
        store(own.values + at, values);
    });
    u32 padding = (WIDE - classes % WIDE) % WIDE;
    if (threadIdx.x < padding) own.values[classes + threadIdx.x] = narrow(0.0f);
}
