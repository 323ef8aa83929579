// Device memory is host memory that starts out as NaNs, between two pages that cannot be touched.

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
constexpr char POISON = char(0xff);

struct Allocation {
    const Gpu* gpu;
    size_t bytes;
    char* mapping;
    size_t mapped;
};

std::mutex allocations_lock;
std::map<const char*, Allocation> allocations;
const size_t page = sysconf(_SC_PAGESIZE);

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

bool is_untouched(const char* first, const char* end) {
    return std::all_of(first, end, [](char byte) { return byte == POISON; });
}

CUresult queue_access(CUdeviceptr device, size_t bytes, CUstream stream,
                      std::function<bool()> work) {
    if (!current_gpu()) return CUDA_ERROR_INVALID_CONTEXT;
    if (!is_device_memory((void*)device, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, work) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

}  // namespace

bool emulator::is_device_memory(const void* first, size_t bytes) {
    std::lock_guard guard(allocations_lock);
    auto after = allocations.upper_bound((const char*)first);
    if (after == allocations.begin()) return false;
    auto& [start, allocation] = *--after;
    return allocation.gpu == current_gpu() && (char*)first + bytes <= start + allocation.bytes;
}

extern "C" {

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
    if (!current_gpu()) return CUDA_ERROR_INVALID_CONTEXT;
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    std::lock_guard guard(allocations_lock);
    size_t free = MEMORY_BYTES;
    for (auto& [start, other] : allocations) free -= other.gpu == current_gpu() ? other.bytes : 0;
    if (bytes > free) return CUDA_ERROR_OUT_OF_MEMORY;
    size_t usable = round_up(bytes, page), mapped = usable + 2 * page;
    char* mapping = (char*)mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping + page, usable, PROT_READ | PROT_WRITE) != 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    memset(mapping + page, POISON, usable);
    char* start = mapping + page + usable - round_up(bytes, ALIGNMENT);
    allocations[start] = {current_gpu(), bytes, mapping, mapped};
    *address = (CUdeviceptr)start;
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    finish_all_streams();
    std::lock_guard guard(allocations_lock);
    auto found = allocations.find((char*)address);
    if (found == allocations.end()) die("memory was freed that is not allocated");
    auto& [start, it] = *found;
    if (!is_untouched(it.mapping + page, start) ||
        !is_untouched(start + it.bytes, it.mapping + it.mapped - page))
        die("memory next to an allocation was overwritten");
    munmap(it.mapping, it.mapped);
    allocations.erase(found);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    if (to % 4 != 0) return CUDA_ERROR_INVALID_VALUE;
    return queue_access(to, 4 * count, stream, [=] {
        std::fill_n((unsigned*)to, count, value);
        return true;
    });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return queue_access(to, bytes, stream, [=] {
        memcpy((void*)to, from, bytes);
        return true;
    });
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return queue_access(from, bytes, stream, [=] {
        memcpy(to, (void*)from, bytes);
        return true;
    });
}
}
