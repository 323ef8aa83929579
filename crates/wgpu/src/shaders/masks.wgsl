// The masks of `coord_compute::Dropout`. `args.masks` holds the key's two words, the threshold and
// the scale. Without dropout the threshold is 0.

fn wrapping_product(left: vec2u, right: vec2u) -> vec2u {
    return wide_product(left.x, right.x) + vec2u(0u, left.x * right.y + left.y * right.x);
}

// `coord_job::random::derive`
fn derive(key: vec2u, counter: vec2u) -> vec2u {
    let next = wide_sum(counter, vec2u(1u, 0u));
    var bits = wide_sum(key, wrapping_product(next, vec2u(0x7f4a7c15u, 0x9e3779b9u)));
    bits = wrapping_product(bits ^ wide_shift_right(bits, 30u), vec2u(0x1ce4e5b9u, 0xbf58476du));
    bits = wrapping_product(bits ^ wide_shift_right(bits, 27u), vec2u(0x133111ebu, 0x94d049bbu));
    return bits ^ wide_shift_right(bits, 31u);
}

// What dropout multiplies four elements by, from their rows' masks and their columns.
fn mask_factors(low: vec4u, high: vec4u, columns: vec4u) -> vec4f {
    if args.masks.z == 0u {
        return vec4f(1.0);
    }
    var bits = columns * 0x9e3779b9u + low;
    bits = ((bits ^ (bits >> vec4u(16u))) * 0x7feb352du) ^ high;
    bits = (bits ^ (bits >> vec4u(15u))) * 0x846ca68bu;
    bits ^= bits >> vec4u(16u);
    return select(vec4f(0.0), vec4f(bitcast<f32>(args.masks.w)), bits >= vec4u(args.masks.z));
}

fn mask_factor(mask: vec2u, column: u32) -> f32 {
    return mask_factors(vec4u(mask.x), vec4u(mask.y), vec4u(column)).x;
}
