// A workgroup sums 64 columns over one part of the rows, into that part's row of `sums`.

const COLUMNS = 64u;
const ROWS_AT_ONCE = THREADS / COLUMNS;

var<workgroup> of_threads: array<f32, THREADS>;

// With an activation, `factors` is its argument, and the term is a gradient that goes back through it.
fn term(row: u32, column: u32) -> f32 {
    let is_gated = args.stride < args.width;
    let is_value = is_gated && column >= args.stride;
    let first = select(column, column - args.stride, is_value);
    let given = f32(terms[args.terms + row * args.stride + first]);
    if args.factors == ABSENT {
        return given;
    }
    let at = args.factors + row * args.width + first;
    if args.activation == 0u {
        return given * f32(factors[at]);
    }
    let activated = activate(args.activation, f32(factors[at]));
    if is_gated && !is_value {
        return given * f32(factors[at + args.stride]) * activated.y;
    }
    return given * select(activated.y, activated.x, is_value);
}

fn run(group: u32) {
    let across = (args.width + COLUMNS - 1u) / COLUMNS;
    let part = group / across;
    let column = group % across * COLUMNS + thread % COLUMNS;
    let end = select(0u, min(args.rows, (part + 1u) * args.rows_in_part), column < args.width);
    var sum = 0.0;
    for (var row = part * args.rows_in_part + thread / COLUMNS; row < end; row += ROWS_AT_ONCE) {
        sum += term(row, column);
    }
    of_threads[thread] = sum;
    workgroupBarrier();
    if thread < COLUMNS && column < args.width {
        for (var other = 1u; other < ROWS_AT_ONCE; other++) {
            sum += of_threads[other * COLUMNS + thread];
        }
        let at = args.sums + part * args.width + column;
        sums[at] = sum + select(0.0, sums[at], args.adds != 0u);
    }
}
