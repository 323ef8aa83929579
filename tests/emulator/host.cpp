// The emulated host, as the environment describes it.

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "emulator.h"

namespace emulator {

std::string variable(const char* name) {
    const char* value = getenv(name);
    return value ? value : "";
}

std::vector<std::string> split(const std::string& text, char separator) {
    std::vector<std::string> parts;
    for (size_t start = 0, end; start < text.size(); start = end + 1) {
        end = std::min(text.find(separator, start), text.size());
        parts.push_back(text.substr(start, end - start));
    }
    return parts;
}

const std::vector<Gpu>& gpus_by_bus() {
    static const std::vector<Gpu> gpus = [] {
        std::vector<Gpu> gpus;
        for (const std::string& entry : split(variable("COORD_EMULATOR_GPUS"), ',')) {
            std::vector<std::string> fields = split(entry, ':');
            if (fields.size() != 2 || fields[0].size() != 40) die("not <uuid>:<sm>: " + entry);
            gpus.push_back({fields[0], "Emulated sm_" + fields[1], std::stoi(fields[1])});
        }
        return gpus;
    }();
    return gpus;
}

std::vector<Gpu> visible_gpus() {
    std::vector<Gpu> all = gpus_by_bus(), visible;
    auto faster = [](const Gpu& a, const Gpu& b) { return a.architecture > b.architecture; };
    if (variable("CUDA_DEVICE_ORDER") != "PCI_BUS_ID")
        std::stable_sort(all.begin(), all.end(), faster);
    if (!getenv("CUDA_VISIBLE_DEVICES")) return all;
    for (const std::string& entry : split(variable("CUDA_VISIBLE_DEVICES"), ',')) {
        size_t before = visible.size();
        for (size_t index = 0; index < all.size(); ++index) {
            bool named = entry.size() > 4 && all[index].uuid.rfind(entry, 0) == 0;
            if (named || entry == std::to_string(index)) visible.push_back(all[index]);
        }
        if (visible.size() != before + 1) {
            visible.resize(before);
            break;
        }
    }
    return visible;
}

bool has_mismatched_driver() { return !variable("COORD_EMULATOR_DRIVER_MISMATCH").empty(); }

void record(const std::string& line) {
    FILE* log = fopen((variable("COORD_EMULATOR_DIR") + "/events").c_str(), "a");
    if (!log) die("COORD_EMULATOR_DIR must name a folder");
    fprintf(log, "%s\n", line.c_str());
    fclose(log);
}

void die(const std::string& why) {
    fprintf(stderr, "emulator: %s\n", why.c_str());
    abort();
}

}  // namespace emulator
