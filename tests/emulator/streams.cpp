// Streams and events. Work runs as late as the program's waits allow.

#include <unistd.h>

#include <deque>
#include <mutex>

#include "emulator.h"

using namespace emulator;

// A stream is never freed, so that its work and the events that point to it stay valid.
struct CUstream_st {
    const Gpu* gpu;
    std::deque<std::function<bool()>> waiting = {};
    size_t done = 0;

    size_t given() const { return done + waiting.size(); }

    // Whether the first `count` pieces of work are done, after running all of them that can run.
    bool reach(size_t count) {
        for (; done < count && waiting.front()(); ++done) waiting.pop_front();
        return done >= count;
    }
};

struct CUevent_st {
    CUstream stream = nullptr;
    size_t position = 0;
};

static std::mutex streams_lock;
static std::vector<CUstream> streams;

static bool is_usable(CUstream stream) {
    return stream && stream->gpu && stream->gpu == current_gpu();
}

bool emulator::enqueue(CUstream stream, std::function<bool()> work) {
    std::lock_guard guard(streams_lock);
    if (is_usable(stream)) stream->waiting.push_back(std::move(work));
    return is_usable(stream);
}

void emulator::finish_all_streams() {
    for (;; usleep(50)) {
        std::lock_guard guard(streams_lock);
        bool idle = true;
        for (CUstream stream : streams) idle &= stream->reach(stream->given());
        if (idle) return;
    }
}

extern "C" {

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
    if (!current_gpu()) return CUDA_ERROR_INVALID_CONTEXT;
    if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    std::lock_guard guard(streams_lock);
    streams.push_back(*stream = new CUstream_st{current_gpu()});
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    std::lock_guard guard(streams_lock);
    if (!is_usable(stream)) return CUDA_ERROR_INVALID_HANDLE;
    stream->gpu = nullptr;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    std::lock_guard guard(streams_lock);
    if (!is_usable(stream)) return CUDA_ERROR_INVALID_HANDLE;
    return stream->reach(stream->given()) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    CUresult result;
    while ((result = cuStreamQuery(stream)) == CUDA_ERROR_NOT_READY) usleep(50);
    return result;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    if (!current_gpu()) return CUDA_ERROR_INVALID_CONTEXT;
    if (flags != CU_EVENT_DISABLE_TIMING) return CUDA_ERROR_INVALID_VALUE;
    *event = new CUevent_st;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    std::lock_guard guard(streams_lock);
    if (!is_usable(stream)) return CUDA_ERROR_INVALID_HANDLE;
    *event = {stream, stream->given()};
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
    auto wait = [mark = *event] { return !mark.stream || mark.stream->reach(mark.position); };
    return enqueue(stream, wait) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
}
