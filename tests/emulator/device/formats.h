// The 16-bit formats: IEEE 754's binary16, and bfloat16. Narrowing rounds to the nearest, and a
// tie to the even.
#pragma once

#include "grid.h"

namespace emulator {

template <typename To, typename From>
inline To same_bits(const From& from) {
    static_assert(sizeof(To) == sizeof(From), "an operand's size does not suit its use");
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

inline float as_float(b32 bits) { return same_bits<float>(bits); }
inline b32 as_bits(float value) { return same_bits<b32>(value); }

inline float from_bf16(b16 bits) { return as_float(b32(bits) << 16); }

inline b16 to_bf16(float value) {
    b32 bits = as_bits(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_f16(b16 bits) {
    b32 sign = b32(bits & 0x8000) << 16, rest = bits & 0x7fff;
    if (rest >= 0x7c00) return as_float(sign | 0x7f800000 | rest << 13);
    if (rest < 0x400) return as_float(sign | as_bits(rest * 0x1p-24f));
    return as_float(sign | ((rest << 13) + ((127 - 15) << 23)));
}

inline b16 to_f16(float value) {
    if (value != value) return 0x7fff;
    b32 sign = as_bits(value) >> 16 & 0x8000, rest = as_bits(value) & 0x7fffffff;
    if (as_float(rest) >= 65520) return sign | 0x7c00;
    // Next to a half, a float's last place is worth the smallest subnormal.
    if (as_float(rest) < 0x1p-14f) return sign | (as_bits(as_float(rest) + 0.5f) - as_bits(0.5f));
    rest -= (127 - 15) << 23;
    return sign | (rest + 0xfff + (rest >> 13 & 1)) >> 13;
}

}  // namespace emulator
