// Between the stand-in driver and the kernels that the stand-in NVRTC has compiled. Like a
// kernel, it includes nothing.
#pragma once
#pragma GCC visibility push(default)

struct Extent {
    unsigned x, y, z;
};
extern Extent threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

typedef unsigned short b16;
typedef unsigned b32;
typedef unsigned long long b64;

constexpr unsigned LANES = 32, EVERY_LANE = 0xffffffff;
constexpr int MOST_PARAMETERS = 32;

struct Parameter {
    unsigned bytes;
    bool is_pointer;
};

struct Entry {
    const char* name;
    unsigned most_threads;
    void (*call)(void** parameters);
    Parameter parameters[MOST_PARAMETERS + 1];  // Then zeros.
};

// grid.cpp
// Ends the kernel, and leaves its GPU with an error.
[[noreturn]] void trap(const char* why);
// Returns how many threads voted.
int wait_for_block(int line, bool vote);
// Waits for the lanes of `mask`, and then calls `operation` once with each lane's operands, which
// are null for a lane that is not among them or has returned.
void converge(unsigned mask, void* operands, void (*operation)(void** operands));

// shared.cpp
void* place_shared(b64 bytes, b64 alignment);
// Counts a variable as the running block's, and poisons it if it is new to the block.
bool use_shared(const volatile void* variable);
void* dynamic_shared();
b32 shared_address(const volatile void* pointer);

// warps.cpp
enum Shuffle { INDEXED, UP, DOWN, BUTTERFLY };
b64 shuffle(Shuffle kind, unsigned mask, b64 value, unsigned lane, unsigned width);
unsigned ballot(unsigned mask, bool vote);

// warps.cpp and copies.cpp: PTX's instructions, on the bits of their registers.
namespace ptx {
enum Format { F16, BF16 };
void mma(Format format, int depth, const b32* a, const b32* b, b32* sums);
void ldmatrix(int count, bool transposed, b32 address, b32* fragments);
void cp_async(b32 to, b64 from, b32 bytes, b32 bytes_read);
void cp_async_commit_group();
void cp_async_wait_group(b32 newest_left);
}  // namespace ptx

}  // namespace emulator

#pragma GCC visibility pop
