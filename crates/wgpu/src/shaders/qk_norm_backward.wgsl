// Carries the gradient of one head in each workgroup back through its RMSNorm.

fn run(group: u32) {
    let head = group % args.prepared_heads;
    let start = args.grad + group / args.prepared_heads * args.qkv_width + head * args.head_size;
    let gain = args.gains + select(0u, args.head_size, head >= args.heads);
    let kept = args.normalised + group * args.head_size;
    var overlap = 0.0;
    for (var column = thread; column < args.head_size; column += THREADS) {
        overlap += f32(grad[start + column]) * gains[gain + column] * f32(normalised[kept + column]);
    }
    let projection = fold_workgroup(overlap, false) / f32(args.head_size);
    let inverse = inverse_deviation[args.inverse_deviation + group];
    for (var column = thread; column < args.head_size; column += THREADS) {
        let scaled = f32(grad[start + column]) * gains[gain + column];
        grad[start + column] = to_value(inverse * (scaled - f32(normalised[kept + column]) * projection));
    }
}
