"""The few CUDA driver calls that torch does not offer. Each needs torch's context to be current."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kernelwright.core.errors import JudgeError

_OUT_OF_MEMORY = 2
_LAZY_PEER_ACCESS = 1
_PERSISTING_L2_LIMIT = 6
_KERNEL_NODE, _LOCAL_SIZE_BYTES = 0, 3
_COMPUTE_MODE, _MPS_ENABLED, _EXCLUSIVE_PROCESS = 20, 133, 3


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("launch", ctypes.c_uint * 7),
        ("arguments", ctypes.c_void_p * 2),
        ("kernel", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
    )


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise JudgeError("The referee needs NVIDIA's driver to judge on a GPU", "Use --device cpu.") from None


def _call(name: str, *args: object) -> None:
    if status := getattr(_driver(), name)(*args):
        if status == _OUT_OF_MEMORY:
            raise MemoryError("CUDA out of memory")
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error in {name}: {(text.value or b'').decode()} ({status})")


def identify(index: int) -> tuple[str, bool]:
    """A GPU's UUID, and whether only one process at a time can use it. This one needs no context."""
    device, mode, has_mps, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), (ctypes.c_ubyte * 16)()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDeviceGetUuid_v2", ctypes.byref(uuid), device)
    _driver().cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, device)
    _driver().cuDeviceGetAttribute(ctypes.byref(has_mps), _MPS_ENABLED, device)  # unknown before CUDA 12.3
    return bytes(uuid).hex(), mode.value == _EXCLUSIVE_PROCESS and not has_mps.value


def allocate_shared(size: int) -> tuple[int, bytes]:
    """The address of new device memory, and the handle by which another process opens it."""
    address, handle = ctypes.c_uint64(), _IpcHandle()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    _call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    return address.value, bytes(handle)


def free(address: int) -> None:
    _driver().cuMemFree_v2(ctypes.c_uint64(address))


def open_shared(handle: bytes) -> int:
    address = ctypes.c_uint64()
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), _IpcHandle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return address.value


def fill(address: int, size: int, byte: int) -> None:
    _call("cuMemsetD8_v2", ctypes.c_uint64(address), ctypes.c_ubyte(byte), ctypes.c_size_t(size))


def persisting_l2_bytes() -> int:
    """How much of the L2 cache is set aside for pinned data."""
    size = ctypes.c_size_t()
    _driver().cuCtxGetLimit(ctypes.byref(size), _PERSISTING_L2_LIMIT)
    return size.value


def unpin_l2() -> None:
    _driver().cuCtxResetPersistingL2Cache()


def local_bytes_in(graph: int) -> list[tuple[str, int]]:
    """The mangled name of each kernel in a CUDA graph, and its local memory for each thread. Needs CUDA 12.3."""
    count, found = ctypes.c_size_t(), []
    _call("cuGraphGetNodes", ctypes.c_void_p(graph), None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    _call("cuGraphGetNodes", ctypes.c_void_p(graph), nodes, ctypes.byref(count))
    for node in map(ctypes.c_void_p, nodes):
        kind, size, name, fields = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p(), _KernelNode()
        _call("cuGraphNodeGetType", node, ctypes.byref(kind))
        if kind.value != _KERNEL_NODE or _driver().cuGraphKernelNodeGetParams_v2(node, ctypes.byref(fields)):
            continue
        function = ctypes.c_void_p(fields.function)
        if not function:
            _driver().cuKernelGetFunction(ctypes.byref(function), ctypes.c_void_p(fields.kernel))
        is_named = not _driver().cuFuncGetName(ctypes.byref(name), function)
        if is_named and not _driver().cuFuncGetAttribute(ctypes.byref(size), _LOCAL_SIZE_BYTES, function):
            found.append(((name.value or b"").decode(errors="replace"), size.value))
    return found


@contextmanager
def one_work_queue() -> Iterator[None]:
    """A context that is made within starts sooner, but its streams take turns. So no side is timed or probed in it."""
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
