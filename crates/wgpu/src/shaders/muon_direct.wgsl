// Moves the gradients into the momentum, and leaves Nesterov's direction in their place.

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index < args.len {
        let share = multiply(args.rest, multiply(grads[args.grads + index], args.grad_scale));
        let m = add(multiply(args.beta, momentum[args.momentum + index]), share);
        momentum[args.momentum + index] = m;
        grads[args.grads + index] = add(multiply(args.beta, m), share);
    }
}
