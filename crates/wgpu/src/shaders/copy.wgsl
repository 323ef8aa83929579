// Copies, adds or rounds f32 values.

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index < args.len {
        var value = input[args.input + index];
        if args.adds != 0u {
            value += f32(output[args.output + index]);
        }
        output[args.output + index] = to_either(value);
    }
}
