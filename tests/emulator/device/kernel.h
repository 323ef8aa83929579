// What NVRTC gives a kernel without any header, for the host's compiler. It precedes the source.

#include "formats.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

typedef decltype(sizeof 0) size_t;
constexpr int warpSize = emulator::LANES;

#define EMULATOR_VECTORS(name, T)                              \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(ushort, unsigned short)

// Blocks and warps.

inline void __syncthreads(int line = __builtin_LINE()) { emulator::wait_for_block(line, false); }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
    return emulator::wait_for_block(line, vote) > 0;
}
inline void __syncwarp(unsigned mask = emulator::EVERY_LANE) { emulator::ballot(mask, false); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emulator::ballot(mask, !vote) == 0; }
inline void __threadfence() {}
inline void __trap() { emulator::trap("it called __trap"); }
inline size_t __cvta_generic_to_shared(const void* it) { return emulator::shared_address(it); }
inline size_t __cvta_generic_to_global(const void* it) { return (size_t)it; }

#define EMULATOR_SHUFFLE(name, kind)                                       \
    template <typename T>                                                  \
    T name(unsigned mask, T value, unsigned lane, int width = warpSize) {  \
        emulator::b64 bits = 0;                                            \
        __builtin_memcpy(&bits, &value, sizeof value);                     \
        bits = emulator::shuffle(emulator::kind, mask, bits, lane, width); \
        __builtin_memcpy(&value, &bits, sizeof value);                     \
        return value;                                                      \
    }
EMULATOR_SHUFFLE(__shfl_sync, INDEXED)
EMULATOR_SHUFFLE(__shfl_up_sync, UP)
EMULATOR_SHUFFLE(__shfl_down_sync, DOWN)
EMULATOR_SHUFFLE(__shfl_xor_sync, BUTTERFLY)

// Memory. One thread runs at a time, so every update is atomic.

#define EMULATOR_ATOMIC(name, updated) \
    template <typename T, typename U>  \
    T name(T* at, U given) {           \
        T old = *at, value = given;    \
        *at = updated;                 \
        return old;                    \
    }
EMULATOR_ATOMIC(atomicAdd, old + value)
EMULATOR_ATOMIC(atomicOr, old | value)
EMULATOR_ATOMIC(atomicMax, old < value ? value : old)
EMULATOR_ATOMIC(atomicMin, old < value ? old : value)
EMULATOR_ATOMIC(atomicExch, value)

template <typename T>
T __ldg(const T* at) {
    return *at;
}

// Arithmetic.

extern "C" {
float expf(float), exp2f(float), logf(float), log2f(float), log1pf(float), sqrtf(float);
float erff(float), erfcf(float), tanhf(float), powf(float, float), fmaf(float, float, float);
float sinf(float), cosf(float), floorf(float), ceilf(float), rintf(float);
float fabsf(float), copysignf(float, float);
double sqrt(double), fabs(double), exp(double), log(double), sin(double), cos(double);
void* memcpy(void*, const void*, size_t);
}

inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
inline float sinpif(float a) { return sin(a * 3.14159265358979323846); }
inline float cospif(float a) { return cos(a * 3.14159265358979323846); }
inline bool isfinite(float a) { return __builtin_isfinite(a); }
inline bool isnan(float a) { return a != a; }
inline bool isinf(float a) { return __builtin_isinf(a); }
inline float __expf(float a) { return expf(a); }
inline float __logf(float a) { return logf(a); }
inline float __log2f(float a) { return log2f(a); }
inline float __fdividef(float a, float b) { return a / b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float a) { return 1 / a; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }
inline float __uint_as_float(unsigned bits) { return emulator::as_float(bits); }
inline float __int_as_float(int bits) { return emulator::as_float(bits); }
inline unsigned __float_as_uint(float value) { return emulator::as_bits(value); }
inline int __float_as_int(float value) { return emulator::as_bits(value); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return emulator::b64(a) * b >> 32; }

template <typename A, typename B>
auto min(A a, B b) -> decltype(a + b) {
    return a < b ? a : b;
}

template <typename A, typename B>
auto max(A a, B b) -> decltype(a + b) {
    return a < b ? b : a;
}

// What the translation refers to.

namespace emulator {

template <typename T, typename Bits>
inline void assign(T& variable, Bits bits) {
    variable = same_bits<T>(bits);
}

inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? value * 0 : value; }

template <typename T>
constexpr bool IS_POINTER = false;
template <typename T>
constexpr bool IS_POINTER<T*> = true;

// Reads the parameters one by one, and then calls the kernel.
template <auto KERNEL, typename... Left>
struct Call {
    template <typename... Read>
    static void with(void**, Read&... read) {
        KERNEL(read...);
    }
};

template <auto KERNEL, typename Next, typename... Left>
struct Call<KERNEL, Next, Left...> {
    template <typename... Read>
    static void with(void** parameters, Read&... read) {
        Call<KERNEL, Left...>::with(parameters + 1, read..., *(Next*)*parameters);
    }
};

template <auto KERNEL, typename... Types>
constexpr Entry entry(void (*)(Types...), const char* name, unsigned most_threads, unsigned = 0) {
    static_assert((sizeof(Types) + ... + 0) <= 4096, "a kernel's parameters are too large");
    static_assert(sizeof...(Types) <= MOST_PARAMETERS);
    auto call = [](void** parameters) { Call<KERNEL, Types...>::with(parameters); };
    return {name, most_threads, call, {{sizeof(Types), IS_POINTER<Types>}...}};
}

}  // namespace emulator

#define EXPORT_KERNEL(name, ...)                                                              \
    extern "C" __attribute__((visibility("default"))) const emulator::Entry entry_of_##name = \
        emulator::entry<name>(name, #name, __VA_ARGS__);
