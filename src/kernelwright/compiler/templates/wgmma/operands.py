"""Where the operands of a warp-specialised GEMM lie."""

from dataclasses import dataclass
from typing import ClassVar

from kernelwright.compiler.ir.contractions import Slide
from kernelwright.compiler.ir.index import Axis, dense_strides
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Payload, Role
from kernelwright.compiler.ir.values import Buffer, Load, Value


@dataclass(frozen=True)
class WarpSpecialised(Payload):
    """TMA can read both operands where they lie."""

    roles: ClassVar[tuple[Role, ...]] = ("a", "b", "dead")
    most_dots: ClassVar[int] = 3
    may_overwrite: ClassVar[bool] = False
    tile_columns: ClassVar[int] = 256
    has_transposed_b: bool
    """Products that share a kernel agree in this."""
    slides: tuple[Slide, ...] = ()
    filter_shape: tuple[int, ...] = ()
    """For a convolution. A is then its input, channels-last, and K runs over the taps and within each the channels."""
    sides: tuple[int, ...] = ()
    """Of the grid of windows."""
    span: int = 1
    """The neighbouring pixels that each tap reads, as if their channels were one pixel's."""

    @property
    def promotes(self) -> bool:
        """Whether it needs a second set of sums."""
        return False


@dataclass(frozen=True)
class Operand:
    buffer: Buffer
    offset: int
    batch_stride: int
    stride: int
    """Of the dimension that is not contiguous."""
    is_transposed: bool
    """It is contiguous along its rows or columns, and not along K."""


def operands_of(kernel: Kernel) -> tuple[list[Operand], list[Operand]]:
    """The pieces of A, of which only a convolution has several; and each product's B."""
    tiling = kernel.tiling

    def operand(load: Value, free: Axis) -> Operand:
        assert isinstance(load, Load)
        if free is tiling.rows and tiling.payload_as(WarpSpecialised).slides:
            shape, strides = load.buffer.shape, load.buffer.strides or ()
            pairs = zip(shape, strides, dense_strides(shape, (0, *range(2, len(shape)), 1)), strict=True)
            assert all(size == 1 or ours == wanted for size, ours, wanted in pairs), "a later stage has moved it"
            return Operand(load.buffer, 0, 0, 0, False)
        batch, across, along = (load.offset.stride(axis) or 0 for axis in (tiling.batch, free, tiling.k))
        assert 1 in (across, along) and across * along * max(load.buffer.dtype.itemsize, 2) % 16 == 0, (
            "a later stage has moved it"
        )
        return Operand(load.buffer, load.offset.constant, batch, across if along == 1 else along, along != 1)

    pieces = [operand(each, tiling.rows) for each in kernel.dots[0]["a"]]
    return pieces, [operand(x["b"][0], tiling.columns) for x in kernel.dots]
