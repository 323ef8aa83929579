// The driver's devices and contexts.

#include <atomic>
#include <cstdio>

#include "emulator.h"

using namespace emulator;

struct CUctx_st {
    Gpu gpu;
    std::atomic<int> holders{0};
    std::atomic<CUresult> error{CUDA_SUCCESS};
};

static std::atomic<bool> initialised;
static thread_local CUcontext current;

static const std::vector<CUcontext>& contexts() {
    static const std::vector<CUcontext> contexts = [] {
        std::vector<CUcontext> contexts;
        for (const Gpu& gpu : visible_gpus()) contexts.push_back(new CUctx_st{gpu});
        return contexts;
    }();
    return contexts;
}

const Gpu* emulator::current_gpu() { return current && current->holders ? &current->gpu : nullptr; }

CUresult emulator::context_error() {
    return current_gpu() ? current->error.load() : CUDA_ERROR_INVALID_CONTEXT;
}

static CUctx_st& context_of(const Gpu* gpu) {
    for (CUcontext context : contexts())
        if (&context->gpu == gpu) return *context;
    die("a GPU has no context");
}

void emulator::break_context(const Gpu* gpu, CUresult error) { context_of(gpu).error = error; }

bool emulator::is_broken(const Gpu* gpu) { return context_of(gpu).error != CUDA_SUCCESS; }

// What a block may ask for, from the programming guide's table of compute capabilities.
size_t emulator::most_shared_bytes(const Gpu& gpu) {
    switch (gpu.architecture) {
        case 70: return 96 << 10;
        case 75: return 64 << 10;
        case 80: return 163 << 10;
        case 86:
        case 89:
        case 120: return 99 << 10;
        case 90:
        case 100: return 227 << 10;
        default: return DEFAULT_SHARED_BYTES;
    }
}

// Negative for one that is not modelled.
static int attribute_of(const Gpu& gpu, CUdevice_attribute attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return gpu.architecture / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return gpu.architecture % 10;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
            return number("COORD_EMULATOR_MULTIPROCESSORS", 3);
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return most_shared_bytes(gpu);
        default: return -1;
    }
}

template <typename Body>
static CUresult with_device(CUdevice device, Body body) {
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
    if (size_t(device) >= contexts().size()) return CUDA_ERROR_INVALID_DEVICE;
    body(*contexts()[device]);
    return CUDA_SUCCESS;
}

extern "C" {

CUresult cuDriverGetVersion(int* version) {
    *version = number("COORD_EMULATOR_DRIVER", 13000);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAMED(code) \
    case code: *name = #code; return CUDA_SUCCESS
    switch (error) {
        NAMED(CUDA_ERROR_INVALID_VALUE);
        NAMED(CUDA_ERROR_OUT_OF_MEMORY);
        NAMED(CUDA_ERROR_INVALID_HANDLE);
        NAMED(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAMED(CUDA_ERROR_MISALIGNED_ADDRESS);
        NAMED(CUDA_ERROR_UNKNOWN);
        default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuInit(unsigned flags) {
    if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
    if (has_mismatched_driver()) return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    if (contexts().empty()) return CUDA_ERROR_NO_DEVICE;
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    return with_device(0, [&](CUctx_st&) { *count = contexts().size(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return with_device(ordinal, [&](CUctx_st&) { *device = ordinal; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
    return with_device(device,
                       [&](CUctx_st& it) { snprintf(name, size, "%s", it.gpu.name.c_str()); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
    return with_device(device, [&](CUctx_st& it) {
        size_t at = 3;
        for (char& byte : uuid->bytes) {
            at += it.gpu.uuid[at] == '-';
            byte = std::stoi(it.gpu.uuid.substr(at, 2), nullptr, 16);
            at += 2;
        }
    });
}

CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice device) {
    return with_device(device, [&](CUctx_st& it) { *bytes = it.gpu.memory_bytes; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    CUresult result =
        with_device(device, [&](CUctx_st& it) { *value = attribute_of(it.gpu, attribute); });
    return result == CUDA_SUCCESS && *value < 0 ? CUDA_ERROR_INVALID_VALUE : result;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    if (CUresult error = with_device(device, [&](CUctx_st& it) { *context = &it; })) return error;
    if (strikes((*context)->gpu, "Lost")) return CUDA_ERROR_UNKNOWN;
    ++(*context)->holders;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    return with_device(device, [&](CUctx_st& it) {
        if (--it.holders < 0) die("a context was released twice");
    });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return current_gpu() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSynchronize() { return finish_all_streams(); }
}
