// Each thread of a block is a fiber. A warp runs as far as it can before the next one starts, and
// every other block runs its warps backwards, so that a missing barrier gives wrong numbers.

#include "grid.h"

#include "emulator.h"

using namespace emulator;

Extent threadIdx, blockIdx, blockDim, gridDim;

constexpr unsigned WARP = 32;
constexpr size_t STACK_BYTES = 64 << 10;

static void fiber_main();

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)

// swapcontext makes a system call, which is some thirty times slower than this.
typedef void* Context;
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(Context* from, Context* to);
asm(R"(
    .pushsection .text
switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .popsection
)");

static void prepare(Context& context, char* stack) {
    // Six registers, the place to start at, and the return address that a call would leave.
    void** top = (void**)(stack + STACK_BYTES) - 8;
    top[6] = (void*)fiber_main;
    context = top;
}

#else

#include <ucontext.h>

typedef ucontext_t Context;
static void switch_fiber(Context* from, Context* to) { swapcontext(from, to); }

static void prepare(Context& context, char* stack) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
}

#endif

enum State { IN_EXCHANGE, AT_BARRIER, DONE };

static struct Fiber {
    alignas(16) char stack[STACK_BYTES];
    Context context;
    State state;
    uint64_t given;
} fibers[1024];

static Context scheduler;
static uint64_t exchanged[WARP];
static const Entry* running;
static void** running_parameters;

static void pause_fiber(State state) {
    fibers[threadIdx.x].state = state;
    switch_fiber(&fibers[threadIdx.x].context, &scheduler);
}

static void fiber_main() {
    for (;;) {
        running->call(running_parameters);
        pause_fiber(DONE);
    }
}

void emulator::wait_for_block() { pause_fiber(AT_BARRIER); }

const uint64_t* emulator::exchange_in_warp(unsigned mask, uint64_t value) {
    if (mask != 0xffffffff) die("only exchanges among a whole warp are modelled");
    fibers[threadIdx.x].given = value;
    pause_fiber(IN_EXCHANGE);
    return exchanged;
}

// Runs a warp to its next barrier or its end.
static State run_warp(unsigned warp) {
    Fiber* lanes = fibers + warp * WARP;
    for (;;) {
        for (unsigned lane = 0; lane < WARP; ++lane) {
            threadIdx.x = warp * WARP + lane;
            switch_fiber(&scheduler, &lanes[lane].context);
            if (lanes[lane].state != lanes[0].state) die("a warp's lanes wait at different places");
        }
        if (lanes[0].state != IN_EXCHANGE) return lanes[0].state;
        for (unsigned lane = 0; lane < WARP; ++lane) exchanged[lane] = lanes[lane].given;
    }
}

static void run_block(bool backwards) {
    unsigned warps = blockDim.x / WARP, done = 0;
    while (done < warps) {
        for (unsigned warp = 0; warp < warps; ++warp)
            done += run_warp(backwards ? warps - 1 - warp : warp) == DONE;
        if (done > 0 && done < warps) die("some of a block's threads never reach its barrier");
    }
}

void emulator::run_grid(const Entry& entry, Extent grid, unsigned threads, void** parameters) {
    static unsigned prepared = 0;
    for (; prepared < threads; ++prepared)
        prepare(fibers[prepared].context, fibers[prepared].stack);
    running = &entry;
    running_parameters = parameters;
    gridDim = grid;
    blockDim = {threads, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
                run_block((blockIdx.x + blockIdx.y + blockIdx.z) % 2);
}
