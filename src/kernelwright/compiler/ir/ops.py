"""Every scalar op and reduction that a kernel can hold, with its spelling in each language.

Operands share one compute type. `maximum` and `minimum` pass NaN on, and `quotient` and
`remainder` round toward zero.
"""

from dataclasses import dataclass

import torch

from kernelwright.compiler.ir.dtypes import Number, coerce, extreme, short_name

HEAVY = 8
"""The cost from which a value is worth keeping rather than computing again."""


@dataclass(frozen=True)
class ScalarOp:
    noun: str
    """What generated code calls the result."""
    triton: str
    cpp: str
    cost: int = 1
    boolean: bool = False
    """The result is a bool, whatever the operands are."""
    steps: bool = False
    """The result jumps, so a last-bit error in an operand can show."""
    gives: torch.dtype | None = None
    """The result's type, if that is not its operands'."""

    def result_type(self, operands: torch.dtype) -> torch.dtype:
        return torch.bool if self.boolean else self.gives or operands


def _infix(noun: str, symbol: str, cost: int = 1) -> ScalarOp:
    return ScalarOp(noun, f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}", cost)


def _comparison(noun: str, symbol: str) -> ScalarOp:
    return ScalarOp(noun, f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}", boolean=True, steps=True)


def _library(name: str, operands: str = "{0}", cost: int = HEAVY, steps: bool = False) -> ScalarOp:
    return ScalarOp(f"{name}_of", f"libdevice.{name}({operands})", f"{name}({operands})", cost, steps=steps)


def _bit_cast(name: str, noun: str, dtype: torch.dtype) -> ScalarOp:
    triton = f"tl.cast({{0}}, tl.{short_name(dtype)}, bitcast=True)"
    return ScalarOp(noun, triton, f"{name}({{0}})", cost=0, steps=not dtype.is_floating_point, gives=dtype)


BIT_CASTS = {
    torch.float32: ("float_bits", torch.int32),
    torch.int32: ("as_float", torch.float32),
    torch.float64: ("double_bits", torch.int64),
    torch.int64: ("as_double", torch.float64),
}
"""By the operand's type: the op, and what it gives."""
_LIBRARY = """exp exp2 expm1 log log2 log10 log1p tanh erf erfc sin cos tan asin acos atan sinh cosh asinh acosh atanh
lgamma"""

OPS: dict[str, ScalarOp] = {
    "add": _infix("total", "+"),
    "sub": _infix("difference", "-"),
    "mul": _infix("product", "*"),
    "div": _infix("ratio", "/", cost=3),
    "quotient": ScalarOp("quotient", "{0} // {1}", "{0} / {1}", cost=3),
    "remainder": _infix("rest", "%", cost=3),
    "and": _infix("both", "&"),
    "or": _infix("either", "|"),
    "xor": _infix("differing", "^"),
    "shift_left": _infix("shifted", "<<"),
    "shift_right": _infix("shifted", ">>"),
    "eq": _comparison("is_equal", "=="),
    "ne": _comparison("is_unequal", "!="),
    "lt": _comparison("is_below", "<"),
    "le": _comparison("is_at_most", "<="),
    "not": ScalarOp("opposite", "~{0}", "!{0}"),
    "abs": ScalarOp("magnitude", "tl.abs({0})", "abs({0})"),
    "fma": ScalarOp("total", "tl.fma({0}, {1}, {2})", "fma({0}, {1}, {2})"),
    "maximum": ScalarOp("larger", "maximum({0}, {1})", "maximum({0}, {1})"),
    "minimum": ScalarOp("smaller", "minimum({0}, {1})", "minimum({0}, {1})"),
    "where": ScalarOp("chosen", "tl.where({0}, {1}, {2})", "where({0}, {1}, {2})"),
    "sqrt": ScalarOp("root", "tl.sqrt_rn({0})", "sqrt({0})", cost=4),
    "rsqrt": _library("rsqrt", cost=4),
    **{name: _library(name, cost=1, steps=True) for name in ("floor", "ceil", "trunc", "nearbyint")},
    **{name: _library(name) for name in _LIBRARY.split()},
    **{name: _library(name, "{0}, {1}", 2 * HEAVY) for name in ("pow", "atan2", "hypot")},
    "fmod": _library("fmod", "{0}, {1}", 2 * HEAVY, steps=True),
    "binade": ScalarOp("power", "binade({0})", "binade({0})"),  # these two serve tensor cores only
    "round_tf32": ScalarOp("rounded", "round_tf32({0})", "round_tf32({0})"),
    **{name: ScalarOp("share", "", f"{name}({{0}})") for name in ("one_plus_erf", "over_one_plus_exp")},  # in CUDA C++
    "from_e4m3": ScalarOp("decoded", "from_e4m3({0})", "from_e4m3({0})"),  # of a byte's value
    "to_e4m3": ScalarOp("code", "to_e4m3({0})", "to_e4m3({0})", cost=4, steps=True, gives=torch.int32),  # it saturates
    "copysign": _library("copysign", "{0}, {1}", cost=1),
    **{name: _bit_cast(name, "number" if to.is_floating_point else "bits", to) for name, to in BIT_CASTS.values()},
}


@dataclass(frozen=True)
class Reduction:
    combine: str
    """The scalar op that joins two partial results."""
    positional: bool = False
    """It gives the position of the winner: the first NaN, or else the first of the best values."""

    def identity(self, dtype: torch.dtype) -> Number:
        if self.combine in ("add", "mul"):
            return coerce(self.combine == "mul", dtype)
        return extreme(dtype, largest=self.combine == "minimum")


REDUCTIONS = {
    "sum": Reduction("add"),
    "segment_sum": Reduction("add"),  # see fusion/segments.py
    "dot": Reduction("add"),  # of the products of two inputs; see fusion/gemv.py
    "prod": Reduction("mul"),
    "max": Reduction("maximum"),
    "min": Reduction("minimum"),
    "sort": Reduction("minimum"),  # only as a scan, whose padding then comes last; see templates/sort/
    "argmax": Reduction("maximum", positional=True),
    "argmin": Reduction("minimum", positional=True),
}

INDEXING = ("gather", "scatter", "index", "embedding", "take", "put", "loss", "bincount")
"""In the names of PyTorch's ops that take indices, and raise on a bad one."""
