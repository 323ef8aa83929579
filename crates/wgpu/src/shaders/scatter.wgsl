// The first row of each index follows its links, and adds their sum to a window of the table.

fn run(group: u32) {
    let at = group * THREADS + thread;
    if at >= args.len {
        return;
    }
    let column = at % args.width;
    let index = indices[args.indices + at / args.width];
    let link = links[args.links + at / args.width];
    let entry = index - args.first_entry;
    if link < SIGN || entry >= args.window_entries || index == args.padding {
        return;
    }
    var sum = f32(input[args.input + at]);
    for (var row = link & ~SIGN; row != 0u; row = links[args.links + row]) {
        sum += f32(input[args.input + row * args.width + column]);
    }
    let place = args.table + entry * args.width + column;
    table[place] = to_either(f32(table[place]) + sum);
}
