// NVRTC: the host's compiler turns the kernels into a shared library, once for all processes.
// The "cubin" is a line of text with the architecture and that library's path.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <memory>

#include "emulator.h"

using namespace emulator;

struct _nvrtcProgram {
    std::string source, log = "", cubin = "";
};

static int nvrtc_major() { return number("COORD_EMULATOR_NVRTC", 13); }

static std::vector<int> architectures() {
    std::vector<int> all = {75, 80, 86, 89, 90, 100, 120};
    if (nvrtc_major() == 12) all.insert(all.begin(), {50, 52, 53, 60, 61, 62, 70, 72});
    return all;
}

static std::string quoted(const std::string& path) {
    std::string text = "'";
    for (char character : path) text += character == '\'' ? "'\\''" : std::string(1, character);
    return text + "'";
}

// Plants the mistake that a test asks for.
static std::string edited(std::string source) {
    std::string old = variable("COORD_EMULATOR_REPLACE");
    if (old.empty()) return source;
    size_t at = source.find(old);
    if (at == std::string::npos) die("the kernels do not hold " + old);
    return source.replace(at, old.size(), variable("COORD_EMULATOR_WITH"));
}

// Runs the compiler on `input`, and returns all that it prints, or throws that if it fails.
static std::string run_compiler(const std::string& flags, const std::string& input) {
    char path[] = BUILD_FOLDER "/input-XXXXXX";
    int file = mkostemp(path, O_CLOEXEC);
    if (file < 0 || write(file, input.data(), input.size()) != ssize_t(input.size()))
        die("cannot write into " BUILD_FOLDER);
    close(file);
    std::string command = COMPILER " -std=c++17 -w -x c++ - " + flags + " 2>&1 <" + quoted(path);
    FILE* pipe = popen(command.c_str(), "re");
    if (!pipe) die("cannot run " + command);
    std::string output;
    for (int character; (character = fgetc(pipe)) != EOF;) output += character;
    int status = pclose(pipe);
    unlink(path);
    if (status != 0) throw output;
    return output;
}

// The library that `source` compiles to. Architectures that see the same code share one.
static std::string library_of(const std::string& source) {
    std::string path = BUILD_FOLDER "/kernels-" + std::to_string(std::hash<std::string>()(source));
    FILE* lock = fopen((path + ".lock").c_str(), "we");
    if (!lock) die("cannot write into " BUILD_FOLDER);
    std::unique_ptr<FILE, int (*)(FILE*)> unlock(lock, fclose);
    flock(fileno(lock), LOCK_EX);
    if (access(path.c_str(), F_OK) == 0) return path;
    run_compiler(
        "-O1 -fPIC -shared -fvisibility=hidden -fno-threadsafe-statics -fno-exceptions"
        " -ffp-contract=off -fno-strict-aliasing -fno-math-errno"
        " -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error -include " +
            quoted(BUILD_FOLDER "/device/kernel.h") + " -x none " +
            quoted(BUILD_FOLDER "/stand_ins.so") + " -o " + quoted(path + ".new"),
        source);
    rename((path + ".new").c_str(), path.c_str());
    return path;
}

extern "C" {

// No real version, so that no real cache entry is ever taken for ours.
nvrtcResult nvrtcVersion(int* major, int* minor) {
    *major = nvrtc_major();
    *minor = 99;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
    *count = architectures().size();
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* known) {
    for (int architecture : architectures()) *known++ = architecture;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int headers,
                               const char* const*, const char* const*) {
    if (headers != 0 || strstr(source, "#include")) return NVRTC_ERROR_INVALID_INPUT;
    *program = new _nvrtcProgram{edited(source)};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
    delete *program;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
    int architecture = 0;
    std::string macros = "-E -undef -nostdinc -D__CUDACC__ -D__CUDACC_RTC__";
    for (int index = 0; index < count; ++index) {
        std::string option = options[index];
        if (option.rfind("-D", 0) == 0)
            macros += " " + quoted(option);
        else if (sscanf(options[index], "--gpu-architecture=sm_%d", &architecture) != 1 &&
                 option != "--std=c++17" && option != "--device-as-default-execution-space")
            return NVRTC_ERROR_INVALID_OPTION;
    }
    std::vector<int> known = architectures();
    if (!std::count(known.begin(), known.end(), architecture)) return NVRTC_ERROR_INVALID_OPTION;
    macros += " -D__CUDA_ARCH__=" + std::to_string(10 * architecture);
    try {
        std::string source = translate(run_compiler(macros, program->source), architecture);
        program->cubin = "sm_" + std::to_string(architecture) + " " + library_of(source);
    } catch (const std::string& complaint) {
        program->log = complaint;
        return NVRTC_ERROR_COMPILATION;
    }
    record("compiled for sm_" + std::to_string(architecture));
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
    *size = program->log.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
    strcpy(log, program->log.c_str());
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
    *size = program->cubin.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
    strcpy(cubin, program->cubin.c_str());
    return NVRTC_SUCCESS;
}
}
