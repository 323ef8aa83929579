// Moving, dropping and summing rows. An index out of range is passed over and sets `fault`.

KERNEL gather_rows(const float* table, u32 table_rows, const u32* indices, float* output, u64 rows,
                   int width, bool add, u32* fault) {
    u64 row = warp_row();
    if (row >= rows) return;
    if (indices[row] >= table_rows) {
        *fault = 1;
        return;
    }
    const float* from = table + (u64)indices[row] * width;
    float* to = output + row * width;
    for (int column = lane(); column < width; column += WARP)
        to[column] = add ? to[column] + from[column] : from[column];
}

// Block (x, y) owns the y-th run of columns in the table rows that are x modulo the grid's width.
// Each warp looks through all the indices for those, so an element has one writer.
KERNEL scatter_add_rows(const float* __restrict__ input, const u32* __restrict__ indices,
                        float* __restrict__ table, u32 table_rows, u64 rows, int width,
                        u32* fault) {
    int column = blockIdx.y * THREADS + threadIdx.x;
    if (column - lane() >= width) return;
    // A run of equal indices is summed in a register.
    u32 held = 0;
    float sum = 0.0f;
    bool holding = false;
    for (u64 first = 0; first < rows; first += WARP) {
        bool present = first + lane() < rows;
        u32 index = present ? indices[first + lane()] : 0;
        if (present && index >= table_rows) *fault = 1;
        bool ours = present && index < table_rows && index % gridDim.x == blockIdx.x;
        u32 found = __ballot_sync(ALL_LANES, ours);
        for (; found != 0 && column < width; found &= found - 1) {
            u64 row = first + (__ffs(found) - 1);
            if (holding && indices[row] != held) {
                table[(u64)held * width + column] += sum;
                sum = 0.0f;
            }
            held = indices[row];
            holding = true;
            sum += input[row * width + column];
        }
    }
    if (holding) table[(u64)held * width + column] += sum;
}

KERNEL dropout_rows(float* values, u64 rows, int width, Dropout dropout) {
    u64 row = warp_row();
    if (row >= rows) return;
    u64 mask = row_mask(dropout, row, 0);
    for (int column = lane(); column < width; column += WARP)
        values[row * width + column] *= kept(dropout, mask, column);
}

// Row y of `sums` takes the sum of every gridDim.y-th row of `values`, times `factors` if given.
KERNEL sum_columns(const float* __restrict__ values, const float* __restrict__ factors,
                   float* __restrict__ sums, u64 rows, int width, bool add) {
    int column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= width) return;
    float sum = 0.0f;
#pragma unroll 4
    for (u64 row = blockIdx.y; row < rows; row += gridDim.y) {
        u64 at = row * width + column;
        sum += factors ? values[at] * factors[at] : values[at];
    }
    u64 at = (u64)blockIdx.y * width + column;
    sums[at] = add ? sums[at] + sum : sum;
}
