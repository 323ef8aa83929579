// Looking up rows. An index out of range is passed over and sets `fault`.

template <int N> INLINE void copy_row(const scalar_t* from, scalar_t* to, int width, bool adds) {
    for (int column = lane() * N; column < width; column += WARP * N) {
        float values[N];
        load(from + column, values);
        if (adds) add(to + column, values);
        store(to + column, values);
    }
}

KERNEL gather_rows(const scalar_t* __restrict__ table, u32 table_rows, const u32* indices,
                   scalar_t* __restrict__ output, u64 rows, int width, bool adds, bool wide,
                   u32* fault) {
    u64 row = warp_row();
    if (row >= rows) return;
    u64 index = indices[row];
    if (index < table_rows)
        IN_PACKS(wide, copy_row, table + index * width, output + row * width, width, adds);
    else if (lane() == 0)
        *fault = 1;
}
