// Adam's update. The compiler never fuses the operations that name their rounding.

// The buffers and constants of AdamUpdate. `working` is null in f32.
struct Adam {
    float *parameters, *grads, *first_moment, *second_moment;
    scalar_t* working;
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
                   scalar_t* working, u64 count, u32 wide, float grad_scale, float beta1,
                   float beta2, float epsilon, float weight_decay, float learning_rate) {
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
