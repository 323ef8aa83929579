// The emulated host, as the environment describes it.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "emulator.h"

namespace emulator {

std::string variable(const char* name) {
    const char* value = getenv(name);
    return value ? value : "";
}

long number(const char* name, long otherwise) {
    return variable(name).empty() ? otherwise : std::stol(variable(name));
}

std::vector<std::string> split(const std::string& text, char separator) {
    std::vector<std::string> parts;
    for (size_t start = 0, end; start < text.size(); start = end + 1) {
        end = std::min(text.find(separator, start), text.size());
        parts.push_back(text.substr(start, end - start));
    }
    return parts;
}

static Gpu described(const std::string& entry) {
    std::vector<std::string> fields = split(entry, ':');
    if (fields.size() < 2 || fields[0].size() != 40) die("not <uuid>:<sm>[:mig]: " + entry);
    size_t bytes = number("COORD_EMULATOR_MEMORY_MIB", 1024) << 20;
    std::string name = variable("COORD_EMULATOR_NAME");
    if (name.empty()) name = "Emulated sm_" + fields[1];
    Gpu gpu = {fields[0], name, std::stoi(fields[1]), bytes, {}};
    if (fields.back() != "mig") return gpu;
    for (const char* slice : {"a", "b"}) {
        std::string uuid = "MIG" + gpu.uuid.substr(3).replace(3, 1, slice);
        gpu.slices.push_back({uuid, gpu.name + " MIG 3g", gpu.architecture, bytes / 2, {}});
    }
    return gpu;
}

const std::vector<Gpu>& gpus_by_bus() {
    static const std::vector<Gpu> gpus = [] {
        std::vector<Gpu> gpus;
        for (const std::string& entry : split(variable("COORD_EMULATOR_GPUS"), ','))
            gpus.push_back(described(entry));
        return gpus;
    }();
    return gpus;
}

// The list ends before its first entry that does not name exactly one device.
static std::vector<Gpu> listed(const std::vector<Gpu>& all, const std::string& list) {
    std::vector<Gpu> visible;
    for (const std::string& entry : split(list, ',')) {
        auto is_named = [&](const Gpu& it) { return entry.size() > 4 && it.uuid.find(entry) == 0; };
        std::vector<Gpu> named;
        for (size_t index = 0; index < all.size(); ++index) {
            if (is_named(all[index]) || entry == std::to_string(index)) named.push_back(all[index]);
            for (const Gpu& slice : all[index].slices)
                if (is_named(slice)) named.push_back(slice);
        }
        if (named.size() != 1) break;
        visible.push_back(named[0]);
    }
    return visible;
}

std::vector<Gpu> visible_gpus() {
    std::vector<Gpu> gpus = gpus_by_bus();
    auto faster = [](const Gpu& a, const Gpu& b) { return a.architecture > b.architecture; };
    if (variable("CUDA_DEVICE_ORDER") != "PCI_BUS_ID")
        std::stable_sort(gpus.begin(), gpus.end(), faster);
    if (getenv("CUDA_VISIBLE_DEVICES")) gpus = listed(gpus, variable("CUDA_VISIBLE_DEVICES"));
    // A process that can see a MIG slice sees nothing but the first one.
    for (const Gpu& gpu : gpus) {
        if (!gpu.slices.empty()) return {gpu.slices[0]};
        if (gpu.uuid[0] == 'M') return {gpu};
    }
    return gpus;
}

bool strikes(const Gpu& gpu, const char* fault) {
    std::string path = variable("COORD_EMULATOR_DIR") + "/" + gpu.uuid + "." + fault;
    return access(path.c_str(), F_OK) == 0 || unlink((path + ".once").c_str()) == 0;
}

bool is_poison(const char* first, const char* end) {
    return first == end || (*first == POISON && memcmp(first, first + 1, end - first - 1) == 0);
}

Order::Order(uint64_t count) : count(count) {
    static uint64_t state = number("COORD_EMULATOR_SEED", 0);
    auto draw = [] {
        state = state * 6364136223846793005 + 1442695040888963407;
        return state >> 33;
    };
    start = draw() % count;
    for (step = draw() % count; std::gcd(step, count) != 1;) ++step;
}

bool has_mismatched_driver() { return !variable("COORD_EMULATOR_DRIVER_MISMATCH").empty(); }

void record(const std::string& line) {
    FILE* log = fopen((variable("COORD_EMULATOR_DIR") + "/events").c_str(), "ae");
    if (!log) die("COORD_EMULATOR_DIR must name a folder");
    fprintf(log, "%s\n", line.c_str());
    fclose(log);
}

void die(const std::string& why) {
    fprintf(stderr, "emulator: %s\n", why.c_str());
    abort();
}

}  // namespace emulator
