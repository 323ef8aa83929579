// What the lanes of a warp do together, as the PTX manual describes shfl.sync, vote.sync, mma and
// ldmatrix. In the last two, lane 4 g + t belongs to group g and is its thread t.

#include <cstring>

#include "emulator.h"

using namespace emulator;

namespace {

struct Exchange {
    b64 given, taken;
    unsigned source;
};

void exchange(void** lanes) {
    for (unsigned lane = 0; lane < LANES; ++lane) {
        Exchange* own = (Exchange*)lanes[lane];
        if (!own) continue;
        // What an absent lane gives is undefined.
        own->taken = lanes[own->source] ? ((Exchange*)lanes[own->source])->given : ~0ull;
    }
}

void count_votes(void** lanes) {
    unsigned votes = 0;
    for (unsigned lane = 0; lane < LANES; ++lane)
        if (lanes[lane]) votes |= *(unsigned*)lanes[lane] << lane;
    for (unsigned lane = 0; lane < LANES; ++lane)
        if (lanes[lane]) *(unsigned*)lanes[lane] = votes;
}

struct Aligned {
    bool done = false;
};

// An instruction that is `.aligned` needs every lane of the warp.
template <typename Operands, void (*OPERATION)(Operands**)>
void with_whole_warp(Operands& operands) {
    converge(EVERY_LANE, &operands, [](void** lanes) {
        for (unsigned lane = 0; lane < LANES; ++lane)
            if (!lanes[lane]) return;
        OPERATION((Operands**)lanes);
        for (unsigned lane = 0; lane < LANES; ++lane) ((Operands*)lanes[lane])->done = true;
    });
    if (!operands.done) trap("an instruction for a whole warp lacks some lanes");
}

struct Product : Aligned {
    int depth;
    const b32 *a, *b;
    b32* sums;
};

// D (16 x 8) = A (16 x depth) B (depth x 8) + C. A register holds two neighbours along the depth,
// the earlier one in its low half.
template <float (*WIDEN)(b16)>
void multiply_fragments(Product** lanes) {
    typedef float Row __attribute__((vector_size(32)));
    int depth = lanes[0]->depth;
    float a[16][16], b[16][8], d[16][8];
    for (unsigned lane = 0; lane < LANES; ++lane) {
        const Product& own = *lanes[lane];
        unsigned group = lane / 4, pair = 2 * (lane % 4);
        for (int index = 0; index < depth / 4; ++index) {
            float* to = &a[group + 8 * (index % 2)][pair + 8 * (index / 2)];
            to[0] = WIDEN(own.a[index]);
            to[1] = WIDEN(own.a[index] >> 16);
        }
        for (int index = 0; index < depth / 8; ++index) {
            b[pair + 8 * index][group] = WIDEN(own.b[index]);
            b[pair + 8 * index + 1][group] = WIDEN(own.b[index] >> 16);
        }
        memcpy(&d[group][pair], own.sums, 8);
        memcpy(&d[group + 8][pair], own.sums + 2, 8);
    }
    for (int row = 0; row < 16; ++row) {
        Row sum, factor;
        memcpy(&sum, d[row], sizeof sum);
        for (int k = 0; k < depth; ++k) {
            memcpy(&factor, b[k], sizeof factor);
            sum += a[row][k] * factor;
        }
        memcpy(d[row], &sum, sizeof sum);
    }
    for (unsigned lane = 0; lane < LANES; ++lane) {
        memcpy(lanes[lane]->sums, &d[lane / 4][2 * (lane % 4)], 8);
        memcpy(lanes[lane]->sums + 2, &d[lane / 4 + 8][2 * (lane % 4)], 8);
    }
}

struct Load : Aligned {
    int count;
    bool transposed;
    const b16* row;
    b32* fragments;
};

// Lanes 8 m to 8 m + 7 name the rows of matrix m. Group g receives its row g, or its column g.
void load_matrices(Load** lanes) {
    for (int matrix = 0; matrix < lanes[0]->count; ++matrix) {
        Load** rows = lanes + 8 * matrix;
        for (unsigned lane = 0; lane < LANES; ++lane) {
            unsigned group = lane / 4, pair = 2 * (lane % 4);
            auto element = [&](unsigned at) -> b32 {
                return lanes[0]->transposed ? rows[at]->row[group] : rows[group]->row[at];
            };
            lanes[lane]->fragments[matrix] = element(pair) | element(pair + 1) << 16;
        }
    }
}

}  // namespace

b64 emulator::shuffle(Shuffle kind, unsigned mask, b64 value, unsigned lane, unsigned width) {
    if (width == 0 || width > LANES || (width & (width - 1))) trap("a shuffle's width is wrong");
    int own = thread_in_block() % LANES, first = own & -width, last = first + width - 1;
    int by = lane % LANES, source = first + by % width;
    if (kind == UP) source = own - by >= first ? own - by : own;
    if (kind == DOWN) source = own + by <= last ? own + by : own;
    if (kind == BUTTERFLY) source = (own ^ by) <= last ? own ^ by : own;
    Exchange operands = {value, 0, unsigned(source)};
    converge(mask, &operands, exchange);
    return operands.taken;
}

unsigned emulator::ballot(unsigned mask, bool vote) {
    unsigned votes = vote;
    converge(mask, &votes, count_votes);
    return votes;
}

void ptx::mma(Format format, int depth, const b32* a, const b32* b, b32* sums) {
    Product operands = {{}, depth, a, b, sums};
    if (format == F16)
        with_whole_warp<Product, multiply_fragments<from_f16>>(operands);
    else
        with_whole_warp<Product, multiply_fragments<from_bf16>>(operands);
}

void ptx::ldmatrix(int count, bool transposed, b32 address, b32* fragments) {
    // Turing wants a valid address even of a lane whose row is not read.
    Load operands = {{}, count, transposed, (b16*)shared_bytes_at(address, 16), fragments};
    with_whole_warp<Load, load_matrices>(operands);
}
