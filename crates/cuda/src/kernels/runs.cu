// Passes over all parameters. They follow the all-reduce, so every card must give the same bits.

template <int COUNT> struct Run {
    static constexpr int N = COUNT;
};

// Calls visit(Run<N>(), at) over a flat array. Each thread takes the same elements in the same
// order whether or not they can be moved as packs, so a sum does not depend on that.
template <typename Visit> INLINE void each_run(u64 count, u32 wide, Visit visit) {
    for (u64 first = first_element() * WIDE; first < count; first += grid_threads() * WIDE) {
        if (wide && first + WIDE <= count) visit(Run<WIDE>(), first);
        else for (u64 at = first; at < first + WIDE && at < count; ++at) visit(Run<1>(), at);
    }
}

// The square of a float is exact in a double, so fusing the sum changes nothing.
template <int N> INLINE void add_squares(double& sum, const float (&values)[N]) {
    EACH(i, N) sum += (double)values[i] * (double)values[i];
}
