// A workgroup takes a row. The parameters' gradients are column sums.

fn run(row: u32) {
    var total = 0.0;
    var overlap = 0.0;
    for (var column = thread; column < args.width; column += THREADS) {
        let at = row * args.width + column;
        let scaled = f32(grad[args.grad + at]) * gain[args.gain + column];
        total += scaled;
        overlap += scaled * f32(normalised[args.normalised + at]);
    }
    var mean = 0.0;
    if args.is_centred != 0u {
        mean = fold_workgroup(total, false) / f32(args.width);
    }
    let projection = fold_workgroup(overlap, false) / f32(args.width);
    let inverse = inverse_deviation[args.inverse_deviation + row];
    let mask = row_mask(row, 0u);
    for (var column = thread; column < args.width; column += THREADS) {
        let at = row * args.width + column;
        let scaled = f32(grad[args.grad + at]) * gain[args.gain + column];
        var value = inverse * (scaled - mean - f32(normalised[args.normalised + at]) * projection);
        if args.sum_grad != ABSENT {
            value += f32(sum_grad[args.sum_grad + at]);
        }
        grad[args.grad + at] = to_value(value);
        input_grad[args.input_grad + at] = to_value(value * mask_factor(mask, column));
    }
}
