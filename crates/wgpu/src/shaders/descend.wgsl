// Moves the parameters, and zeroes the gradients. These hold the direction, unless Muon gives its own.

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index >= args.len {
        return;
    }
    let before = parameters[args.parameters + index];
    var direction = grads[args.grads + index];
    if args.orthogonal != ABSENT {
        let own = bitcast<u32>(f32(orthogonal[args.orthogonal + index]));
        direction = add(multiply(args.step_size, own), multiply(args.weight_decay, before));
    }
    var rate = args.learning_rate;
    if args.trust != ABSENT {
        rate = multiply(rate, trust[args.trust]);
    }
    let after = subtract(before, multiply(rate, direction));
    parameters[args.parameters + index] = after;
    grads[args.grads + index] = 0u;
    if args.working != ABSENT {
        working[args.working + index] = to_value(bitcast<f32>(after));
    }
}
