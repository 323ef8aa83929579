// Inline PTX. The text of an `asm` statement is read as the assembler would read it, so a wrong
// modifier, a wrong register size or operands in the wrong order show as they would on a GPU.

#include <cstring>
#include <map>

#include "emulator.h"

using namespace emulator;

namespace {

struct Instruction {
    std::string name;
    int oldest_architecture;
    // Operands between commas. A digit is a register of that many bytes, several are a vector,
    // `s` and `g` are shared and global addresses, and `n` is a constant.
    std::string operands;
    // C++, in which $a, $b… stand for those registers, addresses and constants in turn.
    std::string meaning;
};

void add_arithmetic(std::vector<Instruction>& all) {
    all.push_back({"cvt.f32.f16", 60, "4,2", "$a = em::as_bits(em::from_f16($b));"});
    all.push_back({"cvt.rn.f16.f32", 60, "2,4", "$a = em::to_f16(em::as_float($b));"});
    for (std::string type : {"f16", "bf16"}) {
        // The first source goes to the upper half.
        std::string narrow = "b32(em::to_" + type + "(em::as_float(";
        all.push_back({"cvt.rn." + type + "x2.f32", 80, "4,4,4",
                       "$a = " + narrow + "$b))) << 16 | " + narrow + "$c)));"});
    }
    const std::string functions[][2] = {{"ex2", "::exp2f"}, {"rcp", "::__frcp_rn"}};
    for (auto& [name, function] : functions) {
        std::string value = function + "(em::flushed(em::as_float($b)))";
        all.push_back(
            {name + ".approx.ftz.f32", 60, "4,4", "$a = em::as_bits(em::flushed(" + value + "));"});
    }
}

void add_matrix_instructions(std::vector<Instruction>& all) {
    const std::string results = " $a = d[0]; $b = d[1]; $c = d[2]; $d = d[3];";
    for (bool is_f16 : {true, false}) {
        std::string types = is_f16 ? ".row.col.f32.f16.f16.f32" : ".row.col.f32.bf16.bf16.f32";
        std::string call = is_f16 ? "em::ptx::mma(em::ptx::F16, " : "em::ptx::mma(em::ptx::BF16, ";
        all.push_back({"mma.sync.aligned.m16n8k8" + types, is_f16 ? 75 : 80, "4444,44,4,4444",
                       "b32 a[] = {$e, $f}, b[] = {$g}, d[] = {$h, $i, $j, $k}; " + call +
                           "8, a, b, d);" + results});
        all.push_back({"mma.sync.aligned.m16n8k16" + types, 80, "4444,4444,44,4444",
                       "b32 a[] = {$e, $f, $g, $h}, b[] = {$i, $j}, d[] = {$k, $l, $m, $n}; " +
                           call + "16, a, b, d);" + results});
    }
    for (int count : {1, 2, 4}) {
        for (bool transposed : {false, true}) {
            std::string number = std::to_string(count), address = {'$', char('a' + count)};
            all.push_back({"ldmatrix.sync.aligned.m8n8.x" + number + (transposed ? ".trans" : "") +
                               ".shared.b16",
                           75, std::string(count, '4') + ",s",
                           "b32 d[4]; em::ptx::ldmatrix(" + number +
                               (transposed ? ", 1, " : ", 0, ") + address + ", d);" +
                               results.substr(0, results.size() / 4 * count)});
        }
    }
}

void add_copies(std::vector<Instruction>& all) {
    for (std::string level : {"ca", "cg"}) {
        std::string name = "cp.async." + level + ".shared.global";
        std::string copy = level == "cg" ? "static_assert($c == 16); " : "";
        copy += "em::ptx::cp_async($a, $b, $c, ";
        for (const char* hint : {"", ".L2::128B"}) {
            all.push_back({name + hint, 80, "s,g,n", copy + "$c);"});
            all.push_back({name + hint, 80, "s,g,n,4", copy + "$d);"});
        }
    }
    all.insert(all.end(),
               {
                   {"cp.async.commit_group", 80, "", "em::ptx::cp_async_commit_group();"},
                   {"cp.async.wait_group", 80, "n", "em::ptx::cp_async_wait_group($a);"},
                   {"cp.async.wait_all", 80, "",
                    "em::ptx::cp_async_commit_group(); em::ptx::cp_async_wait_group(0);"},
               });
}

const std::vector<Instruction>& instructions() {
    static const std::vector<Instruction> all = [] {
        std::vector<Instruction> all;
        for (auto add : {add_arithmetic, add_matrix_instructions, add_copies})
            add(all);
        return all;
    }();
    return all;
}

// A register, a constant or an address, with its letter in `Instruction::operands`.
struct Value {
    char kind;
    std::string code;
};

std::string trimmed(const std::string& text, const char* padding = " \t\n") {
    size_t first = text.find_first_not_of(padding);
    if (first == std::string::npos) return "";
    return text.substr(first, text.find_last_not_of(padding) + 1 - first);
}

class Interpreter {
    std::map<std::string, Value> registers;
    int architecture;

    Value value_of(const std::string& word) const {
        if (word[0] == '[') {
            std::vector<std::string> terms = split(trimmed(word, "[]"), '+');
            Value base = value_of(trimmed(terms.at(0)));
            if (terms.size() > 1) base.code += " + " + value_of(trimmed(terms[1])).code;
            return {base.kind == '8' ? 'g' : 's', base.code};
        }
        if (isdigit(word[0])) return {'n', word};
        if (!registers.count(word)) throw "there is no register " + word;
        return registers.at(word);
    }

    // Whether operands of these kinds suit an instruction. A constant may stand for a register.
    static bool suits(const std::string& given, const std::string& wanted) {
        auto same = [](char it, char kind) {
            return it == kind || (it == 'n' && isdigit(kind)) || (it == 'g' && kind == 's');
        };
        return std::equal(given.begin(), given.end(), wanted.begin(), wanted.end(), same);
    }

    void execute(const std::string& name, const std::string& operands) {
        std::string kinds;
        std::vector<std::string> values;
        bool in_vector = false;
        for (const std::string& word : split(operands, ',')) {
            if (!kinds.empty() && !in_vector) kinds += ',';
            in_vector = (in_vector || strchr(word.c_str(), '{')) && !strchr(word.c_str(), '}');
            Value value = value_of(trimmed(word, " \t\n{}"));
            kinds += value.kind;
            values.push_back(value.code);
        }
        for (const Instruction& it : instructions()) {
            if (it.name != name || !suits(kinds, it.operands)) continue;
            if (architecture < it.oldest_architecture)
                throw name + " needs sm_" + std::to_string(it.oldest_architecture);
            code += "{ namespace em = emulator; using em::b32; ";
            for (const char* at = it.meaning.c_str(); *at; ++at)
                code += *at == '$' ? "(" + values.at(*++at - 'a') + ")" : std::string(1, *at);
            code += " } ";
            return;
        }
        throw name + " with operands (" + kinds + ") is not modelled";
    }

public:
    std::string code;

    explicit Interpreter(int architecture) : architecture(architecture) {}

    std::string add_register(const std::string& name, int bytes, const std::string& initial) {
        std::string variable = "ptx_register_" + std::to_string(code.size());
        code += "emulator::b" + std::to_string(8 * bytes) + " " + variable + " = " + initial + "; ";
        registers[name] = {char('0' + bytes), variable};
        return variable;
    }

    void add_constant(const std::string& name, const std::string& expression) {
        std::string variable = "ptx_constant_" + std::to_string(code.size());
        code += "constexpr auto " + variable + " = " + expression + "; ";
        registers[name] = {'n', variable};
    }

    void run(std::string statement) {
        statement = trimmed(statement);
        if (statement.empty()) return;
        size_t gap = std::min(statement.find_first_of(" \t\n"), statement.size());
        std::string name = statement.substr(0, gap), rest = trimmed(statement.substr(gap));
        execute(name, rest);
    }
};

}  // namespace

std::string emulator::interpret(const std::string& text, const std::vector<AsmOperand>& operands,
                                int architecture) {
    Interpreter interpreter(architecture);
    std::string results;
    for (size_t index = 0; index < operands.size(); ++index) {
        auto& [constraint, expression] = operands[index];
        std::string name = "%" + std::to_string(index);
        char letter = constraint.back(), access = constraint.front();
        if (letter == 'n') {
            interpreter.add_constant(name, expression);
            continue;
        }
        if (!strchr("hrfld", letter)) throw "there is no constraint " + constraint;
        int bytes = letter == 'h' ? 2 : letter == 'r' || letter == 'f' ? 4 : 8;
        std::string read = "emulator::same_bits<emulator::b" + std::to_string(8 * bytes) + ">";
        // What is only written starts as poison.
        std::string variable =
            interpreter.add_register(name, bytes, access == '=' ? "-1" : read + expression);
        if (access == '=' || access == '+')
            results += "emulator::assign(" + expression + ", " + variable + "); ";
    }
    for (const std::string& statement : split(text, ';')) interpreter.run(statement);
    return "do { " + interpreter.code + results + "} while (0)";
}
