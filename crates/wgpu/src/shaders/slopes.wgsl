// Carries a gradient back through an activation, in place.

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index < args.len {
        let slope = activate(args.activation, f32(argument[args.argument + index])).y;
        grad[args.grad + index] = to_value(f32(grad[args.grad + index]) * slope);
    }
}
