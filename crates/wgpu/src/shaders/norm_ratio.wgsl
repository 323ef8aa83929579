// The root of the ratio of two exact sums of squares, rounded once. It is 1 if either is zero. An
// absent numerator is 1.

const FINITE_PLACES = 36u;

// `digits` times 2 to the power of `exponent`. Bit 61 of `digits` is its highest, unless it is zero.
struct Leading {
    digits: vec2u,
    exponent: i32,
}

fn leading_digits(is_numerator: bool) -> Leading {
    var leading = Leading();
    var carry = vec2u();
    var recent = vec2u();
    for (var place = 0u; place < FINITE_PLACES + 4u; place++) {
        if place < FINITE_PLACES && is_numerator {
            let at = args.numerator + 2u * place;
            carry = wide_sum(carry, vec2u(numerator[at], numerator[at + 1u]));
        } else if place < FINITE_PLACES {
            let at = args.denominator + 2u * place;
            carry = wide_sum(carry, vec2u(denominator[at], denominator[at + 1u]));
        }
        recent = wide_shift_right(recent, 16u) | vec2u(0u, carry.x << 16u);
        if (carry.x & 0xffffu) != 0u {
            let zeros = countLeadingZeros(recent.y);
            let digits = wide_shift_right(wide_shift_left(recent, zeros), 2u);
            leading = Leading(digits, 16 * i32(place) - 346 - i32(zeros));
        }
        carry = wide_shift_right(carry, 16u);
    }
    return leading;
}

fn run(group: u32) {
    var above = Leading(vec2u(0u, 1u << 29u), -61);
    if args.numerator != ABSENT {
        above = leading_digits(true);
    }
    let below = leading_digits(false);
    let odd = (above.exponent - below.exponent) & 1;
    // The quotient is below 4. Its bits go straight into the root, two at a time.
    var rest = wide_shift_left(above.digits, u32(odd));
    let divisor = wide_shift_left(below.digits, 1u);
    var root = vec2u();
    var bits = 0u;
    for (var bit = 0u; bit < 56u; bit++) {
        let fits = rest.y > divisor.y || (rest.y == divisor.y && rest.x >= divisor.x);
        rest = wide_shift_left(select(rest, wide_sum(rest, wide_sum(~divisor, vec2u(1u, 0u))), fits), 1u);
        bits = 2u * bits + u32(fits);
        if bit % 2u == 1u {
            root = next_root_bit(root, bits & 3u);
        }
    }
    let digits = root.x | u32((root.y | rest.x | rest.y) != 0u);
    let result = rounded(0u, digits, ((above.exponent - below.exponent - odd) >> 1u) - 27);
    let has_both = above.digits.y != 0u && below.digits.y != 0u;
    ratio[args.ratio] = select(bitcast<u32>(1.0f), result, has_both);
}
