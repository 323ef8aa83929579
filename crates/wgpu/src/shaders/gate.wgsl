// Forward, it writes the `gated` values. Backward, those are their gradient, and the argument is
// overwritten with its own.

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index >= args.len {
        return;
    }
    let at = args.argument + index + index / args.width * args.width;
    let gate = activate(args.activation, f32(argument[at]));
    let value = f32(argument[at + args.width]);
    if args.is_backward == 0u {
        gated[args.gated + index] = to_value(gate.x * value);
    } else {
        let grad = f32(gated[args.gated + index]);
        argument[at] = to_value(grad * value * gate.y);
        argument[at + args.width] = to_value(grad * gate.x);
    }
}
