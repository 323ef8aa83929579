// Threads of execution that take turns on one thread of the host.
#pragma once

#include <cstddef>

constexpr size_t STACK_BYTES = 64 << 10;

static char* fiber_stack(unsigned index) {
    // The odd stride spreads the stacks' tops over the cache's sets.
    alignas(64) static char stacks[1024][STACK_BYTES + 5 * 64];
    return stacks[index];
}

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)

// swapcontext makes a system call, which is some thirty times slower than this.
typedef void* Fiber;
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(Fiber& from, Fiber& to);
asm(R"(
    .pushsection .text
switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

static void prepare_fiber(Fiber& fiber, unsigned index, void (*start)()) {
    // Six registers, the place to start at, and the return address that a call would leave.
    void** top = (void**)(fiber_stack(index) + STACK_BYTES) - 8;
    top[6] = (void*)start;
    fiber = top;
}

#else

#include <ucontext.h>

typedef ucontext_t Fiber;
static void switch_fiber(Fiber& from, Fiber& to) { swapcontext(&from, &to); }

static void prepare_fiber(Fiber& fiber, unsigned index, void (*start)()) {
    getcontext(&fiber);
    fiber.uc_stack.ss_sp = fiber_stack(index);
    fiber.uc_stack.ss_size = STACK_BYTES;
    makecontext(&fiber, start, 0);
}

#endif
