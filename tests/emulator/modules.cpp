// The driver's modules and launches.

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "emulator.h"
#include "grid.h"

using namespace emulator;

struct CUmod_st {
    const Gpu* gpu;
    void* library;
    bool used = false;
};

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    const Gpu* gpu = current_gpu();
    if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
    int architecture, path_start;
    if (sscanf((const char*)image, "sm_%d %n", &architecture, &path_start) != 1)
        return CUDA_ERROR_INVALID_IMAGE;
    if (architecture / 10 != gpu->architecture / 10 || architecture > gpu->architecture)
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    void* library = dlopen((const char*)image + path_start, RTLD_NOW);
    if (!library) die(dlerror());
    *module = new CUmod_st{gpu, library};
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    dlclose(module->library);
    delete module;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    if (module->gpu != current_gpu()) return CUDA_ERROR_INVALID_HANDLE;
    if (!module->used) record("kernels ran on " + module->gpu->uuid);
    module->used = true;
    *function = (CUfunction)dlsym(module->library, (std::string("entry_of_") + name).c_str());
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
    bool grid_fits = x >= 1 && x <= INT32_MAX && y >= 1 && y <= 65535 && z >= 1 && z <= 65535;
    bool whole_warps = threads >= 32 && threads <= 1024 && threads % 32 == 0;
    if (!grid_fits || !whole_warps || threads_y != 1 || threads_z != 1 || shared_bytes || extra)
        return CUDA_ERROR_INVALID_VALUE;
    const Entry* entry = (const Entry*)function;
    struct {
        uint64_t words[MOST_PARAMETERS][4];
    } copies;
    for (int index = 0; index < MOST_PARAMETERS && entry->sizes[index]; ++index) {
        if (entry->sizes[index] > sizeof copies.words[0]) return CUDA_ERROR_INVALID_VALUE;
        memcpy(copies.words[index], parameters[index], entry->sizes[index]);
    }
    auto run = [=]() mutable {
        void* pointers[MOST_PARAMETERS];
        for (int index = 0; index < MOST_PARAMETERS; ++index) pointers[index] = copies.words[index];
        run_grid(*entry, {x, y, z}, threads, pointers);
        return true;
    };
    return enqueue(stream, run) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
}
