// Whole buffers.

KERNEL narrow_values(const float* __restrict__ from, scalar_t* __restrict__ to, u64 count) {
    for (u64 at = first_element(); at < count; at += grid_threads()) to[at] = narrow(from[at]);
}

KERNEL copy_values(const float* __restrict__ from, float* __restrict__ to, u64 count) {
    for (u64 at = first_element(); at < count; at += grid_threads()) to[at] = from[at];
}

KERNEL add_values(const float* __restrict__ from, float* __restrict__ to, u64 count) {
    for (u64 at = first_element(); at < count; at += grid_threads()) to[at] += from[at];
}

// Numbers between -1 and 1 to time products on, since a card multiplies zeros faster.
KERNEL fill_randomly(scalar_t* values, u64 count) {
    for (u64 at = first_element(); at < count; at += grid_threads())
        values[at] = narrow((int)derive(count, at) * 0x1p-31f);
}
