// NVML: every card in the order of the bus, whatever CUDA_VISIBLE_DEVICES says.

#include <cstring>

#include "emulator.h"

using namespace emulator;

namespace {

enum Status {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    GPU_IS_LOST = 15,
    LIB_RM_VERSION_MISMATCH = 18,
};

struct Memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

struct Utilization {
    unsigned gpu, memory;
};

// The sensors read the same on every card, but for one that is too hot. A slice has none.
template <typename T>
Status sense(const Gpu* gpu, T* to, T usual, T when_hot) {
    if (gpu->uuid.rfind("MIG-", 0) == 0) return NOT_SUPPORTED;
    *to = strikes(*gpu, "Hot") ? when_hot : usual;
    return SUCCESS;
}

Status copy(const std::string& text, char* to, unsigned size) {
    if (text.size() >= size) return INSUFFICIENT_SIZE;
    strcpy(to, text.c_str());
    return SUCCESS;
}

}  // namespace

extern "C" {

int nvmlInit_v2() { return has_mismatched_driver() ? LIB_RM_VERSION_MISMATCH : SUCCESS; }
int nvmlShutdown() { return SUCCESS; }
int nvmlSystemGetDriverVersion(char* to, unsigned size) { return copy("580.0.0", to, size); }
int nvmlDeviceGetUUID(const Gpu* gpu, char* to, unsigned size) { return copy(gpu->uuid, to, size); }
int nvmlDeviceGetName(const Gpu* gpu, char* to, unsigned size) { return copy(gpu->name, to, size); }

int nvmlDeviceGetCudaComputeCapability(const Gpu* gpu, int* major, int* minor) {
    *major = gpu->architecture / 10;
    *minor = gpu->architecture % 10;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(const Gpu* gpu, unsigned* current, unsigned* pending) {
    if (gpu->architecture < 80) return NOT_SUPPORTED;
    *current = *pending = !gpu->slices.empty();
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(const Gpu*, unsigned* count) {
    *count = 7;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(const Gpu* gpu, unsigned index, const Gpu** slice) {
    if (index >= gpu->slices.size()) return NOT_FOUND;
    *slice = &gpu->slices[index];
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
    *count = gpus_by_bus().size();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const Gpu** gpu) {
    if (index >= gpus_by_bus().size()) return INVALID_ARGUMENT;
    *gpu = &gpus_by_bus()[index];
    return strikes(**gpu, "Lost") ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(const Gpu* gpu, Memory* memory) {
    if (memory->version != (sizeof(Memory) | 2 << 24)) return INVALID_ARGUMENT;
    memory->total = gpu->memory_bytes;
    memory->used = memory->total / 4;
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, const Gpu** found) {
    *found = nullptr;
    for (const Gpu& gpu : gpus_by_bus()) {
        if (gpu.uuid == uuid) *found = &gpu;
        for (const Gpu& slice : gpu.slices)
            if (slice.uuid == uuid) *found = &slice;
    }
    return *found ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(const Gpu* gpu, Utilization* percent) {
    return sense(gpu, percent, {87, 40}, {100, 20});
}

int nvmlDeviceGetTemperature(const Gpu* gpu, int sensor, unsigned* celsius) {
    return sensor == 0 ? sense(gpu, celsius, 61u, 93u) : INVALID_ARGUMENT;
}

int nvmlDeviceGetPowerUsage(const Gpu* gpu, unsigned* milliwatts) {
    return sense(gpu, milliwatts, 312'400u, 180'000u);
}

int nvmlDeviceGetEnforcedPowerLimit(const Gpu* gpu, unsigned* milliwatts) {
    return sense(gpu, milliwatts, 400'000u, 400'000u);
}

// Clock 1 is the multiprocessors'.
int nvmlDeviceGetClockInfo(const Gpu* gpu, int clock, unsigned* megahertz) {
    return clock == 1 ? sense(gpu, megahertz, 1410u, 480u) : NOT_SUPPORTED;
}

// 4 is the power limit, 8 a slowdown by the hardware, and 64 says that heat is its cause.
int nvmlDeviceGetCurrentClocksThrottleReasons(const Gpu* gpu, unsigned long long* reasons) {
    return sense(gpu, reasons, 4ull, 8ull | 64);
}
}
