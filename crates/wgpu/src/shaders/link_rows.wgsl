// Chains the rows of each index, so that they can be added in order and without atomics. A row's
// link is the next such row, or 0, and has its top bit set if no earlier row has that index.

fn run(group: u32) {
    let row = group * THREADS + thread;
    if row >= args.rows {
        return;
    }
    let index = indices[args.indices + row];
    var first = SIGN;
    var next = 0u;
    for (var other = 0u; other < args.rows; other++) {
        if indices[args.indices + other] == index {
            first = select(first, 0u, other < row);
            next = select(next, other, other > row && next == 0u);
        }
    }
    links[args.links + row] = first | next;
}
