// Dropout on its own, a warp for each row.

template <int N>
INLINE void drop_row(scalar_t* row, int width, const Dropout& dropout, RowMask mask) {
    for (int column = lane() * N; column < width; column += WARP * N) {
        float values[N];
        load(row + column, values);
        drop(values, dropout, mask, column);
        store(row + column, values);
    }
}

KERNEL dropout_rows(scalar_t* values, u64 rows, int width, Dropout dropout, bool wide) {
    u64 row = warp_row();
    if (row >= rows) return;
    IN_PACKS(wide, drop_row, values + row * width, width, dropout, row_mask(dropout, row, 0));
}
