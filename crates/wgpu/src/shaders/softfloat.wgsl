// IEEE 754 arithmetic on the bits of an f32, rounded to the nearest. WGSL lets a driver fuse
// operations, flush subnormals and divide inexactly, but replicas on any cards must stay identical.
// Infinities and NaNs are left to the hardware.

// `digits` times 2 to the power of `exponent`. Bit 23 of `digits` is set, unless it is zero.
struct Unpacked {
    digits: u32,
    exponent: i32,
}

fn unpack(bits: u32) -> Unpacked {
    let biased = (bits >> 23u) & 0xffu;
    let digits = (bits & 0x7fffffu) | (u32(biased != 0u) << 23u);
    let shift = countLeadingZeros(digits) - 8u;
    return Unpacked(digits << shift, i32(max(biased, 1u)) - 150 - i32(shift));
}

// The lowest bit is set if any that was shifted out was.
fn shift_sticky(digits: u32, bits: u32) -> u32 {
    let shift = min(bits, 31u);
    let kept = digits >> shift;
    return kept | u32((kept << shift) != digits);
}

// If `digits` are inexact, they are at least 26 and the lowest is set.
fn rounded(sign: u32, digits: u32, exponent: i32) -> u32 {
    let leading = min(countLeadingZeros(digits), 31u);
    let biased = exponent - i32(leading) + 158;
    let quarters = shift_sticky(digits << leading, u32(6 + max(1 - biased, 0)));
    let kept = (quarters + 1u + ((quarters >> 2u) & 1u)) >> 2u;
    let size = min((u32(clamp(biased, 1, 255) - 1) << 23u) + kept, INFINITY);
    return (sign & SIGN) | select(size, 0u, digits == 0u);
}

fn are_finite(left: u32, right: u32) -> bool {
    return max(left & ~SIGN, right & ~SIGN) < INFINITY;
}

fn add(left: u32, right: u32) -> u32 {
    let is_ordered = (left & ~SIGN) >= (right & ~SIGN);
    let larger = select(right, left, is_ordered);
    let large = unpack(larger);
    let small = unpack(select(left, right, is_ordered));
    let term = shift_sticky(small.digits << 6u, u32(large.exponent - small.exponent));
    let digits = (large.digits << 6u) + select(term, 0u - term, (left ^ right) >= SIGN);
    let sum = rounded(select(larger, left & right, digits == 0u), digits, large.exponent - 6);
    let otherwise = bitcast<u32>(bitcast<f32>(left) + bitcast<f32>(right));
    return select(otherwise, sum, are_finite(left, right));
}

fn subtract(left: u32, right: u32) -> u32 {
    return add(left, right ^ SIGN);
}

fn multiply(left: u32, right: u32) -> u32 {
    let a = unpack(left);
    let b = unpack(right);
    let digits = wide_product(a.digits << 8u, b.digits << 8u);
    let exponent = a.exponent + b.exponent + 16;
    let product = rounded(left ^ right, digits.y | u32(digits.x != 0u), exponent);
    let otherwise = bitcast<u32>(bitcast<f32>(left) * bitcast<f32>(right));
    return select(otherwise, product, are_finite(left, right));
}

fn divide(left: u32, right: u32) -> u32 {
    let a = unpack(left);
    let b = unpack(right);
    // Long division, by seven bits at a time.
    let divisor = max(b.digits, 1u);
    var digits = 0u;
    var rest = a.digits;
    for (var part = 0u; part < 4u; part++) {
        digits = (digits << 7u) + (rest << 7u) / divisor;
        rest = (rest << 7u) % divisor;
    }
    let quotient = rounded(left ^ right, digits | u32(rest != 0u), a.exponent - b.exponent - 28);
    let otherwise = bitcast<u32>(bitcast<f32>(left) / bitcast<f32>(right));
    return select(otherwise, quotient, are_finite(left, right) && b.digits != 0u);
}

// One step of a square root by hand: the root so far and the rest, after two more bits.
fn next_root_bit(so_far: vec2u, bits: u32) -> vec2u {
    let rest = (so_far.y << 2u) | bits;
    let trial = (so_far.x << 2u) | 1u;
    return select(vec2u(2u * so_far.x, rest), vec2u(2u * so_far.x + 1u, rest - trial), rest >= trial);
}

// Of a number that is not negative.
fn square_root(bits: u32) -> u32 {
    let a = unpack(bits);
    let shift = 8 - (a.exponent & 1);
    var digits = a.digits << u32(shift);
    var root = vec2u();
    for (var bit = 0u; bit < 27u; bit++) {
        root = next_root_bit(root, digits >> 30u);
        digits <<= 2u;
    }
    let exponent = (a.exponent - shift - 22) >> 1u;
    return select(bits, rounded(bits, root.x | u32(root.y != 0u), exponent), are_finite(bits, 0u));
}
