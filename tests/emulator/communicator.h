// A communicator of NCCL. The ranks' processes meet in a mapped file and pass data through it, a
// piece at a time.
//
// A peer that dies or aborts is noticed only from another host, where a socket would close. Within
// a host, and for a peer that is frozen, the collective hangs until the abort. A real abort
// may also feed the peers wrong data, which is modelled on request.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>

#include "emulator.h"

constexpr int MOST_RANKS = 8;
constexpr size_t PIECE_BYTES = 128 << 10;

struct Collective {
    size_t bytes;
    ncclDataType_t type;
    int16_t root;  // -1 for a sum that all receive.
    int16_t sums;
};

struct Member {
    char gpu[48];
    size_t host;
    Collective call;
    // It rises on joining, and then twice for each piece: once written, and once read.
    std::atomic<uint64_t> progress;
    alignas(8) char piece[PIECE_BYTES];
};

// It is never freed, so that work in a stream may outlive an abort.
struct ncclComm {
    const emulator::Gpu* gpu;
    std::string path;
    int rank, ranks;
    int file = -1;
    Member* members = nullptr;
    std::mutex lock = {};
    std::atomic<ncclResult_t> error{ncclSuccess};
    std::atomic<bool> ended{false};
    bool is_absent = false, is_connected = false, garbles = false;
    // The rest of a call that has returned ncclInProgress.
    std::function<ncclResult_t()> unfinished = nullptr;

    Member& own() { return members[rank]; }

    // A rank locks a byte of the file, which the system unlocks however its process ends.
    static struct flock byte_of(int rank) {
        struct flock byte = {};
        byte.l_type = F_WRLCK;
        byte.l_start = rank;
        byte.l_len = 1;
        return byte;
    }

    bool open_file() {
        file = open(path.c_str(), O_RDWR | O_CLOEXEC);
        struct flock byte = byte_of(rank);
        if (file < 0 || fcntl(file, F_OFD_SETLK, &byte) != 0) return false;
        members = (Member*)mmap(nullptr, ranks * sizeof(Member), PROT_READ | PROT_WRITE, MAP_SHARED,
                                file, 0);
        return true;
    }

    void end() {
        std::lock_guard guard(lock);
        if (ended.exchange(true)) emulator::die("a communicator was ended twice");
        unlink(path.c_str());
        munmap(members, ranks * sizeof(Member));
        close(file);
    }

    // As NCCL's kernels do when aborted, the queued collectives run on without their data.
    void garble() {
        std::unique_lock guard(lock);
        garbles = true;
        error = ncclSuccess;
        guard.unlock();
        emulator::finish_all_streams();
    }

    bool has_left(int other) {
        struct flock byte = byte_of(other);
        return members[other].progress > 0 && fcntl(file, F_OFD_GETLK, &byte) == 0 &&
               byte.l_type == F_UNLCK;
    }

    bool all_have_caught_up() {
        bool all = true;
        for (int other = 0; other < ranks; ++other) {
            auto is_behind = [&] { return members[other].progress < own().progress; };
            if (!is_behind()) continue;
            all = false;
            if (has_left(other) && is_behind() && members[other].host != own().host)
                error = ncclRemoteError;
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

    // As in a ring, the sum is rounded each time that it leaves a rank.
    void sum_rounded(emulator::b16* to, size_t count) {
        using namespace emulator;
        for (size_t index = 0; index < count; ++index) {
            auto of = [&](int other) { return ((b16*)members[other].piece)[index]; };
            to[index] = of(0);
            for (int other = 1; other < ranks; ++other)
                to[index] = to_bf16(from_bf16(to[index]) + from_bf16(of(other)));
        }
    }

    void combine(Collective call, char* to, size_t bytes) {
        for (Member* other = members; other < members + ranks; ++other)
            if (memcmp(&other->call, &call, sizeof call))
                emulator::die("the ranks make different calls");
        if (!call.sums)
            memcpy(to, members[call.root].piece, bytes);
        else if (call.root >= 0 && call.root != rank)
            return;
        else if (call.type == ncclFloat32)
            sum<float>(to, bytes);
        else if (call.type == ncclBfloat16)
            sum_rounded((emulator::b16*)to, bytes / 2);
        else
            sum<uint64_t>(to, bytes);
    }

    // Whether the collective is over. As on a GPU, it keeps its stream busy after an error until
    // the abort, which leaves the data half done.
    bool advance(Collective call, const char* from, char* to, size_t& done) {
        std::lock_guard guard(lock);
        if (ended) return true;
        is_absent = is_absent || emulator::strikes(*gpu, "Absent");
        if (!error && emulator::strikes(*gpu, "CutOff")) error = ncclSystemError;
        while (done < call.bytes) {
            if (is_absent || error || !all_have_caught_up()) return false;
            size_t piece = std::min(PIECE_BYTES, call.bytes - done);
            if (own().progress % 2 == 1) {
                own().call = call;
                memcpy(own().piece, from + done, piece);
                if (garbles && call.type != ncclUint64 && call.sums)
                    memset(own().piece, 0, piece);
            } else {
                combine(call, to + done, piece);
                done += piece;
            }
            ++own().progress;
        }
        return true;
    }
};
