"""Where a GEMM kernel's operands come from."""

from dataclasses import dataclass
from typing import ClassVar

from kernelwright.compiler.ir.tiling import Payload


@dataclass(frozen=True)
class Gemm(Payload):
    """Both lie in memory.

    A scaled operand has one or two parts and a scale, which is what 1 in a part is worth. Without a scale it is scaled
    in registers. Exact operands are the originals, for tiles in which the stored ones may have lost something.
    `hidden` counts the terms at each end of a sum that need not be added. `dead` is the table of `Matmul.dead`.
    """

    roles: ClassVar[tuple[str, ...]] = ("a", "a_scale", "exact_a", "b", "b_scale", "exact_b", "hidden", "dead")


@dataclass(frozen=True)
class Prepacked(Gemm):
    """B was packed ahead of time, in panels of this many columns."""

    panel: int


class Prologue(Gemm):
    """A is computed tile by tile, and never stored."""

    roles = (*Gemm.roles, "computed")


class Dequantise(Prologue):
    """Each thread computes runs of A straight into the tensor cores' registers."""
