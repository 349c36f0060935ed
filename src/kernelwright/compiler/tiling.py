"""Every matmul and convolution as one loop nest: rows times columns, summed over a depth."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from kernelwright.compiler.index import Axis, Expr
from kernelwright.compiler.sizes import usual

if TYPE_CHECKING:
    from kernelwright.compiler.contractions.halo import Halo
    from kernelwright.compiler.contractions.nodes import Plane

Arithmetic = Literal["plain", "tf32", "half", "split"]
"""How operands are held: as they are; rounded to TF32; scaled into fp16; scaled into a high and a low fp16."""
Softmax = Literal["none", "plain", "safe"]
"""A row that is masked throughout gives NaN under a plain one, and zeros under a safe one."""
Role = Literal[
    "left", "left_unit", "exact_left", "right", "right_unit", "exact_right", "exact_term",
    "query", "keys", "key_unit", "exact_keys", "logit", "hidden", "computed", "skipped", "gap", "first", "next",
]  # fmt: skip
"""What an input is to a tiled product.

A scaled operand has one or two parts and a unit, which is what 1 in a part is worth. Without a unit it is scaled in
registers. Exact operands are the originals, for tiles in which the stored ones may have lost something. In attention
the left operand is not stored: it is `logit`, a function of query times keys. `hidden` counts the terms at
each end of a sum that need not be added. `computed` stands in for a left operand that is not stored.
`skipped` and `gap` are the tables in `contractions/skipping.py`. A loop over time has a `first` and a `next` for each
state, and a `right` for each run of columns that it reads.
"""


@dataclass(frozen=True)
class Tiling:
    """The left operand varies along `rows`, and the right along `planes`, `columns` and `phases`.

    For a convolution a row is a block of output positions. `phases` runs over the block's last dimension and
    `planes` over its others. Positions that `at` puts outside `shape` are dropped.
    """

    batch: Axis
    rows: Axis
    planes: Axis
    columns: Axis
    phases: Axis
    depth: Axis
    shape: tuple[int, ...]
    at: tuple[Expr, ...]
    """Where each sum lies in the result."""
    arithmetic: Arithmetic
    column_dim: int | None = None
    """The dimension of the result that a fused reduction may run along."""
    features: Axis | None = None
    """In attention, the depth of the first product."""
    softmax: Softmax = "none"
    halo: "Halo | None" = None
    """For a convolution that takes its left operand as it is, in the halo's own axes."""
    plane: "Plane | None" = None
    """The same, for a convolution in which each output reads one channel."""
    is_across: bool = False
    """The columns are then its channels, the planes its lines, and the rows run along a line."""
    winograd: int = 0
    """The side of a block of outputs. The right operand then holds transformed weights."""
    window: tuple[int, ...] = (1, 1)
    """Of a pool after a Winograd convolution. `planes` then runs over a block's windows, and `phases` over each."""
    panel: int = 0
    """If the right operand was packed ahead of time, the columns in each of its panels."""
    kept: tuple[int, ...] = ()
    """In a loop over time, the states that are results. `phases` runs over those, and `planes` over the steps."""
    in_runs: bool = False
    """Each thread computes runs of the left operand, in CUDA C++."""

    def in_example(self) -> "Tiling":
        """With the usual value of each size that varies, for choosing a schedule."""
        axes = {name: axis for name, axis in vars(self).items() if isinstance(axis, Axis)}
        fixed: dict[str, Any] = {name: Axis(axis.name, usual(axis.extent)) for name, axis in axes.items()}
        return replace(self, **fixed)

    @property
    def is_prepared(self) -> bool:
        """The right operand was packed ahead of time."""
        return bool(self.panel) or self.is_across

    @property
    def width(self) -> int:
        return self.planes.extent * self.columns.extent * self.phases.extent

    @property
    def multiplications(self) -> int:
        """Those that the kernel does."""
        width = self.columns.extent if self.winograd else self.width + (self.features.extent if self.features else 0)
        return self.batch.extent * self.rows.extent * width * self.depth.extent

    @property
    def parts(self) -> int:
        """Tensors for each operand."""
        return 2 if self.arithmetic == "split" else 1

    @property
    def is_scaled(self) -> bool:
        return self.arithmetic in ("half", "split")
