// Rewrites what the host's compiler cannot be told with a macro: `asm` statements, `__shared__`
// variables, and the list of kernels. Line numbers are kept.

#include <cstring>

#include "emulator.h"

using namespace emulator;

namespace {

struct Token {
    std::string gap, text;  // The gap before it holds white space and the preprocessor's lines.
};

std::vector<Token> tokens_of(const std::string& source) {
    auto in_word = [](char it) { return isalnum(it) || it == '_'; };
    std::vector<Token> tokens;
    for (const char* at = source.c_str(); *at;) {
        const char* gap = at;
        while (isspace(*at) || *at == '#') at += *at == '#' ? strcspn(at, "\n") : 1;
        const char* start = at;
        if (in_word(*at)) {
            while (in_word(*at) || (*at == '\'' && isdigit(*start))) ++at;
        } else if (*at == '"' || *at == '\'') {
            for (++at; *at && *at != *start; ++at) at += *at == '\\';
            at += *at != 0;
        } else if (*at) {
            ++at;
        }
        tokens.push_back({{gap, start}, {start, at}});
    }
    return tokens;
}

class Translator {
    std::vector<Token> tokens;
    int architecture;
    std::string exports;

    const std::string& text(size_t at) const {
        if (at >= tokens.size()) throw std::string("the source ends within a statement");
        return tokens[at].text;
    }

    // The token after the one at `at`, or after the brackets that open there.
    size_t after(size_t at) const {
        if (text(at) != "(" && text(at) != "[") return at + 1;
        for (++at; text(at) != ")" && text(at) != "]";) at = after(at);
        return at + 1;
    }

    std::string joined(size_t first, size_t end) const {
        std::string all;
        for (size_t at = first; at < end; ++at)
            all += (tokens[at].gap.empty() ? "" : " ") + text(at);
        return all;
    }

    void replace(size_t first, size_t end, const std::string& by) {
        for (size_t at = first; at < end; ++at) tokens[at].text = at == first ? by : "";
    }

    // The contents of the string literals from `at` on.
    std::string literal(size_t& at) const {
        std::string all;
        for (; text(at)[0] == '"'; ++at)
            for (const char* it = text(at).c_str() + 1; it[1]; ++it)
                all += *it == '\\' ? (++it, ' ') : *it;
        return all;
    }

    void rewrite_asm(size_t first) {
        size_t at = first + 1;
        while (text(at) != "(") ++at;
        size_t end = after(at++);
        std::string instructions = literal(at);
        std::vector<AsmOperand> operands;
        while (at < end - 1) {
            std::string constraint = literal(++at);
            if (text(at) != "(") continue;
            operands.push_back({constraint, joined(at, after(at))});
            at = after(at);
        }
        replace(first, end, interpret(instructions, operands, architecture));
    }

    void rewrite_shared(size_t keyword) {
        size_t first = keyword, end = keyword;
        while (!strchr(";{}", text(first - 1).empty() ? ';' : text(first - 1)[0])) --first;
        while (text(end) != ";") end = after(end);
        std::string holder = "shared_" + std::to_string(keyword), declaration, alignment;
        std::vector<std::string> names;
        bool is_dynamic = false;
        for (size_t at = first, depth = 0; at < end; at = after(at)) {
            const std::string &word = text(at), &next = text(at + 1);
            is_dynamic |= word == "extern";
            depth += (word == "<") - (word == ">");
            if (word == "alignas" || word == "__align__") {
                ++at;
                alignment = "alignas" + joined(at, after(at));
            } else if (word != "extern" && word != "static" && word != "__shared__") {
                bool is_name = isalpha(word[0]) && depth == 0 && strchr("[,;", next[0]);
                if (is_name) names.push_back(word);
                declaration += joined(at, after(at)) + (is_name ? "_declared" : "");
            }
        }
        std::string code = is_dynamic
                               ? "typedef " + declaration + ";"
                               : "struct " + holder + " { " + alignment + declaration + "; };";
        for (const std::string& name : names) {
            std::string member = holder + "::" + name + "_declared";
            code += " static auto& " + name + " = *(";
            code += is_dynamic ? name + "_declared*)emulator::dynamic_shared();"
                               : "decltype(" + member + ")*)emulator::place_shared(sizeof(" +
                                     member + "), alignof(" + holder + ")); bool " + name +
                                     "_used = emulator::use_shared(&" + name + ");";
        }
        replace(first, end, code);
    }

    void export_kernel(size_t at) {
        std::string bounds = "1024";
        for (; text(at + 1) != "(" || text(at) == "__launch_bounds__"; at = after(at))
            if (text(at) == "__launch_bounds__") bounds = joined(at + 2, after(at + 1) - 1);
        exports += "\nEXPORT_KERNEL(" + text(at) + ", " + bounds + ")";
    }

public:
    Translator(const std::string& source, int architecture)
        : tokens(tokens_of(source)), architecture(architecture) {}

    std::string translated() {
        std::string all;
        for (size_t at = 0; at < tokens.size(); ++at) {
            if (text(at) == "asm" || text(at) == "__asm__") rewrite_asm(at);
            if (text(at) == "__shared__") rewrite_shared(at);
            if (text(at) == "__global__") export_kernel(at);
        }
        for (const Token& token : tokens) all += token.gap + token.text;
        return all + exports + "\n";
    }
};

}  // namespace

std::string emulator::translate(const std::string& source, int architecture) {
    return Translator(source, architecture).translated();
}
