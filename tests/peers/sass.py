"""Reads machine code as nvdisasm prints it: loops, loads in flight, and paths through a loop."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

from real_nvrtc import installed

INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+ )?([\w.]+)(.*);")
# Dropout's hash multiplies by this once for each element.
DROPOUT_MULTIPLIER = "0x7feb352d"


@dataclass
class Instruction:
    opcode: str
    operands: str
    is_conditional: bool
    # The places of the instructions that it may jump to.
    targets: list

    def loaded_bytes(self):
        if not self.opcode.startswith("LDG."):
            return 0
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4

    def registers(self):
        pairs = {int(first) + 1 for first in re.findall(r"\bR(\d+)\.64", self.operands)}
        return {int(number) for number in re.findall(r"\bR(\d+)", self.operands)} | pairs

    def destinations(self):
        """Of a load."""
        first = int(re.search(r"\bR(\d+)", self.operands)[1])
        return set(range(first, first + max(self.loaded_bytes() // 4, 1)))

    def is_mma(self):
        return self.opcode.startswith("HMMA")

    def falls_through(self):
        return self.is_conditional or self.opcode not in ["BRA", "BRX", "BRXU", "EXIT"]


def disassemble(cubin):
    """The instructions of each kernel, by its name."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([installed("*/bin/nvdisasm"), "-c", file.name], text=True)
    parts = re.split(r"^\.text\.(\w+):$", text, flags=re.MULTILINE)
    return {name: parse(body) for name, body in zip(parts[1::2], parts[2::2], strict=True)}


def parse(text):
    code, labels = [], {}
    for line in text.splitlines():
        if line.startswith(".L_"):
            labels[line.rstrip(":")] = len(code)
        elif found := INSTRUCTION.match(line):
            guard, opcode, operands = found.groups()
            jumps = opcode.startswith("BR")
            is_conditional = bool(guard or (jumps and re.search(r"\bU?P\d", operands)))
            targets = re.findall(r"\.L_x_\d+", operands) if jumps else []
            code.append(Instruction(opcode, operands, is_conditional, targets))
    for instruction in code:
        instruction.targets = [labels[label] for label in instruction.targets]
    return code


def loops(code):
    """The range of each, from its head to its last jump back."""
    # What a diverged warp does at a shuffle lies at the end, and jumps back too.
    aside = min((it.targets[0] for it in code if it.opcode == "BRA.DIV"), default=len(code))
    ends = {head: at for at, it in enumerate(code[:aside]) for head in it.targets if head < at}
    return [range(head, end + 1) for head, end in ends.items()]


def innermost(ranges):
    def holds(outer, inner):
        return outer != inner and outer.start <= inner.start and inner.stop <= outer.stop

    return [it for it in ranges if not any(holds(it, other) for other in ranges)]


def streaming_loops(code, load_bytes=None):
    """The innermost loops with such loads, by default the widest, or all of it if no loop has."""
    size = load_bytes or max(it.loaded_bytes() for it in code)
    found = [it for it in loops(code) if any(code[at].loaded_bytes() == size for at in it)]
    return innermost(found) or [range(len(code))]


def loads_in_flight(code, loop):
    """The most of the loop's widest loads that have been issued and whose results are not yet used."""
    widest = max(code[at].loaded_bytes() for at in loop)
    waiting, most = [], 0
    for instruction in code[loop.start : loop.stop]:
        used = instruction.registers()
        needed = [at for at, load in enumerate(waiting) if load.destinations() & used]
        # Loads come back in order, so a wait for one is a wait for all before it.
        waiting = waiting[max(needed, default=-1) + 1 :]
        if instruction.loaded_bytes():
            waiting.append(instruction)
        most = max(most, sum(it.loaded_bytes() == widest for it in waiting))
    return most


def busiest_path(code, loop, dropout):
    """The mma and all the instructions of one turn of a loop, with any loop within it taken once.

    It is the shortest path that does all the products and copies, and with `dropout` draws all the
    masks. So it is that of a whole tile, in which no score is hidden.
    """
    best = {loop.start: (0, 0, 0, 0)}
    for at in loop:
        if at not in best:
            continue
        it, (mma, copies, masks, length) = code[at], best[at]
        draws = dropout and DROPOUT_MULTIPLIER in it.operands
        score = (
            mma + it.is_mma(),
            copies + it.opcode.startswith("LDGSTS"),
            masks + draws,
            length - 1,
        )
        ends_a_loop = any(target < at for target in it.targets)
        following = [at + 1] * (it.falls_through() or ends_a_loop) + it.targets
        for later in following:
            if later > at:
                best[later] = max(best.get(later, score), score)
    mma, _, _, length = best[loop.stop]
    return mma, -length


def multiplying_loops(code):
    """Attention's walk over tiles, and the one over a tile's steps if there is one."""
    return [it for it in loops(code) if sum(code[at].is_mma() for at in it) > 8]


def instructions_for_each_mma(code, mma_of_a_tile, dropout):
    """In attention's walk over tiles, whose inner loop turns as often as a tile has work for it."""
    outer, inner = (pick(multiplying_loops(code), key=len) for pick in [max, min])
    (mma, of_turn), (_, of_tile) = (busiest_path(code, it, dropout) for it in [inner, outer])
    assert mma_of_a_tile % mma == 0
    return (of_tile + (mma_of_a_tile // mma - 1) * of_turn) / mma_of_a_tile
