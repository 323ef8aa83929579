// What follows the all-reduce, and so must give the same bits on every card. The compiler never
// fuses the operations that name their rounding.

template <int COUNT> struct Run {
    static constexpr int N = COUNT;
};

// Calls visit(Run<N>(), at) over a flat array. Each thread takes the same elements in the same
// order whether or not they can be moved as packs, so a sum does not depend on that.
template <typename Visit> INLINE void each_run(u64 count, u32 wide, Visit visit) {
    for (u64 first = first_element() * WIDE; first < count; first += grid_threads() * WIDE) {
        if (wide && first + WIDE <= count) visit(Run<WIDE>(), first);
        else for (u64 at = first; at < first + WIDE && at < count; ++at) visit(Run<1>(), at);
    }
}

// The square of a float is exact in a double, so fusing the sum changes nothing.
template <int N> INLINE void add_squares(double& sum, const float (&values)[N]) {
    EACH(i, N) sum += (double)values[i] * (double)values[i];
}

KERNEL sum_of_squares(const float* values, u64 count, u32 wide, double* of_block) {
    double sum = 0.0;
    each_run(count, wide, [&](auto run, u64 at) {
        float held[decltype(run)::N];
        load(values + at, held);
        add_squares(sum, held);
    });
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) of_block[blockIdx.x] = sum;
}

// The buffers and constants of AdamUpdate. `working` is null in f32.
struct Adam {
    float *parameters, *grads, *first_moment, *second_moment;
    real* working;
    float grad_scale, beta1, beta2, epsilon, weight_decay;

    // Loads the parameters, and moves the gradients into the moments.
    template <int N> INLINE void absorb(u64 at, float (&p)[N], float (&m)[N], float (&v)[N]) const {
        float raw[N];
        load(parameters + at, p);
        load(grads + at, raw);
        load(first_moment + at, m);
        load(second_moment + at, v);
        EACH(i, N) {
            float g = __fmul_rn(raw[i], grad_scale);
            m[i] = __fadd_rn(__fmul_rn(beta1, m[i]), __fmul_rn(1.0f - beta1, g));
            v[i] = __fadd_rn(__fmul_rn(beta2, v[i]), __fmul_rn(1.0f - beta2, __fmul_rn(g, g)));
        }
        store(first_moment + at, m);
        store(second_moment + at, v);
    }

    INLINE float direction(float p, float m, float v) const {
        float step = __fdiv_rn(m, __fadd_rn(__fsqrt_rn(v), epsilon));
        return __fadd_rn(step, __fmul_rn(weight_decay, p));
    }

    // Stores p - rate * u in both copies, and clears the gradients.
    template <int N> INLINE void descend(u64 at, float (&p)[N], float rate, float (&u)[N]) const {
        EACH(i, N) {
            p[i] = __fsub_rn(p[i], __fmul_rn(rate, u[i]));
            u[i] = 0.0f;
        }
        store(parameters + at, p);
        if (working) store(working + at, p);
        store(grads + at, u);
    }
};

KERNEL adam_update(float* parameters, float* grads, float* first_moment, float* second_moment,
                   real* working, u64 count, u32 wide, float grad_scale, float beta1, float beta2,
                   float epsilon, float weight_decay, float learning_rate) {
    Adam adam{parameters, grads, first_moment, second_moment, working,
              grad_scale, beta1, beta2,        epsilon,       weight_decay};
    each_run(count, wide, [&](auto run, u64 at) {
        constexpr int N = decltype(run)::N;
        float p[N], m[N], v[N], u[N];
        adam.absorb(at, p, m, v);
        EACH(i, N) u[i] = adam.direction(p[i], m[i], v[i]);
        adam.descend(at, p, learning_rate, u);
    });
}

// Leaves the directions in `grads`, and each block's two sums of squares in `of_block`.
RESIDENT_KERNEL(6)
lamb_direct(float* parameters, float* grads, float* first_moment, float* second_moment,
            u64 count, u32 wide, float grad_scale, float beta1, float beta2, float epsilon,
            float weight_decay, float first_correction, float second_correction,
            double* of_block) {
    Adam adam{parameters, grads, first_moment, second_moment, nullptr,
              grad_scale, beta1, beta2,        epsilon,       weight_decay};
    double p_squares = 0.0, u_squares = 0.0;
    each_run(count, wide, [&](auto run, u64 at) {
        constexpr int N = decltype(run)::N;
        float p[N], m[N], v[N], u[N];
        adam.absorb(at, p, m, v);
        EACH(i, N) {
            float first = __fdiv_rn(m[i], first_correction);
            u[i] = adam.direction(p[i], first, __fdiv_rn(v[i], second_correction));
        }
        store(grads + at, u);
        add_squares(p_squares, p);
        add_squares(u_squares, u);
    });
    p_squares = across_block(p_squares, Sum());
    u_squares = across_block(u_squares, Sum());
    if (threadIdx.x == 0) {
        of_block[2 * blockIdx.x] = p_squares;
        of_block[2 * blockIdx.x + 1] = u_squares;
    }
}

// On the grid of lamb_direct. Every block adds up the same sums in the same order.
KERNEL lamb_descend(float* parameters, float* grads, real* working, u64 count, u32 wide,
                    float learning_rate, const double* of_block) {
    double p_squares = 0.0, u_squares = 0.0;
    for (u32 block = threadIdx.x; block < gridDim.x; block += THREADS) {
        p_squares += of_block[2 * block];
        u_squares += of_block[2 * block + 1];
    }
    p_squares = across_block(p_squares, Sum());
    u_squares = across_block(u_squares, Sum());
    double trust = p_squares > 0.0 && u_squares > 0.0 ? sqrt(p_squares / u_squares) : 1.0;
    float rate = __fmul_rn(learning_rate, (float)trust);
    Adam adam{parameters, grads, nullptr, nullptr, working, 0.0f, 0.0f, 0.0f, 0.0f, 0.0f};
    each_run(count, wide, [&](auto run, u64 at) {
        constexpr int N = decltype(run)::N;
        float p[N], u[N];
        load(parameters + at, p);
        load(grads + at, u);
        adam.descend(at, p, rate, u);
    });
}
