// Each thread of a block is a fiber. A lane runs as far as it can before the next one starts, and
// so does a warp. Lanes, warps and blocks take their turns in an order that keeps changing, so a
// missing barrier gives wrong numbers.

#include <signal.h>

#include <cstdio>

#include "emulator.h"
#include "fibers.h"

using namespace emulator;

Extent threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum State { READY, CONVERGING, AT_BARRIER, DONE };

struct Thread {
    Fiber fiber;
    Extent index;
    State state;
    unsigned mask;
    void* operands;
    void (*operation)(void**);
} threads[1024];

Fiber scheduler;
Thread* running;  // Null outside a kernel.
Thread *turns[LANES + 1], **next_turn;

const Entry* kernel;
void** kernel_parameters;
const char* trapped;
CUresult trap_code;

struct {
    int line, votes, result;
} barrier;

// Passes the turn to the warp's next lane, or after the last one to the scheduler.
void pass_turn(Fiber& from) {
    running = *next_turn++;
    if (running) threadIdx = running->index;
    switch_fiber(from, running ? running->fiber : scheduler);
}

void pause_as(State state) {
    running->state = state;
    pass_turn(running->fiber);
}

void thread_main() {
    forget_copies();
    kernel->call(kernel_parameters);
    pause_as(DONE);
}

// Carries out what `first` waits for, if all lanes that it names have come.
bool try_operation(Thread* lanes, const Thread& first) {
    void* operands[LANES] = {};
    for (unsigned lane = 0; lane < LANES; ++lane) {
        const Thread& other = lanes[lane];
        if (!(first.mask >> lane & 1) || other.state == DONE) continue;
        bool same = other.mask == first.mask && other.operation == first.operation;
        if (other.state != CONVERGING || !same) return false;
        operands[lane] = other.operands;
    }
    first.operation(operands);
    for (unsigned lane = 0; lane < LANES; ++lane)
        if (operands[lane]) lanes[lane].state = READY;
    return true;
}

// Runs a warp until each lane is at a barrier or done.
void run_warp(Thread* lanes) {
    Order order(LANES);
    while (!trapped) {
        Thread** last = next_turn = turns;
        for (unsigned turn = 0; turn < LANES; ++turn) {
            Thread* lane = lanes + (order.start + turn * order.step) % LANES;
            if (lane->state == READY) *last++ = lane;
        }
        *last = nullptr;
        if (last != turns) pass_turn(scheduler);
        bool waiting = false, moved = false;
        for (Thread* lane = lanes; lane < lanes + LANES && !trapped; ++lane) {
            if (lane->state != CONVERGING) continue;
            waiting = true;
            moved |= try_operation(lanes, *lane);
        }
        if (!waiting) return;
        if (!moved) trapped = "a warp's lanes wait at different places";
    }
}

void run_block() {
    unsigned count = blockDim.x * blockDim.y * blockDim.z, warps = (count + LANES - 1) / LANES;
    for (unsigned at = 0; at < warps * LANES; ++at) {
        threads[at].state = at < count ? READY : DONE;
        prepare_fiber(threads[at].fiber, at, thread_main);
    }
    poison_shared();
    for (bool waiting = true; waiting && !trapped;) {
        barrier = {0, 0, barrier.votes};
        Order order(warps);
        for (unsigned turn = 0; turn < warps; ++turn) run_warp(threads + order[turn] * LANES);
        // As in PTX, a barrier does not wait for threads that have returned.
        waiting = barrier.line != 0;
        for (unsigned at = 0; at < count; ++at)
            if (threads[at].state == AT_BARRIER) threads[at].state = READY;
    }
    if (!trapped) trapped = misuse_of_shared();
}

struct sigaction earlier_actions[NSIG];

// A guard page raises one of the first two signals, and a check of the compiler's another.
void on_signal(int signal) {
    if (!running) return void(sigaction(signal, &earlier_actions[signal], nullptr));
    if (signal == SIGSEGV || signal == SIGBUS) trap("it reached outside its memory");
    trap_code = CUDA_ERROR_MISALIGNED_ADDRESS;
    trap("an access is misaligned, or an index is beyond its array");
}

bool catch_signals() {
    struct sigaction action = {};
    action.sa_handler = on_signal;
    action.sa_flags = SA_NODEFER | SA_ONSTACK;
    for (int signal : {SIGSEGV, SIGBUS, SIGILL, SIGTRAP})
        sigaction(signal, &action, &earlier_actions[signal]);
    return true;
}

}  // namespace

unsigned emulator::thread_in_block() { return running - threads; }

void emulator::trap(const char* why) {
    trapped = why;
    Thread* thread = running;
    running = nullptr;
    switch_fiber(thread->fiber, scheduler);
    die("a thread ran on after its trap");
}

int emulator::wait_for_block(int line, bool vote) {
    if (barrier.line && barrier.line != line) trap("its threads wait at different barriers");
    barrier.line = line;
    barrier.votes += vote;
    pause_as(AT_BARRIER);
    return barrier.result;
}

void emulator::converge(unsigned mask, void* operands, void (*operation)(void**)) {
    if (!(mask >> thread_in_block() % LANES & 1)) trap("a lane is not in the mask that it gives");
    running->mask = mask;
    running->operands = operands;
    running->operation = operation;
    pause_as(CONVERGING);
}

CUresult emulator::run_grid(const Launch& launch, void** parameters) {
    [[maybe_unused]] static bool catching = catch_signals();
    kernel = launch.entry;
    kernel_parameters = parameters;
    gridDim = launch.grid;
    blockDim = launch.block;
    trapped = nullptr;
    trap_code = CUDA_ERROR_ILLEGAL_ADDRESS;
    auto within = [](Extent all, uint64_t at) {
        return Extent{unsigned(at % all.x), unsigned(at / all.x % all.y),
                      unsigned(at / all.x / all.y)};
    };
    for (unsigned at = 0; at < blockDim.x * blockDim.y * blockDim.z; ++at)
        threads[at].index = within(blockDim, at);
    begin_shared(launch);
    Order order(uint64_t(gridDim.x) * gridDim.y * gridDim.z);
    for (uint64_t turn = 0; turn < order.count && !trapped; ++turn) {
        blockIdx = within(gridDim, order[turn]);
        run_block();
    }
    if (!trapped && has_overrun(launch.gpu)) trapped = "it wrote next to an allocation";
    if (!trapped) return CUDA_SUCCESS;
    fprintf(stderr, "emulator: kernel %s failed at block (%u, %u, %u), thread %u: %s\n",
            kernel->name, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, trapped);
    record(std::string("trap in ") + kernel->name + ": " + trapped);
    return trap_code;
}
