// Gradients on their way to and from an all-reduce in bf16, whatever the job's precision.

// To the nearest, ties to even. A NaN stays one, where rounding could carry it into infinity.
INLINE u16 to_bf16(float x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int N> struct alignas(2 * N) Halfwords {
    u16 bits[N];
};

KERNEL round_for_wire(const float* __restrict__ from, u16* __restrict__ to, u64 count, u32 wide) {
    each_run(count, wide, [&](auto run, u64 at) {
        constexpr int N = decltype(run)::N;
        Pack<float, N> values = pack_at<N>(from + at);
        Halfwords<N> rounded;
        EACH(i, N) rounded.bits[i] = to_bf16(values[i]);
        *(Halfwords<N>*)(to + at) = rounded;
    });
}

KERNEL widen_from_wire(const u16* __restrict__ from, float* __restrict__ to, u64 count, u32 wide) {
    each_run(count, wide, [&](auto run, u64 at) {
        constexpr int N = decltype(run)::N;
        Halfwords<N> rounded = *(const Halfwords<N>*)(from + at);
        float values[N];
        EACH(i, N) values[i] = __uint_as_float((u32)rounded.bits[i] << 16);
        store(to + at, values);
    });
}
