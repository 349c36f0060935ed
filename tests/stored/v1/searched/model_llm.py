"""A candidate put together by kernelwright.

ModelNew takes the same arguments and the same state_dict as Model.

The kernels run only for the shapes, strides, dtypes and settings that they were verified for, and only
when no gradient is needed: call it under torch.no_grad(). Any other call runs the original code.
"""


# ---- The original model ----------------------------------------------------------------------------------

import torch
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.sort(1).values[:, -1].clone()

def get_inputs():
    return [torch.randn(24, 2000)]


# ---- The loader of cpp -----------------------------------------------------------------------------------

def _parameters(source: str, name: str) -> list:
    """For each parameter of `void name(...)`: its text, whether it is a pointer, and its dtype if that is known."""
    import re

    import torch

    code = re.sub(r"(?s)//[^\n]*|/\*.*?\*/|__launch_bounds__\s*\([^)]*\)", " ", source)
    found = re.search(rf"\bvoid\s+{name}\s*\(([^)]*)\)", code)
    if not found:
        raise AttributeError(f"the source has no function `void {name}(...)`")
    kinds = {
        "double": torch.float64,
        "float": torch.float32,
        "half|__half|_Float16": torch.float16,
        "__nv_bfloat16|nv_bfloat16|__bf16": torch.bfloat16,
        "u?long|u?int64_t|s?size_t|ptrdiff_t": torch.int64,
        "u?short|u?int16_t": torch.int16,
        "bool|u?char|u?int8_t": torch.uint8,
        "u?int|u?int32_t|unsigned": torch.int32,
    }
    parameters = []
    for text in (" ".join(each.split()) for each in found[1].split(",") if each.strip() not in ("", "void")):
        dtype = next((dtype for words, dtype in kinds.items() if re.search(rf"\b({words})\b", text)), None)
        is_pointer = "*" in text or "[" in text
        if dtype is None and not is_pointer:
            raise TypeError(f"`{text}` of {name} must be a pointer, or a number of a built-in type")
        parameters.append((text, is_pointer, dtype))
    return parameters


def _converter(source: str, name: str, on_gpu: bool):
    """A function that turns tensors and numbers into the ctypes values that the kernel declares."""
    import ctypes

    import torch

    numbers = {
        torch.float64: ctypes.c_double,
        torch.float32: ctypes.c_float,
        torch.int64: ctypes.c_int64,
        torch.int32: ctypes.c_int32,
        torch.int16: ctypes.c_int16,
        torch.uint8: ctypes.c_uint8,
    }
    parameters = _parameters(source, name)

    def convert(args: tuple) -> list:
        if len(args) != len(parameters):
            declared = ", ".join(text for text, _, _ in parameters)
            raise TypeError(f"{name}({declared}) takes {len(parameters)} arguments, and was given {len(args)}")
        values: list = []
        for arg, (text, is_pointer, dtype) in zip(args, parameters, strict=True):
            if is_pointer and arg is None:
                values.append(ctypes.c_void_p())
            elif is_pointer != isinstance(arg, torch.Tensor):
                raise TypeError(f"`{text}` of {name} needs a {'tensor' if is_pointer else 'Python number'}")
            elif not is_pointer:
                values.append(numbers[dtype](arg))
            elif arg.is_cuda != on_gpu or (dtype is not arg.dtype and dtype is not None and dtype.is_floating_point):
                raise TypeError(f"`{text}` of {name} was given a {arg.dtype} tensor on {arg.device}")
            else:
                values.append(ctypes.c_void_p(arg.data_ptr()))
        return values

    return convert


class _Kernels:
    """Each attribute is a kernel, made on first use."""

    def __init__(self, make):
        self._make = make

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        vars(self)[name] = kernel = self._make(name)
        return kernel


def _compile_cpp(source: str, *options: str) -> None:
    import os
    import platform
    import shlex
    import shutil
    import subprocess

    compiler = os.environ.get("CXX") or next(filter(shutil.which, ("g++", "c++", "clang++")), "g++")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = f"-std=c++20 -O3 {native} -fopenmp -fPIC -fno-math-errno -fno-trapping-math -w -include stdint.h"
    command = [*shlex.split(compiler), *flags.split(), "-x", "c++", "-", *options]
    result = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines()
        log = "\n".join(lines[:40])
        culprits = {int(line.split(":")[1]) for line in lines if line.startswith("<stdin>:") and " error: " in line}
        quoted = [f"{at}: {line.strip()}" for at, line in enumerate(source.splitlines(), 1) if at in culprits]
        raise RuntimeError("\n".join([f"{compiler} failed:", log, *quoted[:8]]))


def load_cpp(source: str) -> _Kernels:
    """Builds C++ for this processor. `load_cpp(source).name(*args)` calls its `extern "C" void name(...)`."""
    import ctypes
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        _compile_cpp(source, "-shared", "-o", f"{folder}/kernels.so")
        library = ctypes.CDLL(f"{folder}/kernels.so")

    def make(name: str) -> object:
        convert = _converter(source, name, on_gpu=False)
        if not hasattr(library, name):
            raise AttributeError(f'{name} must be declared extern "C"')
        function = getattr(library, name)
        function.restype = None
        return lambda *args: function(*convert(args))

    return _Kernels(make)


# ---- The written kernels ---------------------------------------------------------------------------------

kernels = load_cpp("""
extern "C" void maxima(const float* x, float* out, long rows, long width) {
    for (long row = 0; row < rows; row++, x += width) {
        float most = x[0];
        for (long at = 1; at < width; ++at) most = x[at] > most || x[at] != x[at] ? x[at] : most;
        out[row] = most;
    }
}
""")

class ModelNew(Model):
    def forward(self, x):
        out = x.new_empty(len(x))
        kernels.maxima(x, out, *x.shape)
        return out


# ---- The guard -------------------------------------------------------------------------------------------

def _form_of(value, gradients: bool) -> object:
    """What a kernel may take for granted about an argument or a weight."""
    import torch

    if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
        if gradients and value.requires_grad:
            return "needs a gradient"
        if value.layout is not torch.strided or value.is_neg() or value.is_conj():
            return (value.shape, value.layout, value.dtype, value.is_neg(), value.is_conj())
        return (value.shape, value.stride(), value.dtype, value.is_cpu, value.is_cuda)
    if isinstance(value, tuple | list):
        return [_form_of(each, gradients) for each in value]
    if isinstance(value, dict):
        return {name: _form_of(each, gradients) for name, each in value.items()}
    return value if value is None or type(value) in (bool, int, str) else type(value).__name__


def _is_set_up(module, expected: tuple, gradients: bool) -> bool:
    """Whether a module has the expected settings, weights and children."""
    settings, weights, children = expected
    if not settings.items() <= vars(module).items():
        return False
    for name, form in weights.items():
        if _form_of(module._parameters.get(name, module._buffers.get(name)), gradients) != form:
            return False
    for name, (kind, hooks, inside) in children.items():
        child = module._modules.get(name)
        if type(child).__name__ != kind or len(child._forward_hooks) + len(child._forward_pre_hooks) != hooks:
            return False
        if not _is_set_up(child, inside, gradients):
            return False
    return True


def _guarded(written, original, call: list, set_up: tuple):
    """A forward that runs `written` on calls like the verified one, and `original` on all others."""
    import functools

    import torch

    @functools.wraps(written)
    def forward(self, *args, **kwargs):
        gradients = torch.is_grad_enabled()
        watched = torch.compiler.is_compiling() or torch._C._get_tracing_state() or torch._C._is_any_autocast_enabled()
        transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
        if watched or transformed or _form_of((args, kwargs), gradients) != call:
            return original(self, *args, **kwargs)
        return (written if _is_set_up(self, set_up, gradients) else original)(self, *args, **kwargs)

    return forward


_CALL = [[(torch.Size([24, 2000]), (2000, 1), torch.float32, True, False)], {}]
_SET_UP = ({'training': False}, {}, {})
ModelNew.forward = _guarded(ModelNew.forward, Model.forward, _CALL, _SET_UP)
