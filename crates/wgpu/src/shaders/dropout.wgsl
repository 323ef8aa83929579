// A workgroup takes a row.

fn run(row: u32) {
    let mask = row_mask(row, 0u);
    for (var column = thread; column < args.width; column += THREADS) {
        let at = args.values + row * args.width + column;
        values[at] = to_value(f32(values[at]) * mask_factor(mask, column));
    }
}
