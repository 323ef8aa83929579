// The matrix that the iteration starts from.

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index < args.len {
        // The bits of positive numbers are in the same order as the numbers.
        let factor = min(inverse_norm[args.inverse_norm], args.largest_factor);
        output[args.output + index] = to_value(bitcast<f32>(multiply(grads[args.grads + index], factor)));
    }
}
