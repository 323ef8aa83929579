// Overwrites a window of `G` with `a·I + b·G + c·G²`.

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index < args.len {
        let is_diagonal = (args.first + index) % (args.side + 1u) == 0u;
        let linear = multiply(args.b, bitcast<u32>(f32(gram[args.gram + index])));
        let quadratic = multiply(args.c, bitcast<u32>(f32(square[args.square + index])));
        let sum = add(add(select(0u, args.a, is_diagonal), linear), quadratic);
        gram[args.gram + index] = to_value(bitcast<f32>(sum));
    }
}
