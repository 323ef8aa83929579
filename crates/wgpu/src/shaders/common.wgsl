// What every kernel may use. `kernel.rs` declares its buffers, `args`, `Value`, `Either`, `THREADS`
// and `LARGE`. A buffer starts at the element that its namesake in `args` holds.

// In `args`, for a buffer that is not given.
const ABSENT = 0xffffffffu;
const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;

var<private> thread: u32;

// A constant may not be one.
fn not_a_number() -> f32 {
    return bitcast<f32>(0x7fc00000u | (args.groups & 1u));
}

// The nearest f16, ties to even. A driver's own conversion may cut bits off, and then never gives
// the infinity by which a loss scale is known to be too large.
fn nearest_half(value: f32) -> f32 {
    let bits = bitcast<u32>(value);
    let size = bits & ~SIGN;
    var nearest = (size + 0xfffu + ((size >> 13u) & 1u)) & ~0x1fffu;
    if size < 0x38800000u {
        nearest = bitcast<u32>(round(abs(value) * 0x1p24f) * 0x1p-24f);
    } else if nearest > 0x477fe000u {
        nearest = max(size, INFINITY);
    }
    return bitcast<f32>(nearest | (bits & SIGN));
}

fn to_value(value: f32) -> Value {
    return Value(select(value, nearest_half(value), VALUE_IS_HALF));
}

fn to_either(value: f32) -> Either {
    return Either(select(value, nearest_half(value), EITHER_IS_HALF));
}

// Not every adapter has 64-bit integers. Here they are two words, the low one first.
fn wide_product(left: u32, right: u32) -> vec2u {
    let a = vec2u(left & 0xffffu, left >> 16u);
    let b = vec2u(right & 0xffffu, right >> 16u);
    let first = a.y * b.x + ((a.x * b.x) >> 16u);
    let second = a.x * b.y + (first & 0xffffu);
    return vec2u(left * right, a.y * b.y + (first >> 16u) + (second >> 16u));
}

fn wide_sum(left: vec2u, right: vec2u) -> vec2u {
    let low = left.x + right.x;
    return vec2u(low, left.y + right.y + u32(low < left.x));
}

// Both shifts are by less than 32 bits.
fn wide_shift_right(value: vec2u, bits: u32) -> vec2u {
    return vec2u((value.x >> bits) | ((value.y << 1u) << (31u - bits)), value.y >> bits);
}

fn wide_shift_left(value: vec2u, bits: u32) -> vec2u {
    return vec2u(value.x << bits, (value.y << bits) | ((value.x >> 1u) >> (31u - bits)));
}
