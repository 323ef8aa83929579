// The driver's devices and contexts.

#include <atomic>
#include <cstdio>

#include "emulator.h"

using namespace emulator;

struct CUctx_st {
    Gpu gpu;
    std::atomic<int> holders{0};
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

template <typename Body>
static CUresult with_device(CUdevice device, Body body) {
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
    if (size_t(device) >= contexts().size()) return CUDA_ERROR_INVALID_DEVICE;
    body(*contexts()[device]);
    return CUDA_SUCCESS;
}

extern "C" {

CUresult cuDriverGetVersion(int* version) {
    *version = 13000;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "emulated";
    return CUDA_SUCCESS;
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
    return with_device(device, [&](CUctx_st&) { *bytes = MEMORY_BYTES; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    if (!major && attribute != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        return CUDA_ERROR_INVALID_VALUE;
    return with_device(device, [&](CUctx_st& it) {
        *value = major ? it.gpu.architecture / 10 : it.gpu.architecture % 10;
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return with_device(device, [&](CUctx_st& it) {
        ++it.holders;
        *context = &it;
    });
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

CUresult cuCtxSynchronize() {
    if (!current_gpu()) return CUDA_ERROR_INVALID_CONTEXT;
    finish_all_streams();
    return CUDA_SUCCESS;
}
}
