// A matrix product whose bits are the same on every adapter. A thread computes one element.

fn run(group: u32) {
    let index = group * THREADS + thread;
    let row = index / args.columns;
    let column = index % args.columns;
    if row >= args.rows {
        return;
    }
    let at = args.output + row * args.output_stride + column;
    var sum = select(0u, bitcast<u32>(f32(output[at])), args.adds != 0u);
    for (var depth = 0u; depth < args.depth; depth++) {
        let a = f32(left[args.left + row * args.strides.x + depth * args.strides.y]);
        let b = f32(right[args.right + depth * args.strides.z + column * args.strides.w]);
        sum = add(sum, multiply(bitcast<u32>(a), bitcast<u32>(b)));
    }
    output[at] = to_value(bitcast<f32>(sum));
}
