// How numbers are stored. `scalar_t` is the compute type; all arithmetic is in `float`.

#define F32 1
#define BF16 2
#define F16 3

INLINE float widen(float x) { return x; }

#if PRECISION == F32

typedef float scalar_t;
INLINE scalar_t narrow(float x) { return x; }

#else

struct scalar_t {
    u16 bits;
};

INLINE float widen(scalar_t x) {
#if PRECISION == BF16
    return __uint_as_float((u32)x.bits << 16);
#else
    return ptx::from_f16(x.bits);
#endif
}

INLINE u32 narrow_pair(float low, float high) {
#if PRECISION == BF16
    return ptx::to_bf16x2(low, high);
#elif __CUDA_ARCH__ >= 800
    return ptx::to_f16x2(low, high);
#else
    return ptx::to_f16(low) | (u32)ptx::to_f16(high) << 16;
#endif
}

INLINE scalar_t narrow(float x) { return {(u16)narrow_pair(x, 0.0f)}; }
INLINE float widen_half(u32 pair, int half) { return widen(scalar_t{(u16)(pair >> 16 * half)}); }

#endif

// The elements that a thread moves at once, where rows start on 16 bytes. As in launch.rs.
constexpr int WIDE = 8;

// Calls a function template for packs of WIDE elements, or of one.
#define IN_PACKS(wide, function, ...) \
    ((wide) ? function<WIDE>(__VA_ARGS__) : function<1>(__VA_ARGS__))

// N neighbouring elements, as they lie in memory.
template <typename T, int N> struct alignas(N == WIDE ? 16 : N * sizeof(T)) Pack {
    T items[N];

    INLINE float operator[](int i) const { return widen(items[i]); }
    INLINE void set(const float (&values)[N]) {
        EACH(i, N) {
            if constexpr (sizeof(T) == sizeof(float)) items[i] = values[i];
            else items[i] = narrow(values[i]);
        }
    }
};

#if PRECISION != F32
template <> struct alignas(16) Pack<scalar_t, WIDE> {
    u32 pairs[WIDE / 2];

    INLINE float operator[](int i) const { return widen_half(pairs[i / 2], i % 2); }
    INLINE void set(const float (&values)[WIDE]) {
        EACH(i, WIDE / 2) pairs[i] = narrow_pair(values[2 * i], values[2 * i + 1]);
    }
};
#endif

template <int N, typename T> INLINE Pack<T, N> pack_at(const T* from) {
    return *(const Pack<T, N>*)from;
}

template <int N, typename T> INLINE void load(const T* from, float (&values)[N]) {
    Pack<T, N> pack = pack_at<N>(from);
    EACH(i, N) values[i] = pack[i];
}

// values += what lies at `from`.
template <int N, typename T> INLINE void add(const T* from, float (&values)[N]) {
    Pack<T, N> pack = pack_at<N>(from);
    EACH(i, N) values[i] += pack[i];
}

template <int N, typename T> INLINE void store(T* to, const float (&values)[N]) {
    Pack<T, N> pack;
    pack.set(values);
    *(Pack<T, N>*)to = pack;
}

// The packs of a row that a lane holds at once, so that their loads are in flight together.
constexpr int HELD = 4;

// The threads that share a row.
enum Team { A_WARP, A_BLOCK };

// Calls visit(slot, column) for a thread's HELD packs of its team's row, from column `first` on.
template <int N, Team TEAM = A_WARP, typename Visit>
INLINE void each_held_pack(int first, int width, Visit visit) {
    EACH(slot, HELD) {
        int pack = TEAM == A_WARP ? slot * WARP + lane() : slot * blockDim.x + threadIdx.x;
        int column = first + pack * N;
        if (column < width) visit(slot, column);
    }
}
