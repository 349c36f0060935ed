"""8-bit floats. Kernels see only their codes, as uint8, and PyTorch gets a view of those with the right dtype.

So a cast is arithmetic that fuses in any language, and an op that only moves elements is that op on bytes.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, bit_cast, cast, less, mul, sub, where
from kernelwright.compiler.ir.folding import number_in, operands_of, past_copies
from kernelwright.compiler.ir.graph import Call, Input, Node, Shape

VIEW = "aten.view.dtype"
CASTS = ("_to_copy", "copy")
MOVES = """view _unsafe_view squeeze unsqueeze alias detach expand permute t transpose slice select split unbind flip
split_with_sizes repeat cat stack roll clone slice_scatter select_scatter gather index index_select embedding
index_copy index_put empty empty_like new_empty""".split()  # noqa: SIM905
EXPONENT, FRACTION = 0x7F800000, 0x007FFFFF
"""Of a float32."""
POWERS = torch.float8_e8m0fnu
E4M3_MAX = 448


@dataclass(frozen=True)
class Format:
    digits: int
    bias: int


FORMATS = {torch.float8_e4m3fn: Format(3, 7), torch.float8_e5m2: Format(2, 15)}
DTYPES = (*FORMATS, POWERS)


@functools.cache
def _codes_beyond_range(dtype: torch.dtype, device: torch.device) -> list[int]:
    """For a large number, infinity and NaN. Some versions of PyTorch saturate, and others give NaN."""
    return torch.tensor([1e30, math.inf, math.nan], device=device).to(dtype).view(torch.uint8).tolist()


def _is_clamped(x: Node) -> bool:
    """To the range of e4m3."""
    for op, sign in (("minimum", 1), ("maximum", -1)):
        _, operands = operands_of(past_copies(x, casts=True), op)
        if not operands or (limit := number_in(operands[1])) is None or not 0 <= sign * limit <= E4M3_MAX:
            return False
        x = operands[0]
    return True


def _as_e4m3(x: Node, device: torch.device) -> Node:
    """The kernels' op saturates. The code after the largest number's is NaN."""
    code, size = apply("to_e4m3", x), apply("abs", x)
    large, infinite, nan = _codes_beyond_range(torch.float8_e4m3fn, device)
    if infinite != nan or _is_clamped(x):
        return code
    return add(code, cast(less(E4M3_MAX + 16 if large == nan else torch.finfo(x.dtype).max, size), torch.int32))


def encoded(x: Node, dtype: torch.dtype, device: torch.device) -> Node:
    """To the nearest, with ties to even."""
    bits = bit_cast(x := cast(build.rounded(x), torch.float32))
    if dtype == torch.float8_e4m3fn:
        return cast(_as_e4m3(x, device), torch.uint8)
    if dtype == POWERS:
        exponent = apply("shift_right", apply("and", bits, EXPONENT), 23)
        half = where(apply("eq", exponent, 0), build.full((), 1 << 22, torch.int32), (1 << 22) - 1)
        is_upper = cast(less(half, apply("and", bits, FRACTION)), torch.int32)
        return cast(build.clamp(add(exponent, is_upper), None, 255), torch.uint8)
    form, size = FORMATS[dtype], apply("abs", x)
    (large, infinite, nan), least, spare = _codes_beyond_range(dtype, device), 128 - form.bias << 23, 23 - form.digits
    finite = where(less(size, 2.0**17), size, 2.0**17)
    binade = build.clamp(apply("and", bit_cast(finite), EXPONENT), least, None)
    anchor = add(binade, spare << 23)  # its last place is the format's, so adding it rounds
    steps = sub(bit_cast(add(finite, bit_cast(anchor))), anchor)
    code = build.clamp(add(steps, apply("shift_right", sub(binade, least), spare)), None, large)
    code = code if infinite == large else where(apply("eq", size, math.inf), infinite, code)
    code = where(apply("eq", x, x), code, nan)
    return cast(apply("or", code, apply("and", apply("shift_right", bits, 24), 128)), torch.uint8)


def decoded(codes: Node, dtype: torch.dtype) -> Node:
    if dtype == torch.float8_e4m3fn:
        return apply("from_e4m3", cast(codes, torch.float32))
    codes = cast(codes, torch.int32)
    if dtype == POWERS:
        is_edge = apply("or", apply("eq", codes, 0), apply("eq", codes, 255))
        return bit_cast(
            apply("or", apply("shift_left", codes, 23), apply("shift_left", cast(is_edge, torch.int32), 22))
        )
    size = apply("and", codes, 127)
    moved = apply("shift_left", size, 21)
    bits = where(less(size, 124), add(moved, 112 << 23), apply("or", moved, EXPONENT))
    bits = where(less(size, 4), bit_cast(mul(cast(size, torch.float32), 2.0**-16)), bits)
    return bit_cast(apply("or", bits, apply("shift_left", sub(codes, size), 24)))


def converted(x: Node, old: torch.dtype | None, new: torch.dtype | None, device: torch.device) -> Node:
    """A dtype of None is any other than fp8."""
    if old == new:
        return x
    x = decoded(x, old) if old else x
    return encoded(x, new, device) if new else x


def viewed_as(codes: Node, dtype: torch.dtype) -> Call:
    return Call((), dtype, VIEW, (codes, dtype), {}, None, aliases=True)


def codes_in(x: Node) -> Node | None:
    """If it is a view of them."""
    return x.args[0] if isinstance(x, Call) and x.function == VIEW and x.args[0].dtype == torch.uint8 else None


def codes_of(x: Node, shape: Shape, strides: Shape) -> Node:
    return codes_in(x) or Call(shape, torch.uint8, VIEW, (x, torch.uint8), {}, strides, aliases=True)


def known_codes(x: Node) -> Node | None:
    """Where the node itself tells their shape."""
    return codes_of(x, x.shape, x.strides or ()) if isinstance(x, Input) else codes_in(x)


def dtype_of(node: fx.Node) -> torch.dtype | None:
    """Of its first result, if that is one of these."""
    first, *_ = *tree_leaves(node.meta.get("val")), None
    return first.dtype if isinstance(first, torch.Tensor) and first.dtype in DTYPES else None


def works_on_codes(node: fx.Node, name: str) -> bool:
    if getattr(node.target, "namespace", "") != "aten":
        return False
    if name in CASTS or node.target is torch.ops.aten.view.dtype:
        return True
    if name == "_scaled_mm":
        return not dtype_of(node)
    values = (x for each in (node, *node.all_input_nodes) for x in tree_leaves(each.meta.get("val")))
    kinds = {x.dtype for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()}
    return name in MOVES and len(kinds) == 1 and not (name == "index_put" and any(node.args[3:]))


@contextlib.contextmanager
def as_bytes(node: fx.Node) -> Iterator[None]:
    """Meanwhile the traced values of the node and of its operands are uint8 where they were fp8."""
    values = {each: each.meta["val"] for each in (node, *node.all_input_nodes) if dtype_of(each)}
    for each, value in values.items():
        each.meta["val"] = tree_map(lambda tensor: tensor.view(torch.uint8), value)
    try:
        yield
    finally:
        for each, value in values.items():
            each.meta["val"] = value
