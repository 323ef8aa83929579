"""What the check asks of NVIDIA's driver directly."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref

from .processes import Failure
from .session import Skipped

CAPABILITY_MAJOR = 75


def call(function: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise Failure(f"{function} failed with error {status}")


def card_count() -> int:
    count = ctypes.c_int()
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count))
    return count.value


def first_card() -> tuple[str, int]:
    """Its name, and the major number of its compute capability."""
    name, major = ctypes.create_string_buffer(256), ctypes.c_int()
    call("cuInit", 0)
    call("cuDeviceGetName", name, 255, 0)
    call("cuDeviceGetAttribute", byref(major), CAPABILITY_MAJOR, 0)
    return name.value.decode(), major.value


def has(precision: str) -> bool:
    return first_card()[1] >= {"f32": 0, "fp16": 7, "bf16": 8}[precision]


def require(precision: str) -> None:
    if not has(precision):
        raise Skipped(f"{first_card()[0]} has no {precision}")


@contextlib.contextmanager
def leaving_free(wanted: int) -> Iterator[None]:
    """Holds all but that many bytes of the first card, so that it acts as a smaller one."""
    context, ballast = ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    try:
        call("cuCtxSetCurrent", context)
        call("cuMemGetInfo_v2", byref(free), byref(total))
        if free.value <= wanted:
            raise Skipped(f"the card has only {free.value >> 20} MiB free")
        call("cuMemAlloc_v2", byref(ballast), ctypes.c_size_t(free.value - wanted))
        yield
    finally:
        if ballast:
            call("cuMemFree_v2", ballast)
        call("cuDevicePrimaryCtxRelease_v2", 0)
