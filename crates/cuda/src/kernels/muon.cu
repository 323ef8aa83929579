// Muon's update, which builds on adam.cu. Outside cuBLASLt, every card gives the same bits.

// Leaves the directions in `grads`, and each block's sum of their squares in `of_block`.
KERNEL muon_direct(float* grads, float* momentum, u64 count, u32 wide, float grad_scale, float beta,
                   double* of_block) {
    double squares = 0.0;
    each_run(count, wide, [&](auto run, u64 at) {
        constexpr int N = decltype(run)::N;
        float x[N], m[N];
        load(grads + at, x);
        load(momentum + at, m);
        EACH(i, N) {
            float share = __fmul_rn(1.0f - beta, __fmul_rn(x[i], grad_scale));
            m[i] = __fadd_rn(__fmul_rn(beta, m[i]), share);
            x[i] = __fadd_rn(__fmul_rn(beta, m[i]), share);
        }
        store(momentum + at, m);
        store(grads + at, x);
        add_squares(squares, x);
    });
    squares = across_block(squares, Sum());
    if (threadIdx.x == 0) of_block[blockIdx.x] = squares;
}

// On the grid of muon_direct. Every block adds up the same sums in the same order.
KERNEL muon_normalise(const float* directions, scalar_t* normalised, u64 count, u32 wide,
                      float smallest_norm, const double* of_block) {
    double squares = 0.0;
    for (u32 block = threadIdx.x; block < gridDim.x; block += THREADS) squares += of_block[block];
    double norm = sqrt(across_block(squares, Sum()));
    float factor = (float)(1.0 / (norm > smallest_norm ? norm : smallest_norm));
    each_run(count, wide, [&](auto run, u64 at) {
        constexpr int N = decltype(run)::N;
        float x[N];
        load(directions + at, x);
        EACH(i, N) x[i] = __fmul_rn(x[i], factor);
        store(normalised + at, x);
    });
}

// gram = a·I + b·gram + c·square, for a matrix in each row of the grid.
KERNEL muon_polynomial(scalar_t* gram, const scalar_t* square, u64 side, u64 spacing, float a,
                       float b, float c) {
    gram += blockIdx.y * spacing;
    square += blockIdx.y * spacing;
    for (u64 at = first_element(); at < side * side; at += grid_threads()) {
        float sum = __fadd_rn(__fmul_rn(b, widen(gram[at])), __fmul_rn(c, widen(square[at])));
        gram[at] = narrow(at % (side + 1) == 0 ? __fadd_rn(sum, a) : sum);
    }
}

KERNEL muon_descend(float* parameters, float* grads, scalar_t* working, const scalar_t* directions,
                    u64 count, u32 wide, float learning_rate, float step_size, float weight_decay) {
    Adam adam{parameters, grads, nullptr, nullptr, working, 0.0f, 0.0f, 0.0f, 0.0f, 0.0f};
    each_run(count, wide, [&](auto run, u64 at) {
        constexpr int N = decltype(run)::N;
        float p[N], u[N];
        load(parameters + at, p);
        load(directions + at, u);
        EACH(i, N) u[i] = __fadd_rn(__fmul_rn(step_size, u[i]), __fmul_rn(weight_decay, p[i]));
        adam.descend(at, p, learning_rate, u);
    });
}

// The side of a block's tile of a portable product, as in muon.rs, and the terms that it takes at
// once. A thread has PORTABLE_ROWS × PORTABLE_COLUMNS of the tile.
constexpr int PORTABLE_TILE = 64, PORTABLE_TERMS = 16;
constexpr int PORTABLE_ROWS = 8, PORTABLE_COLUMNS = 4;
typedef float PortablePanel[PORTABLE_TERMS][PORTABLE_TILE + 1];

// Loads a factor's lines from `first_line` on, which are the left one's rows or the right one's
// columns. With `is_along`, the terms of a line are neighbours in memory.
INLINE void load_panel(PortablePanel& panel, const scalar_t* factor, bool is_along, u32 first_line,
                       u32 lines, u32 first_term, u32 terms) {
    for (int at = threadIdx.x; at < PORTABLE_TERMS * PORTABLE_TILE; at += THREADS) {
        int term = is_along ? at % PORTABLE_TERMS : at / PORTABLE_TILE;
        int line = is_along ? at / PORTABLE_TERMS : at % PORTABLE_TILE;
        u64 i = first_line + line, k = first_term + term;
        bool is_inside = i < lines && k < terms;
        panel[term][line] = is_inside ? widen(factor[is_along ? i * terms + k : k * lines + i]) : 0.0f;
    }
}

// output = left · right, with each sum taken in the order of its terms.
KERNEL portable_product(const scalar_t* left, bool left_is_transposed, const scalar_t* right,
                        bool right_is_transposed, scalar_t* output, u32 rows, u32 columns,
                        u32 terms) {
    __shared__ PortablePanel of_left;
    __shared__ PortablePanel of_right;
    constexpr int ACROSS = PORTABLE_TILE / PORTABLE_COLUMNS;
    u32 top = blockIdx.y * PORTABLE_TILE, side = blockIdx.x * PORTABLE_TILE;
    int row = threadIdx.x / ACROSS * PORTABLE_ROWS, column = threadIdx.x % ACROSS;
    float sums[PORTABLE_ROWS][PORTABLE_COLUMNS] = {};
    for (u32 first = 0; first < terms; first += PORTABLE_TERMS) {
        load_panel(of_left, left, !left_is_transposed, top, rows, first, terms);
        load_panel(of_right, right, right_is_transposed, side, columns, first, terms);
        __syncthreads();
        EACH(k, PORTABLE_TERMS) EACH(i, PORTABLE_ROWS) EACH(j, PORTABLE_COLUMNS) {
            sums[i][j] = __fmaf_rn(of_left[k][row + i], of_right[k][column + j * ACROSS], sums[i][j]);
        }
        __syncthreads();
    }
    EACH(i, PORTABLE_ROWS) EACH(j, PORTABLE_COLUMNS) {
        u64 y = top + row + i, x = side + column + j * ACROSS;
        if (y < rows && x < columns) output[y * columns + x] = narrow(sums[i][j]);
    }
}
