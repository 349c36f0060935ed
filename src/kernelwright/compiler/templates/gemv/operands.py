"""What the GEMV's printers ask of a kernel."""

from kernelwright.compiler.ir.axes import step_of
from kernelwright.compiler.ir.index import Digit
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Load, walk


def matrix_of(gemv: Kernel) -> Load | None:
    """The load that brings most of its bytes."""
    loads = (each for each in walk([gemv.dot_products[0].inputs[1]]) if isinstance(each, Load))
    return max(loads, key=lambda load: load.buffer.nbytes, default=None)


def packing_of(gemv: Kernel) -> int:
    """How many neighbours along K share an element of the matrix."""
    (k,), matrix = gemv.inner, matrix_of(gemv)
    atoms = [atom for atom, _ in matrix.offset.terms] if matrix else []
    divisors = (each.divisor for each in atoms if isinstance(each, Digit) and each.inner.stride(k) == 1)
    return 1 if k in atoms else min(divisors, default=1)


def lies_by_columns(gemv: Kernel) -> bool:
    """Whether neighbours in the matrix's memory belong to different outputs."""
    (_, _, n, k), matrix = gemv.gemv_axes, matrix_of(gemv)
    return matrix is not None and 0 < step_of(matrix.offset, n) < step_of(matrix.offset, k)
