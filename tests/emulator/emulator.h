// What the stand-ins share. They are built into one library, which is linked under each of
// NVIDIA's names. mod.rs describes the variables that they read.
#pragma once

#include <abi.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "device/formats.h"

namespace emulator {

struct Gpu {
    std::string uuid, name;
    int architecture;
    size_t memory_bytes;
    std::vector<Gpu> slices;  // In MIG mode.
};

// All ones are a NaN in every format, and an index beyond any table.
constexpr char POISON = char(0xff);

inline size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// host.cpp
std::string variable(const char* name);
long number(const char* name, long otherwise);
std::vector<std::string> split(const std::string& text, char separator);
const std::vector<Gpu>& gpus_by_bus();
std::vector<Gpu> visible_gpus();
bool has_mismatched_driver();
// Whether a test has switched this fault on. One that was to strike once is then off again.
bool strikes(const Gpu& gpu, const char* fault);
// Appends a line to the file that tests read.
void record(const std::string& line);
// For a mistake in the host's code that the real libraries would answer with a crash or a hang.
[[noreturn]] void die(const std::string& why);
bool is_poison(const char* first, const char* end);

// A seeded order in which to visit `count` things. Only work in a stream may make one.
struct Order {
    uint64_t count, step, start;
    explicit Order(uint64_t count);
    uint64_t operator[](uint64_t index) const { return (start + index * step) % count; }
};

// driver.cpp: the GPU of this thread's context, or null.
const Gpu* current_gpu();
// What any call in this thread's context fails with.
CUresult context_error();
// Fails every later call on the GPU in this process, as an error in a kernel does.
void break_context(const Gpu* gpu, CUresult error);
bool is_broken(const Gpu* gpu);
size_t most_shared_bytes(const Gpu& gpu);
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;

// memory.cpp: whether the bytes lie within one allocation on the current GPU.
bool is_device_memory(const void* first, size_t bytes);
bool is_pinned_memory(const void* first, size_t bytes);
bool has_overrun(const Gpu* gpu);

// streams.cpp. Work is called until it returns true, and not before someone waits, so a missing
// wait gives stale numbers. One piece of work runs at a time.
CUresult enqueue(CUstream stream, std::function<bool()> work);
// Counts as a wait of the host for all that the stream holds.
void count_wait(CUstream stream);
CUresult finish_all_streams();
// Moves on the clock that events read.
void pass_time(std::chrono::minutes time);

struct Launch {
    const Gpu* gpu;
    const Entry* entry;
    Extent grid, block;
    size_t shared_bytes;
};

// grid.cpp: runs the blocks one after another.
CUresult run_grid(const Launch& launch, void** parameters);
unsigned thread_in_block();

// shared.cpp
void begin_shared(const Launch& launch);
void poison_shared();
// Why the block that has just ended misused its shared memory, or null.
const char* misuse_of_shared();
// The bytes at a shared address, which must be aligned to their number.
char* shared_bytes_at(b32 address, size_t bytes);

// copies.cpp
void forget_copies();

// translate.cpp: turns preprocessed CUDA C++ into C++ that follows device/kernel.h.
// Both functions throw a string if they cannot.
std::string translate(const std::string& source, int architecture);

struct AsmOperand {
    std::string constraint, expression;
};
// ptx.cpp: a C++ statement that does what the `asm` statement does.
std::string interpret(const std::string& text, const std::vector<AsmOperand>& operands,
                      int architecture);

}  // namespace emulator
