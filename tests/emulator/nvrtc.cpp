// NVRTC: the host's compiler turns the kernels into a shared library, once for all processes.
// The "cubin" is a line of text with the architecture and that library's path.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "emulator.h"

using namespace emulator;

struct _nvrtcProgram {
    std::string source, log = "", cubin = "";
};

static const int ARCHITECTURES[] = {75, 80, 86, 89, 90, 100, 120};

static std::string quoted(const std::string& path) {
    std::string text = "'";
    for (char character : path) text += character == '\'' ? "'\\''" : std::string(1, character);
    return text + "'";
}

// Plants the mistake that a test asks for.
static std::string edited(std::string source) {
    std::vector<std::string> edit = split(variable("COORD_EMULATOR_EDIT"), '|');
    if (edit.empty()) return source;
    size_t at = source.find(edit[0]);
    if (at == std::string::npos) die("the kernels do not hold " + edit[0]);
    return source.replace(at, edit[0].size(), edit.at(1));
}

// A kernel is a name between a macro that ends in KERNEL and a parenthesis.
static std::string exports(const std::string& source) {
    std::string lines;
    for (size_t at = 0; (at = source.find("KERNEL ", at)) != std::string::npos;) {
        at += strlen("KERNEL ");
        size_t end = source.find_first_of("( ", at);
        if (source.at(end) == '(') lines += "\nEXPORT_KERNEL(" + source.substr(at, end - at) + ")";
    }
    return lines;
}

static bool build(const std::string& source, const std::string& library, std::string& log) {
    FILE* file = fopen((library + ".cpp").c_str(), "w");
    if (!file || fputs(source.c_str(), file) < 0 || fclose(file) != 0)
        die("cannot write " + library);
    std::string path = quoted(library);
    std::string command = COMPILER
                          " -std=c++17 -O2 -fPIC -shared -Wl,-Bsymbolic -ffp-contract=off"
                          " -fsanitize=alignment -fsanitize-undefined-trap-on-error -include " +
                          quoted(BUILD_FOLDER "/kernel.h") + " " + path + ".cpp " +
                          quoted(BUILD_FOLDER "/stand_ins.so") + " -o " + path + ".new 2>&1";
    FILE* output = popen(command.c_str(), "r");
    if (!output) die("cannot run " + command);
    for (int character; (character = fgetc(output)) != EOF;) log += character;
    return pclose(output) == 0 && rename((library + ".new").c_str(), library.c_str()) == 0;
}

extern "C" {

// No real version, so that no real cache entry is ever taken for ours.
nvrtcResult nvrtcVersion(int* major, int* minor) {
    *major = 13;
    *minor = 99;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
    *count = std::size(ARCHITECTURES);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
    std::copy(std::begin(ARCHITECTURES), std::end(ARCHITECTURES), architectures);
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
    for (int index = 0; index < count; ++index) {
        bool names_gpu = sscanf(options[index], "--gpu-architecture=sm_%d", &architecture) == 1;
        if (!names_gpu && strcmp(options[index], "--std=c++17")) return NVRTC_ERROR_INVALID_OPTION;
    }
    if (!std::count(std::begin(ARCHITECTURES), std::end(ARCHITECTURES), architecture))
        return NVRTC_ERROR_INVALID_OPTION;
    std::string source = program->source + exports(program->source);
    std::string library =
        BUILD_FOLDER "/kernels-" + std::to_string(std::hash<std::string>()(source));
    int lock = open((library + ".lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0644);
    flock(lock, LOCK_EX);
    bool built = access(library.c_str(), F_OK) == 0 || build(source, library, program->log);
    close(lock);
    if (!built) return NVRTC_ERROR_COMPILATION;
    program->cubin = "sm_" + std::to_string(architecture) + " " + library;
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
