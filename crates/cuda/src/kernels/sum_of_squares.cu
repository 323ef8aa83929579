// The gradient's norm. The host adds up the blocks' sums.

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
