// LAMB's update, which builds on adam.cu.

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
KERNEL lamb_descend(float* parameters, float* grads, scalar_t* working, u64 count, u32 wide,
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
