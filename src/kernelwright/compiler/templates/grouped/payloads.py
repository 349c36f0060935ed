"""Kernels whose loads use the axis `group`, which each tile first reads from a table."""

from dataclasses import dataclass

from kernelwright.compiler.templates.gemm.payloads import Gemm

LINES = ("line", "inner_line")
"""Axes that each row of A reads from a table, in the order of the role `line`."""


@dataclass(frozen=True)
class GroupedGemm(Gemm):
    roles = (*Gemm.roles, "group", "line")
