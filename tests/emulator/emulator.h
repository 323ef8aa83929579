// What the stand-ins share. They are built into one library, which is linked under each of
// NVIDIA's names. mod.rs describes the variables that they read.
#pragma once

#include <abi.h>

#include <functional>
#include <string>
#include <vector>

namespace emulator {

struct Gpu {
    std::string uuid, name;
    int architecture;
};

constexpr size_t MEMORY_BYTES = size_t(1) << 30;

// host.cpp
std::string variable(const char* name);
std::vector<std::string> split(const std::string& text, char separator);
const std::vector<Gpu>& gpus_by_bus();
std::vector<Gpu> visible_gpus();
bool has_mismatched_driver();
// Appends a line to the file that tests read.
void record(const std::string& line);
// For a mistake that a real GPU would answer with wrong numbers or a hang.
[[noreturn]] void die(const std::string& why);

// driver.cpp: the GPU of this thread's context, or null.
const Gpu* current_gpu();

// memory.cpp: whether the bytes lie within one allocation on the current GPU.
bool is_device_memory(const void* first, size_t bytes);

// streams.cpp. Work is called until it returns true, and not before someone waits for it, so a
// missing wait gives stale numbers. False if the stream is not of the current GPU.
bool enqueue(CUstream stream, std::function<bool()> work);
void finish_all_streams();

}  // namespace emulator
