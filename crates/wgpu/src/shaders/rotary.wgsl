// The built-in sine is good for small angles alone, so whole turns are taken off in integers.

// 2⁶⁴ / 2π
const TURNS_IN_RADIAN = vec2u(0x9391054au, 0x28be60dbu);

// What is left of an angle after its whole turns, in units of 2⁻³² turns.
fn part_of_turn(angle: f32) -> u32 {
    let parts = unpack(bitcast<u32>(angle));
    let carried = vec2u(wide_product(parts.digits, TURNS_IN_RADIAN.x).y, 0u);
    let turns = wide_sum(wide_product(parts.digits, TURNS_IN_RADIAN.y), carried);
    if parts.exponent <= -32 {
        return turns.y >> u32(min(-32 - parts.exponent, 31));
    }
    return wide_shift_right(turns, u32(max(-parts.exponent, 0))).x << u32(max(parts.exponent, 0));
}

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index >= args.len {
        return;
    }
    let row = index / args.pairs;
    let frequency = frequencies[args.frequencies + index % args.pairs];
    let turn = part_of_turn(f32(positions[args.positions + row]) * frequency);
    let quadrant = (turn + 0x20000000u) >> 30u;
    let x = f32(bitcast<i32>(turn - (quadrant << 30u))) * (6.283185307179586 / 4294967296.0);
    let s = x * x;
    let sine = x * (1.0 - s / 6.0 * (1.0 - s / 20.0 * (1.0 - s / 42.0 * (1.0 - s / 72.0))));
    let cosine = 1.0 - s / 2.0 * (1.0 - s / 12.0 * (1.0 - s / 30.0 * (1.0 - s / 56.0)));
    var point = select(vec2f(cosine, sine), vec2f(-sine, cosine), (quadrant & 1u) != 0u);
    point *= select(args.scale, -args.scale, quadrant >= 2u);
    table[args.table + index + row * args.pairs] = point.x;
    table[args.table + index + (row + 1u) * args.pairs] = point.y;
}
