// Rounding a whole buffer.

KERNEL narrow_values(const float* __restrict__ from, scalar_t* __restrict__ to, u64 count) {
    for (u64 at = first_element(); at < count; at += grid_threads()) to[at] = narrow(from[at]);
}
