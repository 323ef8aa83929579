// Between the stand-in driver and the kernels that the stand-in NVRTC has compiled.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct Extent {
    unsigned x, y, z;
};
extern Extent threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int MOST_PARAMETERS = 16;

struct Entry {
    size_t sizes[MOST_PARAMETERS];  // Of each parameter, then zeros.
    void (*call)(void** parameters);
};

// Runs the blocks one after another.
void run_grid(const Entry& entry, Extent grid, unsigned threads, void** parameters);

void wait_for_block();
// Waits for the whole warp, and returns the value that each lane gave.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value);

}  // namespace emulator
