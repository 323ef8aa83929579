// Device memory and pinned memory are host memory that starts out as poison, between two pages
// that cannot be touched.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "emulator.h"

using namespace emulator;

namespace {

constexpr size_t ALIGNMENT = 256;
constexpr const Gpu* PINNED = nullptr;

struct Allocation {
    const Gpu* gpu;
    size_t bytes;
    char *first_page, *guard;

    // Whether the poison on either side is whole, as far as `reach` before the start.
    bool has_clean_edges(const char* start, size_t reach) const {
        const char* before = start - std::min<size_t>(reach, start - first_page);
        return is_poison(before, start) && is_poison(start + bytes, guard);
    }
};

std::mutex allocations_lock;
std::map<const char*, Allocation> allocations;
const size_t page = sysconf(_SC_PAGESIZE);

size_t free_bytes(const Gpu* gpu) {
    size_t free = gpu->memory_bytes;
    for (auto& [start, it] : allocations) free -= it.gpu == gpu ? round_up(it.bytes, ALIGNMENT) : 0;
    return free;
}

CUresult allocate(const Gpu* gpu, size_t bytes, void** address) {
    if (CUresult error = context_error()) return error;
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    std::lock_guard guard(allocations_lock);
    if (gpu && (bytes > free_bytes(gpu) || strikes(*gpu, "Full"))) return CUDA_ERROR_OUT_OF_MEMORY;
    size_t usable = round_up(bytes, page);
    char* mapping =
        (char*)mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping + page, usable, PROT_READ | PROT_WRITE) != 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    char *first = mapping + page, *start = first + usable - round_up(bytes, ALIGNMENT);
    memset(first, POISON, usable);
    allocations[start] = {gpu, bytes, first, first + usable};
    if (gpu && number("COORD_EMULATOR_RECORD_MEMORY", 0))
        record("in use on " + gpu->uuid + ": " + std::to_string(gpu->memory_bytes - free_bytes(gpu)));
    *address = start;
    return CUDA_SUCCESS;
}

// Like the real calls, it waits for the whole GPU.
CUresult release(const Gpu* gpu, const void* address) {
    if (CUresult error = finish_all_streams()) return error;
    std::lock_guard guard(allocations_lock);
    auto found = allocations.find((char*)address);
    if (found == allocations.end() || found->second.gpu != gpu)
        die("memory was freed that is not allocated");
    auto& [start, it] = *found;
    if (!it.has_clean_edges(start, page)) die("memory next to an allocation was overwritten");
    munmap(it.first_page - page, it.guard - it.first_page + 2 * page);
    allocations.erase(found);
    return CUDA_SUCCESS;
}

bool lies_on(const Gpu* gpu, const void* first, size_t bytes) {
    std::lock_guard guard(allocations_lock);
    auto after = allocations.upper_bound((const char*)first);
    if (after == allocations.begin()) return false;
    auto& [start, allocation] = *--after;
    return allocation.gpu == gpu && (char*)first + bytes <= start + allocation.bytes;
}

CUresult queue_access(CUdeviceptr device, size_t bytes, CUstream stream,
                      std::function<bool()> work) {
    if (CUresult error = context_error()) return error;
    if (!is_device_memory((void*)device, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, work);
}

template <typename T>
CUresult queue_fill(CUdeviceptr to, T value, size_t count, CUstream stream) {
    if (to % sizeof(T) != 0) return CUDA_ERROR_INVALID_VALUE;
    return queue_access(to, sizeof(T) * count, stream, [=] {
        std::fill_n((T*)to, count, value);
        return true;
    });
}

// The driver may or may not hold the host up for a copy of pageable memory, so that counts as a
// wait, and cannot be relied on as one.
CUresult queue_copy(void* to, const void* from, size_t bytes, bool to_device, CUstream stream) {
    const void *device = to_device ? to : from, *host = to_device ? from : to;
    bool pinned = is_pinned_memory(host, 1);
    if (pinned && !is_pinned_memory(host, bytes)) return CUDA_ERROR_INVALID_VALUE;
    CUresult result = queue_access((CUdeviceptr)device, bytes, stream, [=] {
        memcpy(to, from, bytes);
        return true;
    });
    if (result == CUDA_SUCCESS && !pinned) count_wait(stream);
    return result;
}

}  // namespace

bool emulator::is_device_memory(const void* first, size_t bytes) {
    return current_gpu() && lies_on(current_gpu(), first, bytes);
}

bool emulator::is_pinned_memory(const void* first, size_t bytes) {
    return lies_on(PINNED, first, bytes);
}

bool emulator::has_overrun(const Gpu* gpu) {
    std::lock_guard guard(allocations_lock);
    for (auto& [start, it] : allocations)
        if (it.gpu == gpu && !it.has_clean_edges(start, 64)) return true;
    return false;
}

extern "C" {

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
    return allocate(current_gpu(), bytes, (void**)address);
}

CUresult cuMemFree_v2(CUdeviceptr address) { return release(current_gpu(), (void*)address); }

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
    if (flags & ~(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_WRITECOMBINED))
        return CUDA_ERROR_INVALID_VALUE;
    return allocate(PINNED, bytes, address);
}

CUresult cuMemAllocHost_v2(void** address, size_t bytes) {
    return allocate(PINNED, bytes, address);
}

CUresult cuMemFreeHost(void* address) { return release(PINNED, address); }

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
    if (CUresult error = context_error()) return error;
    std::lock_guard guard(allocations_lock);
    *free = free_bytes(current_gpu());
    *total = current_gpu()->memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
    return queue_fill(to, value, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
    return queue_fill(to, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    return queue_fill(to, value, count, stream);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return queue_copy((void*)to, from, bytes, true, stream);
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return queue_copy(to, (void*)from, bytes, false, stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    bool overlap = to < from + bytes && from < to + bytes;
    if (overlap || !is_device_memory((void*)from, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return queue_access(to, bytes, stream, [=] {
        memcpy((void*)to, (void*)from, bytes);
        return true;
    });
}
}
