// NCCL: the ranks' processes meet in a mapped file and pass data through it, a piece at a time.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "emulator.h"

using namespace emulator;

constexpr int MOST_RANKS = 8;
constexpr size_t PIECE_BYTES = 128 << 10;

struct Call {
    size_t count;
    ncclDataType_t type;
    int root;  // -1 for a sum.
};

struct Member {
    char gpu[48];
    Call call;
    // It rises on joining, and then twice for each piece: once written, and once read.
    std::atomic<uint64_t> progress;
    std::atomic<bool> aborted;
    alignas(8) char piece[PIECE_BYTES];
};

static thread_local const char* last_error = "";

static ncclResult_t fail(ncclResult_t result, const char* why) {
    last_error = why;
    return result;
}

// It is never freed, so that work in a stream may outlive an abort.
struct ncclComm {
    const Gpu* gpu;
    Member* members;
    int rank, ranks;
    std::atomic<ncclResult_t> error{ncclSuccess};

    Member& own() { return members[rank]; }

    bool all_have_caught_up() {
        bool all = true;
        for (Member* other = members; other < members + ranks; ++other) {
            bool gone = other->aborted, behind = other->progress < own().progress;
            if (gone && behind) error = ncclRemoteError;
            all &= !behind;
        }
        return all;
    }

    template <typename T>
    void sum(char* to, size_t bytes) {
        for (size_t index = 0; index < bytes / sizeof(T); ++index) {
            T total = 0;
            for (int other = 0; other < ranks; ++other) total += ((T*)members[other].piece)[index];
            ((T*)to)[index] = total;
        }
    }

    void combine(Call call, char* to, size_t bytes) {
        for (Member* other = members; other < members + ranks; ++other)
            if (memcmp(&other->call, &call, sizeof call)) die("the ranks make different calls");
        if (call.root >= 0)
            memcpy(to, members[call.root].piece, bytes);
        else if (call.type == ncclFloat32)
            sum<float>(to, bytes);
        else
            sum<uint64_t>(to, bytes);
    }

    ncclResult_t start(Call call, const void* from, void* to, CUstream stream) {
        if (own().aborted) die("a communicator was used after its abort");
        size_t size = call.type == ncclUint64 ? 8 : 4, bytes = call.count * size;
        if (gpu != current_gpu() || !is_device_memory(from, bytes) ||
            !is_device_memory(to, bytes) || (uintptr_t)from % size != 0 ||
            (uintptr_t)to % size != 0)
            return fail(ncclInvalidArgument, "the buffers are not on the communicator's GPU");
        auto work = [=, done = size_t(0)]() mutable {
            while (done < bytes && !own().aborted) {
                // As on a GPU, the stream stays busy after an error until the abort.
                if (!all_have_caught_up()) return false;
                size_t piece = std::min(PIECE_BYTES, bytes - done);
                if (own().progress % 2 == 1) {
                    own().call = call;
                    memcpy(own().piece, (const char*)from + done, piece);
                } else {
                    combine(call, (char*)to + done, piece);
                    done += piece;
                }
                ++own().progress;
            }
            return true;
        };
        return enqueue(stream, work) ? ncclSuccess : fail(ncclUnhandledCudaError, "invalid stream");
    }
};

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
    *version = 23000;
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "remote process exited" : "emulated error";
}

const char* ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::string path = variable("COORD_EMULATOR_DIR") + "/nccl-XXXXXX";
    int file = mkstemp(path.data());
    if (file < 0 || ftruncate(file, MOST_RANKS * sizeof(Member)) != 0) die("cannot make " + path);
    close(file);
    strcpy(id->internal, strrchr(path.c_str(), '/'));
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* joined, int ranks, ncclUniqueId id, int rank) {
    if (rank < 0 || rank >= ranks || ranks > MOST_RANKS) return fail(ncclInvalidArgument, "rank");
    if (!current_gpu()) return fail(ncclUnhandledCudaError, "no GPU is current");
    std::string name(id.internal, strnlen(id.internal, sizeof id.internal));
    int file = open((variable("COORD_EMULATOR_DIR") + name).c_str(), O_RDWR);
    if (file < 0) return fail(ncclSystemError, "nobody listens at this id");
    void* members =
        mmap(nullptr, ranks * sizeof(Member), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    ncclComm* comm = new ncclComm{current_gpu(), (Member*)members, rank, ranks};
    strcpy(comm->own().gpu, comm->gpu->uuid.c_str());
    if (comm->own().progress++ != 0) return fail(ncclInvalidUsage, "this rank has joined already");
    while (!comm->all_have_caught_up()) usleep(200);
    for (int other = 0; other < ranks; ++other)
        if (other != rank && comm->gpu->uuid == comm->members[other].gpu)
            return fail(ncclInvalidUsage, "Duplicate GPU detected");
    record("rank " + std::to_string(rank) + " joined on " + comm->gpu->uuid);
    *joined = comm;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, CUstream stream) {
    if (operation != ncclSum || (type != ncclFloat32 && type != ncclUint64))
        return fail(ncclInvalidArgument, "only sums of f32 and u64 are modelled");
    return comm->start({count, type, -1}, from, to, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, CUstream stream) {
    if (type != ncclUint32 || root < 0 || root >= comm->ranks)
        return fail(ncclInvalidArgument, "type or root");
    return comm->start({count, type, root}, from, to, stream);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
    if (comm->own().aborted) die("a communicator was used after its abort");
    *error = comm->error;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm->own().aborted.exchange(true)) die("a communicator was aborted twice");
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    finish_all_streams();
    return ncclCommAbort(comm);
}
}
