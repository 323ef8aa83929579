// What follows the all-reduce, and so must give the same bits on every card.

// The square of a float is exact in a double, so fusing the sum changes nothing.
KERNEL sum_of_squares(const float* values, u64 count, double* of_block) {
    double sum = 0.0;
    for (u64 at = first_element(); at < count; at += grid_threads())
        sum += (double)values[at] * (double)values[at];
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) of_block[blockIdx.x] = sum;
}

// The compiler never fuses the operations that name their rounding.
KERNEL adam_update(float* __restrict__ parameters, float* __restrict__ grads,
                   float* __restrict__ first_moment, float* __restrict__ second_moment, u64 count,
                   float grad_scale, float learning_rate, float beta1, float beta2, float epsilon,
                   float weight_decay) {
    for (u64 at = first_element(); at < count; at += grid_threads()) {
        float g = __fmul_rn(grads[at], grad_scale), p = parameters[at];
        float m = __fadd_rn(__fmul_rn(beta1, first_moment[at]), __fmul_rn(1.0f - beta1, g));
        float v = __fadd_rn(__fmul_rn(beta2, second_moment[at]),
                            __fmul_rn(1.0f - beta2, __fmul_rn(g, g)));
        float step = __fdiv_rn(m, __fadd_rn(__fsqrt_rn(v), epsilon));
        step = __fadd_rn(step, __fmul_rn(weight_decay, p));
        parameters[at] = __fsub_rn(p, __fmul_rn(learning_rate, step));
        first_moment[at] = m;
        second_moment[at] = v;
        grads[at] = 0.0f;
    }
}
