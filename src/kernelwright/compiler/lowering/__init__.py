"""From torch.export's ATen graph to ours. Importing each module here registers its lowerings."""

from kernelwright.compiler.lowering import (
    activations,
    gathers,
    losses,
    pointwise,
    products,
    reductions,
    resizing,
    views,
    windows,
)
from kernelwright.compiler.lowering.importer import lower

__all__ = [
    "activations",
    "gathers",
    "losses",
    "lower",
    "pointwise",
    "products",
    "reductions",
    "resizing",
    "views",
    "windows",
]
