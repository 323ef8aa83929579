// NCCL's calls, on communicators that do not block: no other can be aborted safely. Joining and the
// first collective return ncclInProgress, and take effect only once polling has seen them through.

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "communicator.h"

using namespace emulator;

namespace {

thread_local const char* last_error = "";

ncclResult_t fail(ncclResult_t result, const char* why) {
    last_error = why;
    return result;
}

void check_alive(ncclComm_t comm) {
    if (comm->ended) die("a communicator was used after its end");
}

void record_joining(ncclComm_t comm) {
    record("rank " + std::to_string(comm->rank) + " joined on " + comm->gpu->uuid);
    for (char** setting = environ; *setting; ++setting)
        if (strncmp(*setting, "NCCL_", 5) == 0) record(std::string("setting ") + *setting);
}

ncclResult_t try_to_join(ncclComm_t comm) {
    std::lock_guard guard(comm->lock);
    if (comm->is_absent) return ncclInProgress;
    comm->own().progress = 1;
    if (!comm->all_have_caught_up()) return ncclInProgress;
    unlink(comm->path.c_str());
    for (Member* other = comm->members; other < comm->members + comm->ranks; ++other)
        if (other != &comm->own() && other->host == comm->own().host &&
            comm->gpu->uuid == other->gpu)
            return fail(ncclInvalidUsage, "Duplicate GPU detected");
    record_joining(comm);
    return ncclSuccess;
}

ncclResult_t join(ncclComm_t* joined, int ranks, ncclUniqueId id, int rank) {
    if (rank < 0 || rank >= ranks || ranks > MOST_RANKS) return fail(ncclInvalidArgument, "rank");
    if (context_error()) return fail(ncclUnhandledCudaError, "no usable GPU is current");
    if (ranks > 1 && current_gpu()->uuid[0] == 'M') return fail(ncclInvalidUsage, "MIG");
    std::string name(id.internal, strnlen(id.internal, sizeof id.internal));
    auto comm = new ncclComm{current_gpu(), variable("COORD_EMULATOR_DIR") + name, rank, ranks};
    if (!comm->open_file()) return fail(ncclSystemError, "nobody listens at this id for this rank");
    strcpy(comm->own().gpu, comm->gpu->uuid.c_str());
    std::string host = variable(getenv("NCCL_HOSTID") ? "NCCL_HOSTID" : "COORD_EMULATOR_GPUS");
    comm->own().host = std::hash<std::string>()(host);
    comm->is_absent = strikes(*comm->gpu, "Unreachable");
    *joined = comm;
    comm->unfinished = [comm] { return try_to_join(comm); };
    return ncclInProgress;
}

ncclResult_t start(ncclComm_t comm, const void* from, void* to, size_t count, ncclDataType_t type,
                   int root, bool sums, CUstream stream) {
    check_alive(comm);
    if (comm->unfinished) return fail(ncclInvalidArgument, "an earlier call is still in progress");
    if (comm->error) return fail(comm->error, "an earlier collective has failed");
    size_t size = type == ncclUint64 ? 8 : type == ncclUint8 ? 1 : type == ncclBfloat16 ? 2 : 4;
    size_t bytes = count * size;
    if (comm->gpu != current_gpu() || !is_device_memory(from, bytes) ||
        !is_device_memory(to, bytes) || ((uintptr_t)from | (uintptr_t)to) % size != 0)
        return fail(ncclInvalidArgument, "the buffers are not on the communicator's GPU");
    auto queue = [=] {
        CUresult error = enqueue(stream, [=, done = size_t(0)]() mutable {
            return comm->advance({bytes, type, (int16_t)root, sums}, (const char*)from, (char*)to, done);
        });
        return error ? fail(ncclUnhandledCudaError, "the GPU or the stream is unusable")
                     : ncclSuccess;
    };
    if (std::exchange(comm->is_connected, true)) return queue();
    comm->unfinished = [=, polls = 0]() mutable { return ++polls < 3 ? ncclInProgress : queue(); };
    return ncclInProgress;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
    *version = number("COORD_EMULATOR_NCCL", 23000);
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

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
    if (!config || config->magic != 0xcafebeef || config->size < sizeof(size_t) + 12)
        return fail(ncclInvalidArgument, "the configuration is not initialised");
    if (number("NCCL_COMM_BLOCKING", config->blocking))
        return fail(ncclInvalidUsage, "a communicator that blocks cannot be aborted safely");
    return join(comm, ranks, id, rank);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, CUstream stream) {
    if (operation != ncclSum || (type != ncclFloat32 && type != ncclBfloat16 && type != ncclUint64))
        return fail(ncclInvalidArgument, "only sums of f32, bf16 and u64 are modelled");
    if (type == ncclBfloat16) record("summed in bf16: " + std::to_string(count));
    return start(comm, from, to, count, type, -1, true, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, CUstream stream) {
    if ((type != ncclUint32 && type != ncclUint8) || root < 0 || root >= comm->ranks)
        return fail(ncclInvalidArgument, "type or root");
    return start(comm, from, to, count, type, root, false, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t operation, int root, ncclComm_t comm, CUstream stream) {
    if (operation != ncclSum || (type != ncclFloat32 && type != ncclBfloat16))
        return fail(ncclInvalidArgument, "only sums of f32 and bf16 are modelled");
    if (root < 0 || root >= comm->ranks) return fail(ncclInvalidArgument, "root");
    if (type == ncclBfloat16) record("summed in bf16: " + std::to_string(count));
    return start(comm, from, to, count, type, root, true, stream);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
    check_alive(comm);
    if (comm->unfinished) {
        *state = comm->unfinished();
        if (*state == ncclInProgress) return ncclSuccess;
        comm->unfinished = nullptr;
        comm->error = *state;
    }
    *state = comm->error;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm && comm->error == ncclSystemError && number("COORD_EMULATOR_ABORT_GARBLES", 0))
        comm->garble();
    if (comm) comm->end();
    return ncclSuccess;
}

// Unlike an abort, it waits for the work under way.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    finish_all_streams();
    return ncclCommAbort(comm);
}
}
