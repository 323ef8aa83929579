// Looks up those rows that lie in a window of the table. An index beyond the table gives NaNs.

fn run(group: u32) {
    let at = group * THREADS + thread;
    if at >= args.len {
        return;
    }
    let index = indices[args.indices + at / args.width];
    let entry = index - args.first_entry;
    if entry < args.window_entries {
        var value = f32(table[args.table + entry * args.width + at % args.width]);
        if args.adds != 0u {
            value += f32(output[args.output + at]);
        }
        output[args.output + at] = to_value(value);
    } else if index >= args.entries {
        output[args.output + at] = to_value(not_a_number());
    }
}
