"""The zip as MinGW's objdump reads it."""

import re

import programs
import pytest
from wine import NAMES

# Each is a part of Windows 10. So is any whose name begins with api-ms-win-.
SYSTEM_LIBRARIES = {
    *["advapi32", "bcrypt", "bcryptprimitives", "combase", "crypt32", "iphlpapi", "kernel32"],
    *["msvcrt", "ntdll", "oleaut32", "pdh", "powrprof", "psapi", "rpcrt4", "setupapi", "shell32"],
    *["user32", "userenv", "ws2_32"],
}


def test_it_holds_the_programs_the_manual_and_no_library(unpacked):
    others = ["CHANGELOG.md", "LICENSE", "README.md", "docs", "samples"]
    assert {it.name for it in unpacked.iterdir()} == {*others, *(f"{it}.exe" for it in NAMES)}
    assert not list(unpacked.rglob("*.dll"))


@pytest.mark.parametrize("name", NAMES)
def test_a_program_needs_only_windows_and_has_the_stack_of_linux(unpacked, name):
    headers = programs.run(["x86_64-w64-mingw32-objdump", "-p", str(unpacked / f"{name}.exe")])
    imports = set(re.findall(r"dll name: (\S+)\.dll", headers.lower()))
    assert "kernel32" in imports
    assert {it for it in imports if not it.startswith("api-ms-win-")} <= SYSTEM_LIBRARIES
    assert int(re.search(r"SizeOfStackReserve\s+(\w+)", headers)[1], 16) == 8 << 20
