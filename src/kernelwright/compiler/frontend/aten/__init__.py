"""From torch.export's ATen graph to ours. Importing each module here registers its lowerings."""

from kernelwright.compiler.frontend.aten import (
    activations,
    bits,
    cells,
    composites,
    gathers,
    losses,
    pointwise,
    reductions,
    resizing,
    special,
    views,
    windows,
)
from kernelwright.compiler.frontend.aten import contractions as products
from kernelwright.compiler.frontend.aten.importer import lower

__all__ = [
    "activations",
    "bits",
    "cells",
    "composites",
    "gathers",
    "losses",
    "lower",
    "pointwise",
    "products",
    "reductions",
    "resizing",
    "special",
    "views",
    "windows",
]
