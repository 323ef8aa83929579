// Normalises and rotates one head of a query or a key in each workgroup. Without gains, and with a
// `direction` of −1, it carries a gradient back through the rotation.

fn run(group: u32) {
    let row = group / args.prepared_heads;
    let head = group % args.prepared_heads;
    let start = args.qkv + row * args.qkv_width + head * args.head_size;
    var inverse = 1.0;
    if args.gains != ABSENT {
        var squares = 0.0;
        for (var column = thread; column < args.head_size; column += THREADS) {
            squares += f32(qkv[start + column]) * f32(qkv[start + column]);
        }
        inverse = inverseSqrt(fold_workgroup(squares, false) / f32(args.head_size) + args.epsilon);
        if thread == 0u {
            inverse_deviation[args.inverse_deviation + group] = inverse;
        }
    }
    let pairs = (args.head_size + 1u) / 2u;
    for (var pair = thread; pair < pairs; pair += THREADS) {
        // The middle element of an odd head, which is never rotated, is its own partner.
        let columns = vec2u(pair, select(pair, pair + pairs, pair + pairs < args.head_size));
        var values = vec2f(f32(qkv[start + columns.x]), f32(qkv[start + columns.y]));
        if args.gains != ABSENT {
            values *= inverse;
            let kept = args.normalised + group * args.head_size + columns;
            normalised[kept.x] = to_value(values.x);
            normalised[kept.y] = to_value(values.y);
            let at = args.gains + select(0u, args.head_size, head >= args.heads) + columns;
            values *= vec2f(gains[at.x], gains[at.y]);
        }
        if args.rotary != ABSENT {
            let at = args.rotary + row * args.head_size + columns;
            values = values * rotary[at.x] + vec2f(-values.y, values.x) * args.direction * rotary[at.y];
        }
        qkv[start + columns.x] = to_value(values.x);
        qkv[start + columns.y] = to_value(values.y);
    }
}
