"""Operand formats: how operands are held for tensor cores, and which formats a contraction may use."""

import math
from collections.abc import Sequence

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import apply, where
from kernelwright.compiler.ir.contractions import Contraction, Convolution
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Node
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.tiling import OperandFormat, is_scaled
from kernelwright.compiler.templates.base import Algorithm, Candidate, Expansion

PEAK = 2.0**14
"""A scaled operand's largest magnitude lies between this and twice this."""
LEAST_HALF = 2.0**-24
LEAST_FLOAT = 2.0**-126
SCALING_PAYS = 2e9
"""Multiplications from which fp16's speed can make up for the extra pass that finds its scale."""
NOTES = {
    "fp16x3": "fp32 matmuls run on tensor cores as three fp16 products, at fp32 accuracy",
    "fp16": "where TF32 is allowed, operands are scaled into fp16, which has the same precision",
}


def _precision_flag(node: Contraction) -> str:
    return "cudnn" if isinstance(node, Convolution) else "matmul"


def tensor_core_formats(node: Contraction) -> list[OperandFormat]:
    """Those that are as accurate as PyTorch's flags ask of its own kernels."""
    if node.dtype != torch.float32:
        return ["plain"] if node.dtype in HALVES else []
    flags = torch.backends.cudnn.conv if _precision_flag(node) == "cudnn" else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    if flags.fp32_precision == "tf32":
        return ["fp16", "tf32"]
    return [] if isinstance(node, Convolution) else ["fp16x3"]


def pays(format: OperandFormat, node: Contraction) -> bool:
    if format == "fp16":
        return node.multiplications >= SCALING_PAYS
    return format != "tf32" or node.multiplications < 16 * SCALING_PAYS


def declare(format: OperandFormat, node: Contraction, expansion: Expansion) -> None:
    """To the report, and to the guards."""
    if format in NOTES:
        expansion.note(NOTES[format])
    if format in ("fp16", "tf32"):
        expansion.graph.flags.add(_precision_flag(node))


def least_sum(format: OperandFormat, depth: int) -> int:
    """For a sum of scaled terms above this, what fp16 rounds away near zero is less than one rounding of the sum."""
    return math.ceil(
        (1024 if format == "fp16x3" else 0.25) * math.sqrt(4 * size_hint(depth) if varies(depth) else depth)
    )


def scale_of(operand: Node, dims: Sequence[int]) -> Node:
    """The power of two that brings the largest finite magnitude along `dims` to the top of fp16's range."""
    size = apply("abs", operand)
    largest = build.reduce("max", where(build.less(size, math.inf), size, 0), dims)
    return apply("maximum", build.mul(apply("binade", largest), 1 / PEAK), LEAST_FLOAT)


def parts_of(operand: Node, format: OperandFormat, scale: Node | None) -> list[Node]:
    """Each is a tensor of its own."""
    if scale is None:
        return [apply("round_tf32", operand) if format == "tf32" else build.copy(operand)]
    scaled = build.mul(operand, build.div(1, scale))
    # Nothing may vanish: a kernel knows by a tiny sum that it has to look at the original operands.
    vanishes = apply("and", build.less(apply("abs", scaled), LEAST_HALF), apply("ne", operand, 0))
    scaled = where(vanishes, LEAST_HALF, scaled)  # for the low part too, which would cancel it
    high = build.cast(scaled, torch.float16)
    return [high] if format == "fp16" else [high, build.copy(build.sub(scaled, high), torch.float16)]


def padded(node: Node, dim: int, multiple: int) -> Node:
    """A size that varies is left as it is: kernels mask their loads."""
    after = [-size % multiple if each == dim and not varies(size) else 0 for each, size in enumerate(node.shape)]
    return build.pad(node, [0] * len(node.shape), after, 0)


def item_size(dtype: torch.dtype, format: OperandFormat) -> int:
    return 2 if is_scaled(format) else dtype.itemsize


def candidate(format: OperandFormat, algorithm: Algorithm, pays: bool) -> Candidate:
    """A large model measures only one of the two formats that TF32 allows."""
    return Candidate(format, algorithm, 80, pays, replaces=("fp16",) if format == "tf32" else ())
