// PTX's cp.async. A copy may land at any time before the wait for its group, so its target is
// poison from its start until that wait.

#include <cstring>

#include "emulator.h"

using namespace emulator;

namespace {

struct Copy {
    char* to;
    b32 bytes, group;
    char data[16];
};

struct {
    std::vector<Copy> under_way;
    b32 committed;
} copies_of[1024];

}  // namespace

void emulator::forget_copies() {
    copies_of[thread_in_block()].under_way.clear();
    copies_of[thread_in_block()].committed = 0;
}

void ptx::cp_async(b32 to, b64 from, b32 bytes, b32 bytes_read) {
    if (bytes != 4 && bytes != 8 && bytes != 16) trap("cp.async copies 4, 8 or 16 bytes");
    if (bytes_read > bytes) trap("cp.async reads more than it copies");
    if (from % bytes != 0) trap("the source of a cp.async is misaligned");
    auto& own = copies_of[thread_in_block()];
    Copy copy = {shared_bytes_at(to, bytes), bytes, own.committed, {}};
    memcpy(copy.data, (const void*)from, bytes_read);
    memset(copy.to, POISON, bytes);
    own.under_way.push_back(copy);
}

void ptx::cp_async_commit_group() { ++copies_of[thread_in_block()].committed; }

void ptx::cp_async_wait_group(b32 newest_left) {
    auto& own = copies_of[thread_in_block()];
    auto copy = own.under_way.begin();
    for (; copy != own.under_way.end() && copy->group + newest_left < own.committed; ++copy)
        memcpy(copy->to, copy->data, copy->bytes);
    own.under_way.erase(own.under_way.begin(), copy);
}
