"""Our `mma` and `ldmatrix` against CUTLASS's, so that kernels and emulator cannot share a mistake.

The layouts and the `asm` statements are read from the headers of pip's `nvidia-cutlass`.
"""

import ast
import ctypes
import os
import re
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.metadata import distribution
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pycute
import pytest

ROOT = Path(__file__).resolve().parents[2]
EMULATOR = ROOT / "tests/emulator"
PTX = (ROOT / "crates/cuda/src/kernels/ptx.cuh").read_text("utf-8")
CUTE = Path(distribution("nvidia-cutlass").locate_file("cutlass_library/source/include/cute"))
# CuTe's atom for each function of ptx.cuh.
ATOMS = {
    "mma_m16n8k8_f16": "SM75_16x8x8_F32F16F16F32_TN",
    "mma_m16n8k16_f16": "SM80_16x8x16_F32F16F16F32_TN",
    "mma_m16n8k16_bf16": "SM80_16x8x16_F32BF16BF16F32_TN",
    "ldmatrix_x4": "SM75_U32x4_LDSM_N",
    "ldmatrix_x4_trans": "SM75_U16x8_LDSM_T",
}
ENCODINGS = {
    "float": lambda it: it.astype(np.float32),
    "half_t": lambda it: it.astype(np.float16),
    "bfloat16_t": lambda it: (it.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16),
}


@cache
def headers():
    names = ["atom/mma_traits_sm75", "atom/mma_traits_sm80", "atom/copy_traits_sm75"]
    names += ["arch/mma_sm75", "arch/mma_sm80", "arch/copy_sm75"]
    text = "".join((CUTE / f"{name}.hpp").read_text("utf-8") for name in names)
    return re.sub(r"//.*", "", text)


def definition(pattern, source):
    """What follows `pattern`, up to the brace that closes it at the start of a line."""
    [found] = re.findall(rf"{pattern}(.*?)^}}", source, re.DOTALL | re.MULTILINE)
    return found


def trait(atom, member):
    """A type in the atom's MMA_Traits or Copy_Traits, through base classes and aliases."""
    traits = definition(rf"^struct \w+_Traits<{atom}>", headers())
    own = re.search(rf"using {member}\s*=\s*(.*?);", traits, re.DOTALL)
    if not own:
        return trait(re.match(r"\s*: \w+_Traits<(\w+)>", traits)[1], member)
    alias = re.search(rf"^using {re.escape(own[1])}\s*=\s*([^;]+)", headers(), re.MULTILINE)
    return (alias or own)[1]


def integers(cute_type):
    """The nested tuples of a Shape, or of a Layout's Shape and Stride."""
    return ast.literal_eval(
        re.sub(r"[A-Za-z_\s]", "", cute_type).replace("<", "(").replace(">", ")")
    )


def layout(atom, member):
    """A thread-value layout as a table of offsets, with a row for each lane."""
    offset = pycute.Layout(*integers(trait(atom, member)))
    lanes, values = (range(pycute.size(mode)) for mode in offset.shape)
    return np.array([[offset(lane, value) for value in values] for lane in lanes])


def launch(library, folder, kernel, arrays):
    """What a kernel of fragments.cu leaves in its first array."""
    for name in [name for name in os.environ if name.startswith("CUDA")]:
        del os.environ[name]
    os.environ["COORD_EMULATOR_GPUS"] = "GPU-00c0ffee-0123-4567-89ab-cdef01234500:80"
    os.environ["COORD_EMULATOR_DIR"] = str(folder)
    stand_ins = ctypes.CDLL(library)

    def call(function, *arguments):
        assert getattr(stand_ins, function)(*arguments) == 0, function

    def create(function, *arguments):
        handle = ctypes.c_void_p()
        call(function, ctypes.byref(handle), *arguments)
        return handle

    source = PTX + Path(__file__).with_name("fragments.cu").read_text("utf-8")
    program = create("nvrtcCreateProgram", source.encode(), b"fragments.cu", 0, None, None)
    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=sm_80")
    status = stand_ins.nvrtcCompileProgram(program, len(options), options)

    def output(name):
        size = ctypes.c_size_t()
        call(f"nvrtcGet{name}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        call(f"nvrtcGet{name}", program, buffer)
        return buffer.raw

    assert status == 0, output("ProgramLog").decode()
    call("cuInit", 0)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
    module = create("cuModuleLoadData", output("CUBIN"))
    function = create("cuModuleGetFunction", module, kernel.encode())
    non_blocking = 1
    stream = create("cuStreamCreateWithPriority", non_blocking, 0)
    arrays = [np.ascontiguousarray(it) for it in arrays]
    sizes = [ctypes.c_size_t(it.nbytes) for it in arrays]
    pointers = [create("cuMemAlloc_v2", size) for size in sizes]
    for pointer, array, size in zip(pointers, arrays, sizes, strict=True):
        call("cuMemcpyHtoDAsync_v2", pointer, array.ctypes, size, stream)
    parameters = (ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
    call("cuLaunchKernel", function, 1, 1, 1, 32, 1, 1, 0, stream, parameters, None)
    call("cuMemcpyDtoHAsync_v2", arrays[0].ctypes, pointers[0], sizes[0], stream)
    call("cuStreamSynchronize", stream)
    return arrays[0]


@contextmanager
def emulator(sources, builds, folder):
    """Runs kernels in a process of their own, since the stand-ins handle signals and may abort."""
    built = subprocess.check_output(["sh", sources / "build", builds], text=True).strip()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:

        def run(kernel, *arrays):
            return pool.submit(launch, f"{built}/stand_ins.so", folder, kernel, arrays).result()

        yield run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with emulator(EMULATOR, ROOT / "target/tmp", tmp_path_factory.mktemp("emulator")) as run:
        yield run


def product(run, name):
    """The lanes' registers after an `mma`, and what they should hold."""
    atom, random = ATOMS[name], np.random.default_rng(0)
    m, n, k = integers(trait(atom, "Shape_MNK"))
    # Small integers are exact in bf16, and their sums of products in f32.
    a, b, c = (random.integers(-128, 128, shape) for shape in [(m, k), (n, k), (m, n)])

    def fragments(operand, matrix):
        # CuTe's offsets are column-major, and its B is N x K.
        values = matrix.ravel("F")[layout(atom, f"{operand}Layout")]
        return ENCODINGS[trait(atom, f"ValType{operand}")](values)

    sums = run(name, fragments("C", c), fragments("A", a), fragments("B", b))
    return sums, fragments("C", a @ b.T + c)


def load(run, name):
    """The lanes' registers after an `ldmatrix`, and what they should hold."""
    source, destination = (layout(ATOMS[name], it) for it in ["SrcLayout", "DstLayout"])
    random = np.random.default_rng(0)
    # These layouts count bits. No two elements are alike, and the rows lie in no order.
    elements = random.choice(1 << 16, source.size // 16, replace=False).astype(np.uint16)
    bits = np.unpackbits(elements.view(np.uint8), bitorder="little")
    rows, expected = (np.packbits(bits[it], 1, bitorder="little") for it in [source, destination])
    places = random.permutation(len(rows)).astype(np.uint32)
    return run(name, np.zeros_like(expected), rows, places), expected


def outcome(run, name):
    return (product if name.startswith("mma") else load)(run, name)


def statement(function):
    """A function's `asm`: its instruction, and each operand's constraints and expressions."""
    [(literals, rest)] = re.findall(r'\basm[\w\s]*\(((?:\s*"[^"]*")+)([^;]*);', function)
    text = "".join(re.findall(r'"([^"]*)"', literals)).replace(r"\n", "")
    instruction, operands = re.fullmatch(r"([\w.]+)\s*(.*);", text).groups()
    bound = re.findall(r'"([=+]?\w)"\(((?:[^()]|\([^()]*\))*)\)', rest)
    return instruction, [
        (operand[0], [bound[int(number)] for number in re.findall(r"%(\d+)", operand)])
        for operand in re.findall(r"\{.*?\}|\[%\d+\]|[^,\s]+", operands)
    ]


def in_cutes_words(constraint, expression, is_destination):
    """CuTe numbers its registers, and names D and C apart where we update the sums in place."""
    if constraint.startswith("+"):
        constraint = "=" * is_destination + constraint[1:]
    if expression == "(u32)__cvta_generic_to_shared(row)":
        return constraint, "smem_int_ptr"
    name, index = re.fullmatch(r"([a-z]+)\[?(\d?)\]?", expression).groups()
    names = {"sums": "d" if is_destination else "c", "matrices": "dst"}
    return constraint, names.get(name, name) + (index or "0")


def statements(ptx, name):
    """Our `asm` statement and CuTe's, in the same words."""
    instruction, operands = statement(definition(rf"void {name}\(", ptx))
    # We put ldmatrix's shape where the PTX manual does. CuTe has it later, and ptxas takes both.
    instruction = re.sub(r"(\.m8n8)(\.x\d(?:\.trans)?)", r"\2\1", instruction)
    operands = [
        (bracket, [in_cutes_words(*it, at == 0) for it in registers])
        for at, (bracket, registers) in enumerate(operands)
    ]
    return (instruction, operands), statement(definition(rf"^struct {ATOMS[name]}\b", headers()))


def test_every_matrix_instruction_has_an_atom():
    functions = re.findall(r"^INLINE \w+ (\w+)\((.*?)(?=^INLINE|\Z)", PTX, re.DOTALL | re.MULTILINE)
    assert {name for name, body in functions if re.search(r'"\w*(mma|matrix)\.', body)} == {*ATOMS}


@pytest.mark.parametrize("name", ATOMS)
def test_instructions_and_their_operands_match_cutlass(name):
    ours, theirs = statements(PTX, name)
    assert ours == theirs


@pytest.mark.parametrize("name", ATOMS)
def test_fragments_lie_where_cutlass_puts_them(run, name):
    np.testing.assert_array_equal(*outcome(run, name), strict=True)


def replaced(text, old, new):
    assert old in text
    return text.replace(old, new)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("mma_m16n8k8_f16", "{%4, %5}", "{%5, %4}"),
        ("mma_m16n8k16_f16", '"r"(a[1]), "r"(a[2])', '"r"(a[2]), "r"(a[1])'),
        ("mma_m16n8k16_f16", '"+f"(sums[3])', '"=f"(sums[3])'),
        ("mma_m16n8k16_bf16", ".row.col", ".col.row"),
        ("ldmatrix_x4", "{%0, %1, %2, %3}, [", "{%0, %2, %1, %3}, ["),
        ("ldmatrix_x4_trans", ".trans", ""),
    ],
)
def test_a_mistake_in_a_statement_is_found(name, old, new):
    ours, theirs = statements(replaced(PTX, old, new), name)
    assert ours != theirs


def test_a_mistake_in_the_emulators_layouts_is_found(tmp_path):
    """Kernels that were written to these layouts would compute the right results on it."""
    sources = shutil.copytree(EMULATOR, tmp_path / "emulator")
    text = (sources / "warps.cpp").read_text("utf-8")
    text = replaced(text, "a[group + 8 * (index % 2)]", "a[2 * group + index % 2]")
    text = replaced(text, "rows = lanes + 8 * matrix", "rows = lanes + 8 * (matrix ^ matrix / 2)")
    (sources / "warps.cpp").write_text(text, "utf-8")
    with emulator(sources, tmp_path, tmp_path) as run:
        assert [name for name in ATOMS if np.array_equal(*outcome(run, name))] == []
