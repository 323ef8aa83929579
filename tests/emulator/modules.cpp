// The driver's modules and launches.

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "emulator.h"

using namespace emulator;

struct CUfunc_st {
    const Gpu* gpu;
    const Entry* entry;
    size_t most_dynamic_bytes = DEFAULT_SHARED_BYTES;
};

struct CUmod_st {
    const Gpu* gpu;
    void* library;
    std::map<std::string, CUfunc_st> functions = {};
    std::mutex lock = {};
};

static bool is_within_limits(const Launch& launch, const CUfunc_st& function) {
    auto fits = [](Extent it, Extent most) {
        return it.x && it.y && it.z && it.x <= most.x && it.y <= most.y && it.z <= most.z;
    };
    Extent block = launch.block;
    return fits(launch.grid, {INT32_MAX, 65535, 65535}) && fits(block, {1024, 1024, 64}) &&
           block.x * block.y * block.z <= std::min(1024u, launch.entry->most_threads) &&
           launch.shared_bytes <= function.most_dynamic_bytes;
}

// A parameter's copy is aligned for any type.
typedef std::vector<max_align_t> ParameterCopy;

static std::vector<ParameterCopy> copy_parameters(const Entry& entry, void** parameters) {
    std::vector<ParameterCopy> copies;
    for (const Parameter* it = entry.parameters; it->bytes; ++it, ++parameters) {
        copies.emplace_back(it->bytes / sizeof(max_align_t) + 1);
        memcpy(copies.back().data(), *parameters, it->bytes);
        // The host's own memory is within an emulated kernel's reach, but not a real one's.
        const void* target = it->is_pointer ? *(void**)copies.back().data() : nullptr;
        if (target && !is_device_memory(target, 0) && !is_pinned_memory(target, 0))
            die("parameter " + std::to_string(copies.size()) + " of " + entry.name +
                " does not point into this GPU's memory");
    }
    return copies;
}

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    if (CUresult error = context_error()) return error;
    const Gpu* gpu = current_gpu();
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

// The library stays, since its shared variables keep their places.
CUresult cuModuleUnload(CUmodule module) {
    delete module;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    if (CUresult error = context_error()) return error;
    if (module->gpu != current_gpu()) return CUDA_ERROR_INVALID_HANDLE;
    std::lock_guard guard(module->lock);
    auto entry = (const Entry*)dlsym(module->library, (std::string("entry_of_") + name).c_str());
    if (!entry) return CUDA_ERROR_NOT_FOUND;
    *function = &module->functions.try_emplace(name, CUfunc_st{module->gpu, entry}).first->second;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (CUresult error = context_error()) return error;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
        size_t(value) > most_shared_bytes(*function->gpu))
        return CUDA_ERROR_INVALID_VALUE;
    function->most_dynamic_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
    if (CUresult error = context_error()) return error;
    if (function->gpu != current_gpu()) return CUDA_ERROR_INVALID_HANDLE;
    Launch launch = {
        function->gpu, function->entry, {x, y, z}, {threads_x, threads_y, threads_z}, shared_bytes};
    if (extra || !is_within_limits(launch, *function)) return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, [launch, copies = copy_parameters(*launch.entry, parameters)]() mutable {
        static std::map<const void*, bool> seen;
        if (!std::exchange(seen[launch.gpu], true)) record("kernels ran on " + launch.gpu->uuid);
        if (!std::exchange(seen[launch.entry], true))
            record(std::string("launched ") + launch.entry->name);
        void* pointers[MOST_PARAMETERS];
        for (size_t at = 0; at < copies.size(); ++at) pointers[at] = copies[at].data();
        if (CUresult error = run_grid(launch, pointers)) break_context(launch.gpu, error);
        return true;
    });
}
}
