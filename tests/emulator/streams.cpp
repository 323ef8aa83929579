// Streams and events. Nothing runs until the host waits. Most waits then run only the work that
// they depend on, so a reader that lacks a wait sees stale numbers. Some first let the streams
// race ahead in a seeded order, so a writer that lacks one destroys what is still needed.

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "emulator.h"

using namespace emulator;

// A stream is never freed, so that its work and the events that point to it stay valid.
struct CUstream_st {
    const Gpu* gpu;
    bool destroyed = false;
    std::deque<std::function<bool()>> waiting = {};
    size_t done = 0, awaited = 0;

    size_t given() const { return done + waiting.size(); }

    // Whether the first `count` pieces of work are done, after running all of them that can run.
    bool reach(size_t count) {
        for (; done < count && !is_broken(gpu) && waiting.front()(); ++done) waiting.pop_front();
        return done >= count;
    }
};

struct CUevent_st {
    const Gpu* gpu;
    bool is_timed;
    CUstream stream = nullptr;
    size_t position = 0;
    std::shared_ptr<std::chrono::steady_clock::time_point> time = nullptr;
};

namespace {

constexpr useconds_t POLL_MICROSECONDS = 200;

std::mutex streams_lock;
std::vector<CUstream> streams;
std::set<const Gpu*> hung;
bool has_new_work;

CUresult check_stream(CUstream stream) {
    if (CUresult error = context_error()) return error;
    bool usable = stream && !stream->destroyed && stream->gpu == current_gpu();
    return usable ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// Polling for the same work again is the same wait, and finding it done is none.
void note_wait(CUstream stream, size_t position, const char* call) {
    if (position <= std::max(stream->done, stream->awaited)) return;
    stream->awaited = position;
    record("wait on " + stream->gpu->uuid + " in " + call);
}

void race_ahead(const Gpu* gpu) {
    Order order(streams.size());
    for (size_t turn = 0; turn < order.count; ++turn)
        if (CUstream it = streams[order[turn]]; it->gpu == gpu) it->reach(it->given());
}

CUresult poll(CUstream stream, size_t position, const char* call) {
    std::lock_guard guard(streams_lock);
    if (CUresult error = context_error()) return error;
    if (!stream || stream->done >= position) return CUDA_SUCCESS;
    note_wait(stream, position, call);
    if (strikes(*stream->gpu, "Lost")) break_context(stream->gpu, CUDA_ERROR_UNKNOWN);
    if (!hung.count(stream->gpu) && strikes(*stream->gpu, "Hung")) hung.insert(stream->gpu);
    bool reached = false;
    if (!hung.count(stream->gpu)) {
        if (std::exchange(has_new_work, false) && Order(3)[0] == 0) race_ahead(stream->gpu);
        reached = stream->reach(position);
    }
    if (CUresult error = context_error()) return error;
    return reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult await(CUstream stream, size_t position, const char* call) {
    for (;; usleep(POLL_MICROSECONDS))
        if (CUresult it = poll(stream, position, call); it != CUDA_ERROR_NOT_READY) return it;
}

CUresult at_end_of(CUstream stream, decltype(poll) wait, const char* call) {
    std::unique_lock guard(streams_lock);
    if (CUresult error = check_stream(stream)) return error;
    size_t position = stream->given();
    guard.unlock();
    return wait(stream, position, call);
}

std::atomic<long> skipped_minutes{0};

}  // namespace

void emulator::pass_time(std::chrono::minutes time) { skipped_minutes += time.count(); }

CUresult emulator::enqueue(CUstream stream, std::function<bool()> work) {
    std::lock_guard guard(streams_lock);
    if (CUresult error = check_stream(stream)) return error;
    stream->waiting.push_back(std::move(work));
    has_new_work = true;
    return CUDA_SUCCESS;
}

void emulator::count_wait(CUstream stream) {
    std::lock_guard guard(streams_lock);
    note_wait(stream, stream->given(), "a pageable copy");
}

CUresult emulator::finish_all_streams() {
    std::vector<std::pair<CUstream, size_t>> ends;
    {
        std::lock_guard guard(streams_lock);
        for (CUstream it : streams)
            if (it->gpu == current_gpu()) ends.push_back({it, it->given()});
    }
    for (;; usleep(POLL_MICROSECONDS)) {
        bool idle = true;
        for (auto [stream, position] : ends)
            idle &= poll(stream, position, "a wait for all streams") != CUDA_ERROR_NOT_READY;
        if (idle) return context_error();
    }
}

extern "C" {

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
    if (CUresult error = context_error()) return error;
    if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    std::lock_guard guard(streams_lock);
    streams.push_back(*stream = new CUstream_st{current_gpu()});
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    std::lock_guard guard(streams_lock);
    if (CUresult error = check_stream(stream)) return error;
    stream->destroyed = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) { return at_end_of(stream, poll, __func__); }

CUresult cuStreamSynchronize(CUstream stream) { return at_end_of(stream, await, __func__); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
    if (variable("COORD_EMULATOR_DROP") == __func__) return CUDA_SUCCESS;
    return enqueue(stream, [it = *event] { return !it.stream || it.stream->reach(it.position); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    if (CUresult error = context_error()) return error;
    if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING))
        return CUDA_ERROR_INVALID_VALUE;
    *event = new CUevent_st{current_gpu(), !(flags & CU_EVENT_DISABLE_TIMING)};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    std::lock_guard guard(streams_lock);
    if (CUresult error = check_stream(stream)) return error;
    if (event->gpu != stream->gpu) return CUDA_ERROR_INVALID_HANDLE;
    if (event->is_timed) {
        event->time = std::make_shared<std::chrono::steady_clock::time_point>();
        stream->waiting.push_back([time = event->time] {
            *time = std::chrono::steady_clock::now() + std::chrono::minutes(skipped_minutes);
            return true;
        });
    }
    event->stream = stream;
    event->position = stream->given();
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) { return poll(event->stream, event->position, __func__); }

CUresult cuEventSynchronize(CUevent event) {
    return await(event->stream, event->position, __func__);
}

// CUDA 13's header gives this name to a second version, and its driver keeps the first.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    std::lock_guard guard(streams_lock);
    if (!start->time || !end->time) return CUDA_ERROR_INVALID_HANDLE;
    for (CUevent event : {start, end})
        if (event->stream->done < event->position) return CUDA_ERROR_NOT_READY;
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return CUDA_SUCCESS;
}
}
