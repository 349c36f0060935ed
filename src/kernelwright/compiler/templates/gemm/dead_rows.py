"""How a GEMM's kernel gets the table of `Matmul.dead`."""

from kernelwright.compiler.ir.contractions import Matmul, Read
from kernelwright.compiler.templates.base import Expansion
from kernelwright.compiler.templates.gemm.tiler import Nest

NOTE = "GEMMs skip the rows that cannot reach a result, such as those of padding"


def dead_rows(expansion: Expansion, node: Matmul, nest: Nest) -> list[Read]:
    if not node.dead:
        return []
    expansion.note(NOTE)
    return [Read("dead", node.dead, (nest.row,))]
