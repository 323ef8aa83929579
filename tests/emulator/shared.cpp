// Shared memory. Each variable ends just before a page that cannot be touched, is aligned no better
// than it asks, and is poison when a block starts. A shared address is an offset into the arena.

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "emulator.h"

using namespace emulator;

namespace {

constexpr size_t SLOT_BYTES = 512 << 10, SLOTS = 2048, LEAD_BYTES = 64 << 10;

struct Slot {
    char *start, *end, *guard;
    uint64_t block;  // The last one that used it.
} slots[SLOTS];

Slot& dynamic = slots[0];
size_t slots_taken = 1, shared_limit, static_bytes;
uint64_t block_number;
std::vector<Slot*> slots_in_use;

char* arena() {
    static void* arena = mmap(nullptr, SLOTS * SLOT_BYTES, PROT_NONE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena == MAP_FAILED) die("cannot map the shared memory");
    return (char*)arena;
}

// Makes the pages for `bytes` usable, and returns their end.
char* open_pages(char* first, size_t bytes) {
    size_t usable = round_up(bytes, sysconf(_SC_PAGESIZE));
    mprotect(first, usable, PROT_READ | PROT_WRITE);
    return first + usable;
}

void hand_to_block(Slot& slot) {
    memset(slot.start, POISON, slot.guard - slot.start);
    slot.block = block_number;
    slots_in_use.push_back(&slot);
}

}  // namespace

void* emulator::dynamic_shared() { return arena() + LEAD_BYTES; }

void* emulator::place_shared(b64 bytes, b64 alignment) {
    if (slots_taken == SLOTS || bytes > DEFAULT_SHARED_BYTES) die("too much static shared memory");
    char* first = arena() + slots_taken * SLOT_BYTES + LEAD_BYTES;
    Slot& slot = slots[slots_taken++];
    size_t padded = round_up(bytes, alignment) | alignment;
    slot.guard = open_pages(first, padded);
    slot.start = slot.guard - padded;
    slot.end = slot.start + bytes;
    return slot.start;
}

bool emulator::use_shared(const volatile void* variable) {
    Slot& slot = slots[((char*)variable - arena()) / SLOT_BYTES];
    if (slot.block == block_number) return false;
    static_bytes += slot.end - slot.start;
    hand_to_block(slot);
    return true;
}

void emulator::begin_shared(const Launch& launch) {
    shared_limit = most_shared_bytes(*launch.gpu);
    char* start = (char*)dynamic_shared();
    if (dynamic.end == start + launch.shared_bytes) return;
    mprotect(start, SLOT_BYTES - LEAD_BYTES, PROT_NONE);
    dynamic = {start, start + launch.shared_bytes, open_pages(start, launch.shared_bytes), 0};
}

void emulator::poison_shared() {
    ++block_number;
    static_bytes = 0;
    slots_in_use.clear();
    hand_to_block(dynamic);
}

const char* emulator::misuse_of_shared() {
    size_t dynamic_bytes = dynamic.end - dynamic.start;
    if (static_bytes > DEFAULT_SHARED_BYTES || static_bytes + dynamic_bytes > shared_limit)
        return "it has more shared memory than the card allows";
    for (Slot* slot : slots_in_use)
        if (!is_poison(slot->end, slot->guard)) return "it wrote beyond its shared memory";
    return nullptr;
}

b32 emulator::shared_address(const volatile void* pointer) {
    size_t offset = (char*)pointer - arena();
    if (offset >= SLOTS * SLOT_BYTES) trap("it took a pointer for one to shared memory");
    return offset;
}

char* emulator::shared_bytes_at(b32 address, size_t bytes) {
    char* first = arena() + address;
    const Slot& slot = slots[address / SLOT_BYTES % SLOTS];
    if (first < slot.start || first + bytes > slot.end)
        trap("it reached outside its shared memory");
    if (address % bytes != 0) trap("a shared address is misaligned");
    return first;
}
