"""Every matmul and convolution as one GEMM loop nest: rows times columns, summed over K."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

from kernelwright.compiler.ir.index import Axis, Expr, expr
from kernelwright.compiler.ir.sizes import size_hint

OperandFormat = Literal["plain", "tf32", "fp16", "fp16x3"]
"""How operands are held: as they are; rounded to TF32; scaled into fp16; scaled into a high and a low fp16."""
Role = str
"""What an input is to a tiled kernel. Each payload lists its own."""
LEAST_RUN, HELD = 32, 8
"""Four threads share each 32 columns of a tile, and each holds 8 neighbours."""
WARP_ROWS = 8
"""The neighbouring rows that a warp's threads hold at one time."""


@dataclass(frozen=True)
class Payload:
    """What a template tells its generators about a kernel. Its class selects them."""

    roles: ClassVar[tuple[Role, ...]] = ()
    nouns: ClassVar[dict[Role, str]] = {}
    """What generated code calls an operand, where that is not its role."""
    most_dots: ClassVar[int] = 1
    """GEMMs of one shape and one A that a kernel can do side by side."""
    may_overwrite: ClassVar[bool] = True
    """Whether a result can take the memory of an operand."""
    tile_columns: ClassVar[int] = 0
    """The most that a tile has, for all its GEMMs together, if its epilogue can combine the columns of a run."""
    is_steered: ClassVar[bool] = False
    """Its tables say how much work it has, so it can be tuned only on real ones."""

    @property
    def is_repaired(self) -> bool:
        """Whether tiles may be recomputed from the stored operands."""
        return False

    def multiplied_columns(self, tiling: "Tiling") -> int:
        """Multiplications for each row and each step along K."""
        return tiling.width + (tiling.chained_k.extent if tiling.chained_k else 0)


@dataclass(frozen=True)
class Segmented(Payload):
    """The kernel's sweep has a length that comes from data."""


@dataclass(frozen=True)
class Scattering(Payload):
    """It has one store, whose addresses come from data. They may repeat along the inner axes."""


@dataclass(frozen=True)
class Sorting(Payload):
    """It sorts each row, and so holds all of it at once."""


@dataclass(frozen=True)
class Gemv(Payload):
    """Its sums are dot products of a few rows `m` with the columns `n` of a matrix, for each `g` of a batch."""


@dataclass(frozen=True)
class SmallKernels(Payload):
    """Generic kernels that share a launch."""


@dataclass(frozen=True)
class Branches(Payload):
    """Kernels that share a launch, each printed by its own generator."""


P = TypeVar("P", bound=Payload)


@dataclass(frozen=True)
class Tiling:
    """A varies along `rows`, and B along `planes`, `columns` and `phases`.

    For a convolution a row is a block of output positions. `phases` runs over the block's last dimension and
    `planes` over its others. Positions that `at` puts outside `shape` are dropped.
    """

    batch: Axis
    rows: Axis
    planes: Axis
    columns: Axis
    phases: Axis
    k: Axis
    shape: tuple[int, ...]
    at: tuple[Expr, ...]
    """Where each sum lies in the result."""
    format: OperandFormat
    payload: Payload
    column_dim: int | None = None
    """The dimension of the result that a reduction in the epilogue may run along."""
    chained_k: Axis | None = None
    """In back-to-back GEMMs, K of the first, whose result becomes A."""

    def payload_as(self, kind: type[P]) -> P:
        assert isinstance(self.payload, kind)
        return self.payload

    def in_example(self) -> "Tiling":
        """With the hint for each symbolic size, for choosing a schedule."""
        axes = {name: axis for name, axis in vars(self).items() if isinstance(axis, Axis)}
        hinted: dict[str, Any] = {name: Axis(axis.name, size_hint(axis.extent)) for name, axis in axes.items()}
        return replace(self, **hinted)

    @property
    def width(self) -> int:
        return self.planes.extent * self.columns.extent * self.phases.extent

    @property
    def multiplications(self) -> int:
        """Those that the kernel does."""
        return self.batch.extent * self.rows.extent * self.payload.multiplied_columns(self) * self.k.extent

    @property
    def parts(self) -> int:
        """Tensors for each operand."""
        return 2 if self.format == "fp16x3" else 1

    @property
    def is_scaled(self) -> bool:
        return is_scaled(self.format)


def held_columns(columns: int, length: int) -> list[Expr]:
    """One thread's, in one run of this length."""
    first = expr(Axis("run", columns // length)) * length + expr(Axis("quad", LEAST_RUN // HELD)) * HELD
    return [first + start + at for start in range(0, length, LEAST_RUN) for at in range(HELD)]


def is_scaled(format: OperandFormat) -> bool:
    return format in ("fp16", "fp16x3")
