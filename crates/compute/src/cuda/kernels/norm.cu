// LayerNorm, a warp for each row. A thread reads back only what it wrote itself.

KERNEL add_norm(float* __restrict__ values, const float* __restrict__ residual,
                const float* __restrict__ gain, const float* __restrict__ bias,
                float* __restrict__ inverse_deviation, float* __restrict__ output, u64 rows,
                int width, float epsilon, Dropout dropout) {
    u64 row = warp_row();
    if (row >= rows) return;
    u64 start = row * width, mask = row_mask(dropout, row, 0);

    float sum = 0.0f;
    for (int column = lane(); column < width; column += WARP) {
        float value = values[start + column] * kept(dropout, mask, column);
        if (residual) value += residual[start + column];
        values[start + column] = value;
        sum += value;
    }
    float mean = across_lanes(sum, Sum()) / width;

    float squares = 0.0f;
    for (int column = lane(); column < width; column += WARP) {
        float centred = values[start + column] - mean;
        squares += centred * centred;
    }
    float inverse = 1.0f / sqrtf(across_lanes(squares, Sum()) / width + epsilon);
    if (lane() == 0) inverse_deviation[row] = inverse;

    for (int column = lane(); column < width; column += WARP) {
        float normalised = (values[start + column] - mean) * inverse;
        values[start + column] = normalised;
        output[start + column] = normalised * gain[column] + bias[column];
    }
}

KERNEL add_norm_backward(const float* __restrict__ normalised,
                         const float* __restrict__ inverse_deviation,
                         const float* __restrict__ gain, float* __restrict__ grad,
                         float* __restrict__ input_grad, u64 rows, int width, Dropout dropout) {
    u64 row = warp_row();
    if (row >= rows) return;
    u64 start = row * width, mask = row_mask(dropout, row, 0);

    float mean = 0.0f, projection = 0.0f;
    for (int column = lane(); column < width; column += WARP) {
        float scaled = grad[start + column] * gain[column];
        mean += scaled;
        projection += scaled * normalised[start + column];
    }
    mean = across_lanes(mean, Sum()) / width;
    projection = across_lanes(projection, Sum()) / width;

    for (int column = lane(); column < width; column += WARP) {
        u64 at = start + column;
        float value = grad[at] * gain[column] - mean - normalised[at] * projection;
        value *= inverse_deviation[row];
        grad[at] = value;
        input_grad[at] = value * kept(dropout, mask, column);
    }
}
