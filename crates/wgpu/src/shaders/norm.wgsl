// A workgroup takes a row. It adds the residual in each pass, so that the sum is never rounded.

fn summed(row: u32, mask: vec2u, column: u32) -> f32 {
    let at = row * args.width + column;
    var value = f32(input[args.input + at]) * mask_factor(mask, column);
    if args.residual != ABSENT {
        value += f32(residual[args.residual + at]);
    }
    return value;
}

fn run(row: u32) {
    let mask = row_mask(row, 0u);
    var mean = 0.0;
    if args.is_centred != 0u {
        // Taken from the first element, a row without variance has exactly that mean.
        let first = summed(row, mask, 0u);
        var total = 0.0;
        for (var column = thread; column < args.width; column += THREADS) {
            total += summed(row, mask, column) - first;
        }
        mean = first + fold_workgroup(total, false) / f32(args.width);
    }
    var squares = 0.0;
    for (var column = thread; column < args.width; column += THREADS) {
        let deviation = summed(row, mask, column) - mean;
        squares += deviation * deviation;
    }
    let inverse = inverseSqrt(fold_workgroup(squares, false) / f32(args.width) + args.epsilon);
    if thread == 0u {
        inverse_deviation[args.inverse_deviation + row] = inverse;
    }
    for (var column = thread; column < args.width; column += THREADS) {
        let at = row * args.width + column;
        let value = summed(row, mask, column);
        if args.sum != ABSENT {
            sum[args.sum + at] = to_value(value);
        }
        let normalised = (value - mean) * inverse;
        var result = normalised * gain[args.gain + column];
        if args.bias != ABSENT {
            result += bias[args.bias + column];
        }
        input[args.input + at] = to_value(normalised);
        output[args.output + at] = to_value(result);
    }
}
