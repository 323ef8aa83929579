// Moves the gradients into Adam's moments, and leaves the direction of the update in their place.

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index >= args.len {
        return;
    }
    let g = multiply(grads[args.grads + index], args.grad_scale);
    let m = add(multiply(args.betas.x, first_moment[args.first_moment + index]), multiply(args.betas.y, g));
    let v = add(
        multiply(args.betas.z, second_moment[args.second_moment + index]),
        multiply(args.betas.w, multiply(g, g)),
    );
    first_moment[args.first_moment + index] = m;
    second_moment[args.second_moment + index] = v;
    var corrected = vec2u(m, v);
    if args.is_corrected != 0u {
        corrected = vec2u(divide(m, args.first_correction), divide(v, args.second_correction));
    }
    let ratio = divide(corrected.x, add(square_root(corrected.y), args.epsilon));
    grads[args.grads + index] = add(ratio, multiply(args.weight_decay, parameters[args.parameters + index]));
}
