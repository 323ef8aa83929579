// As much of CUDA C++ as the kernels use, for the host's compiler. It precedes their source.

#include <math.h>
#include <string.h>

#include <utility>

#include "grid.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Only one block runs at a time.
#define __shared__ static

inline void __syncthreads() { emulator::wait_for_block(); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::exchange_in_warp(mask, bits)[(threadIdx.x ^ distance) % 32];
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    const uint64_t* votes = emulator::exchange_in_warp(mask, vote);
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
    return ballot;
}

inline float __uint_as_float(unsigned bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }

namespace emulator {

template <typename... Parameters, size_t... INDEX>
void unpack(void (*kernel)(Parameters...), void** parameters, std::index_sequence<INDEX...>) {
    kernel(*(Parameters*)parameters[INDEX]...);
}

template <auto KERNEL, typename... Parameters>
constexpr Entry entry(void (*)(Parameters...)) {
    return {{sizeof(Parameters)...}, [](void** parameters) {
                unpack(KERNEL, parameters, std::index_sequence_for<Parameters...>());
            }};
}

}  // namespace emulator

#define EXPORT_KERNEL(name) \
    extern "C" const emulator::Entry entry_of_##name = emulator::entry<name>(name);
