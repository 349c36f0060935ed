"""Brings Triton's interpreter nearer to a GPU, where it would fail a right kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

_SAME_IN_TORCH = """abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1
floor fmod hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt sin sinh sqrt tan tanh trunc"""
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH.split()},
    **{f"fast_{name}f": getattr(torch, name) for name in ("cos", "exp", "log", "log2", "pow", "sin", "tan", "tanh")},
    "fast_dividef": torch.div,
    "rint": torch.round,
    "nearbyint": torch.round,
    "normcdf": torch.special.ndtr,
}


def mend() -> None:
    """Call it before kernels are imported, since they take libdevice's functions by name."""
    if not triton.knobs.runtime.interpret:
        return
    triton.runtime.Autotuner._bench = lambda *args, **kwargs: [1.0] * 3  # all tie, so the first is taken
    for name, function in _LIBDEVICE.items():
        for module in (libdevice, cuda_libdevice):
            setattr(module, name, partial(_elementwise, function))
    convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda arg: _float32(arg) if isinstance(arg, float) else convert(arg)
    _mend_arithmetic(interpreter.InterpreterBuilder)
    for kind in (interpreter.ReduceOps, interpreter.ScanOps):
        kind.apply_impl = _in_float32(kind.apply_impl)


def _float32(value: float) -> Any:
    return tl.tensor(interpreter.TensorHandle(numpy.array([value], numpy.float32), tl.float32), tl.float32)


def _elementwise(function: Callable[..., torch.Tensor], *args: Any) -> Any:
    values = [arg if isinstance(arg, tl.tensor) else _float32(getattr(arg, "value", arg)) for arg in args]
    result = function(*(torch.tensor(value.handle.data) for value in values)).numpy()
    dtype = {"bool": tl.int1, "float32": tl.float32, "float64": tl.float64}.get(result.dtype.name, values[0].dtype)
    kind = tl.block_type(dtype, list(result.shape)) if any(value.shape for value in values) else dtype
    return tl.tensor(interpreter.TensorHandle(result, dtype), kind)


def _widened(handle: Any) -> Any:
    """The interpreter keeps bfloat16 as its bits, and would compute on those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)


def _bfloat16(values: Any) -> Any:
    bits = torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(bits, tl.bfloat16)


def _in_float32(apply: Callable[..., Any]) -> Callable[..., Any]:
    """For a reduction or a scan of one bfloat16 tile."""

    def widened(self: Any, tiles: Any) -> Any:
        if [each.dtype for each in tiles] != [tl.bfloat16]:
            return apply(self, tiles)
        result = apply(self, (tiles[0].to(tl.float32),))
        return (result[0] if isinstance(result, list | tuple) else result).to(tl.bfloat16)

    return widened


def _mend_arithmetic(builder: Any) -> None:
    plain_op, plain_cast, plain_dot = builder.binary_op, builder.cast_impl, builder.create_dot
    plain_fma = builder.create_fma

    def binary_op(self: Any, left: Any, right: Any, op: Any) -> Any:
        result = plain_op(self, _widened(left), _widened(right), op)
        if result.data.dtype == bool:  # it would have the operands' type
            return interpreter.TensorHandle(result.data, tl.int1)
        return _bfloat16(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def cast(self: Any, source: Any, kind: Any) -> Any:
        source = _widened(source)
        return _bfloat16(source.data) if kind.scalar == tl.bfloat16 else plain_cast(self, source, kind)

    def fma(self: Any, x: Any, y: Any, z: Any) -> Any:
        """It would round the product too."""
        exact = _widened(x).data.astype(numpy.float64) * _widened(y).data + _widened(z).data
        if z.dtype.scalar == tl.bfloat16:
            return _bfloat16(exact)
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    builder.binary_op, builder.cast_impl = binary_op, cast
    builder.create_fma = lambda self, x, y, z: (fma if z.dtype.scalar.is_floating() else plain_fma)(self, x, y, z)
    builder.create_dot = lambda self, a, b, *rest: plain_dot(self, _widened(a), _widened(b), *rest)
    builder.get_bf16 = lambda self, value: _bfloat16([value])
