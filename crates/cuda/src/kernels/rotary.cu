// Rotary position embeddings.

// A far position's angle is thousands of turns. The whole ones are taken off in double precision.
KERNEL rotary_table(const float* __restrict__ frequencies, const u32* __restrict__ positions,
                    float* __restrict__ table, u64 rows, int pairs, float scale) {
    constexpr double TURNS_IN_A_RADIAN = 0.15915494309189533577;
    u64 row = warp_row();
    if (row >= rows) return;
    for (int pair = lane(); pair < pairs; pair += WARP) {
        double turns = __fmul_rn(positions[row], frequencies[pair]) * TURNS_IN_A_RADIAN;
        float half_turns = 2.0 * (turns - (long long)turns);
        table[2 * row * pairs + pair] = scale * cospif(half_turns);
        table[(2 * row + 1) * pairs + pair] = scale * sinpif(half_turns);
    }
}

// With the sine negated it is the transpose, which carries a gradient back.
INLINE void rotate(float& first, float& second, float cosine, float sine) {
    float turned = first * cosine - second * sine;
    second = second * cosine + first * sine;
    first = turned;
}
