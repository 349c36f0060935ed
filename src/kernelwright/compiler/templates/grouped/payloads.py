"""Kernels whose loads use the axis `group`, which each tile first reads from a table."""

from dataclasses import dataclass

from kernelwright.compiler.templates.gemm.payloads import Gemm


@dataclass(frozen=True)
class GroupedGemm(Gemm):
    roles = (*Gemm.roles, "group")
