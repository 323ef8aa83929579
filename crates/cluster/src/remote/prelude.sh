# shellcheck shell=sh
# What every script of ours begins with. script.rs is the other side of these requests.
set -eu
draft=
trap 'rm -f "$draft"' EXIT

say() { printf '\n@coord %s\n' "$*"; }

fail() {
    printf '%s\n' "$*" >&2
    exit 1
}

# ask NAME: sets $answer.
ask() {
    say ask "$1"
    IFS= read -r answer
}

has_sum() { [ -f "$1" ] && [ "$(sha256sum <"$1")" = "$2  -" ]; }

# fetch NAME PATH MODE: replaces the file in one step, unless it is right already.
fetch() {
    ask "$1"
    if ! has_sum "$2" "${answer% *}"; then
        draft=$(mktemp "$2.XXXXXX")
        say send "$1"
        head -c "${answer#* }" >"$draft"
        has_sum "$draft" "${answer% *}" || fail "$2 did not arrive whole. See whether its disk is full"
        chmod "$3" "$draft"
        if [ "$1" = program ] && ! "$draft" --version >/dev/null; then
            fail "the program does not run in ${2%/*} on this $(uname -sm) host." \
                "Use a build for its processor and glibc, in a folder that allows programs"
        fi
        # A host that shares the folder may have been quicker, and be running its copy.
        if has_sum "$2" "${answer% *}"; then rm "$draft"; else mv -f "$draft" "$2"; fi
    fi
    chmod "$3" "$2"
}
