// QK-norm and the rotation, in one pass over the queries and keys before attention. A warp takes
// a row, and each team of `lanes` lanes in it takes a head at a time.

// `QkNorm` of qk_norm.rs. Without one, `gains` is null.
struct QkNorm {
    const float* gains;
    scalar_t* normalised;
    float* inverse_deviation;
};

// A pack of a head's first half, and the pack of its second half that it turns with.
template <int N> struct Halves {
    float at[2][N];
};

// A team's head.
template <int N> struct TeamHead {
    int size, lanes;
    bool is_present;
    // Where it starts in `qkv`, and its number among all queries and keys.
    u64 start, number;
    u32 first_gain;

    INLINE TeamHead(const Heads& heads, u32 first, int team_lanes) {
        u32 head = first + lane() / team_lanes;
        size = heads.size;
        lanes = team_lanes;
        is_present = head < heads.count + heads.shared;
        start = (warp_row() * (heads.count + 2 * heads.shared) + head) * size;
        number = warp_row() * (heads.count + heads.shared) + head;
        first_gain = head < heads.count ? 0 : size;
    }

    // A head of odd size, which cannot be rotated, has a shorter second half.
    INLINE int half() const { return (size + 1) / 2; }

    template <typename Visit> INLINE void each(Visit visit) const {
        for (int column = lane() % lanes * N; is_present && column < half(); column += lanes * N)
            visit(column);
    }

    template <typename T> INLINE Halves<N> read(const T* head, int column) const {
        Halves<N> halves = {};
        load(head + column, halves.at[0]);
        if (N > 1 || half() + column < size) load(head + half() + column, halves.at[1]);
        return halves;
    }

    INLINE void write(scalar_t* head, int column, const Halves<N>& halves) const {
        store(head + column, halves.at[0]);
        if (N > 1 || half() + column < size) store(head + half() + column, halves.at[1]);
    }

    INLINE float mean(float sum) const {
        for (int distance = lanes / 2; distance > 0; distance /= 2)
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        return sum * ptx::reciprocal(size);
    }
};

template <int N>
INLINE void prepare_row(scalar_t* qkv, Heads heads, QkNorm norm, float epsilon, float direction,
                        int lanes) {
    for (u32 first = 0; first < heads.count + heads.shared; first += WARP / lanes) {
        TeamHead<N> head(heads, first, lanes);
        float inverse = 0.0f;
        if (norm.gains) {
            float squares = 0.0f;
            head.each([&](int column) {
                Halves<N> values = head.read(qkv + head.start, column);
                EACH(side, 2) EACH(i, N) squares += values.at[side][i] * values.at[side][i];
            });
            inverse = ptx::reciprocal(sqrtf(head.mean(squares) + epsilon));
        }
        head.each([&](int column) {
            Halves<N> values = head.read(qkv + head.start, column);
            if (norm.gains) {
                if (column == 0) norm.inverse_deviation[head.number] = inverse;
                Halves<N> gains = head.read(norm.gains + head.first_gain, column);
                EACH(side, 2) EACH(i, N) values.at[side][i] *= inverse;
                head.write(norm.normalised + head.number * head.size, column, values);
                EACH(side, 2) EACH(i, N) values.at[side][i] *= gains.at[side][i];
            }
            if (heads.rotary) {
                Halves<N> table = head.read(heads.rotary + warp_row() * head.size, column);
                EACH(i, N) {
                    rotate(values.at[0][i], values.at[1][i], table.at[0][i],
                           direction * table.at[1][i]);
                }
            }
            head.write(qkv + head.start, column, values);
        });
    }
}

// With a `direction` of -1 and no norm, it carries the gradient back through the rotation.
RESIDENT_KERNEL(6)
prepare_heads(scalar_t* qkv, u64 rows, Heads heads, QkNorm norm, int lanes, bool wide,
              float epsilon, float direction) {
    if (warp_row() < rows) IN_PACKS(wide, prepare_row, qkv, heads, norm, epsilon, direction, lanes);
}

template <int N> INLINE void qk_norm_grads(scalar_t* grad, Heads heads, QkNorm norm, int lanes) {
    for (u32 first = 0; first < heads.count + heads.shared; first += WARP / lanes) {
        TeamHead<N> head(heads, first, lanes);
        // Calls visit(column, the normalised head's gradient, the normalised head).
        auto each = [&](auto visit) {
            head.each([&](int column) {
                Halves<N> grads = head.read(grad + head.start, column);
                Halves<N> gains = head.read(norm.gains + head.first_gain, column);
                EACH(side, 2) EACH(i, N) grads.at[side][i] *= gains.at[side][i];
                visit(column, grads, head.read(norm.normalised + head.number * head.size, column));
            });
        };
        float projection = 0.0f;
        each([&](int, Halves<N> grads, Halves<N> units) {
            EACH(side, 2) EACH(i, N) projection += grads.at[side][i] * units.at[side][i];
        });
        projection = head.mean(projection);
        each([&](int column, Halves<N> grads, Halves<N> units) {
            float inverse = norm.inverse_deviation[head.number];
            EACH(side, 2) EACH(i, N) {
                float& result = grads.at[side][i];
                result = fmaf(units.at[side][i], -projection, result) * inverse;
            }
            head.write(grad + head.start, column, grads);
        });
    }
}

KERNEL qk_norm_backward(scalar_t* grad, u64 rows, Heads heads, QkNorm norm, int lanes, bool wide) {
    if (warp_row() < rows) IN_PACKS(wide, qk_norm_grads, grad, heads, norm, lanes);
}
