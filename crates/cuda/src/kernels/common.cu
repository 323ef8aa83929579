// What every kernel shares. The files of this folder are compiled as one, for one PRECISION, and
// include no headers. No kernel uses atomics, so every sum has a fixed order.

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
// The size of a block, unless a kernel says otherwise. THREADS in launch.rs is the same.
constexpr int THREADS = 128;
constexpr int WARPS = THREADS / WARP;
// The warps of the largest block that combines values across itself.
constexpr int MOST_WARPS = 8;
constexpr float LOG2_E = 1.4426950408889634f;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
// Keeps to so few registers that this many blocks share a multiprocessor.
#define RESIDENT_KERNEL(blocks) extern "C" __global__ void __launch_bounds__(THREADS, blocks)
#define LARGE_BLOCK_KERNEL(blocks) \
    extern "C" __global__ void __launch_bounds__(MOST_WARPS * WARP, blocks)
// A loop that is unrolled, so that the arrays which it indexes stay in registers.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// For a loop in which the grid's threads take turns over a flat array.
INLINE u64 first_element() { return (u64)blockIdx.x * THREADS + threadIdx.x; }
INLINE u64 grid_threads() { return (u64)gridDim.x * THREADS; }

INLINE int lane() { return threadIdx.x % WARP; }
INLINE int warp() { return threadIdx.x / WARP; }
// For kernels that give each row to a warp.
INLINE u64 warp_row() { return (u64)blockIdx.x * WARPS + warp(); }

INLINE float negative_infinity() { return __uint_as_float(0xff800000u); }

struct Sum {
    template <typename T> INLINE T operator()(T a, T b) const { return a + b; }
};
struct Largest {
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Smallest {
    INLINE u32 operator()(u32 a, u32 b) const { return a < b ? a : b; }
};

// Combines the values of each LANES neighbouring threads, and gives the result to all of them.
template <int LANES = WARP, typename T, typename Combine>
INLINE T across_lanes(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <typename T, typename Combine> INLINE T across_block(T value, Combine combine) {
    __shared__ T of_warp[MOST_WARPS];
    value = across_lanes(value, combine);
    __syncthreads();  // An earlier call may still be reading.
    if (lane() == 0) of_warp[warp()] = value;
    __syncthreads();
    value = of_warp[0];
    for (u32 other = 1; other < blockDim.x / WARP; ++other) value = combine(value, of_warp[other]);
    return value;
}

// The masks of dropout.rs. Without dropout, `origins` is null.
struct Dropout {
    u64 key;
    const u32* origins;
    u32 threshold;
    float scale;
};

struct RowMask {
    u32 low, high;
};

INLINE u64 derive(u64 key, u64 counter) {
    u64 bits = key + (counter + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
    return bits ^ (bits >> 31);
}

INLINE RowMask row_mask(const Dropout& dropout, u64 row, u32 head) {
    if (!dropout.origins) return {0, 0};
    u32 slot = dropout.origins[2 * row], position = dropout.origins[2 * row + 1];
    u64 key = derive(derive(dropout.key, slot), (u64)head << 32 | position);
    u32 high = key >> 32;
    return {(u32)key, high ^ (high >> 15)};
}

// The decision of dropout.rs in fewer instructions, since attention makes it for every score.
// `high` has had its share of the second shift already. The last shift changes only the low
// half, which matters only where the high half is the threshold's.
INLINE bool keeps(const Dropout& dropout, RowMask mask, u32 column) {
    u32 bits = column * 0x9e3779b9u + mask.low;
    bits = (bits ^ (bits >> 16)) * 0x7feb352du;
    bits = (bits ^ (bits >> 15) ^ mask.high) * 0x846ca68bu;
    return (bits ^ (dropout.threshold >> 16)) >= dropout.threshold;
}

// What an element is multiplied by.
INLINE float kept(const Dropout& dropout, RowMask mask, u32 column) {
    return !dropout.origins ? 1.0f : keeps(dropout, mask, column) ? dropout.scale : 0.0f;
}

template <int N>
INLINE void drop(float (&values)[N], const Dropout& dropout, RowMask mask, u32 first_column) {
    if (!dropout.origins) return;
    EACH(i, N) values[i] *= keeps(dropout, mask, first_column + i) ? dropout.scale : 0.0f;
}
