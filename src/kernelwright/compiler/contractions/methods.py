"""The ways to do a product, and the sizes that each gives it."""

from dataclasses import dataclass, replace

import torch

from kernelwright.compiler.contractions import blocking, packing
from kernelwright.compiler.contractions.halo import Halo
from kernelwright.compiler.contractions.nodes import Convolution
from kernelwright.compiler.dtypes import HALVES
from kernelwright.compiler.sizes import varies
from kernelwright.compiler.tiling import Arithmetic

TILED: dict[str, Arithmetic] = {
    "split": "split",
    "half": "half",
    "tf32": "tf32",
    "plain": "plain",
    "packed": "plain",
    "sliding": "plain",
    "across": "plain",
    "winograd": "plain",
}


@dataclass(frozen=True)
class Method:
    """A key of TILED; `direct`, as multiplications and a sum; or `library`, `channels_last` or `onednn`."""

    name: str = "library"
    widening: tuple[int, ...] = ()
    pieces: int = 1
    """Cuts a long sum that has few outputs, to keep every processor busy."""
    streams: bool = False
    """The larger operand is split in registers as it is read, and never packed."""
    halo: bool = False
    """A convolution's input is not packed either: each tile's share goes to shared memory as it is read."""
    pools: bool = False
    """Its blocks are made of the windows of the pool that follows."""
    computes: bool = False
    """The larger operand is computed where it is used, and never stored."""
    in_runs: bool = False
    """It is computed in CUDA C++, a run of terms in each thread."""
    tile: int = 0
    """The result is reduced in tiles of this many columns, and never stored."""
    panel: int = 0
    """The weights are packed ahead of time, in panels of this many columns."""

    @property
    def arithmetic(self) -> Arithmetic:
        return TILED[self.name]

    @property
    def is_scaled(self) -> bool:
        return self.arithmetic in ("half", "split")

    @property
    def is_for_cpu(self) -> bool:
        return self.name in ("packed", "sliding", "across", "winograd")

    def __str__(self) -> str:
        blocks = f" in blocks of {'x'.join(map(str, self.widening))}" * (max(self.widening, default=1) > 1)
        return (
            self.name
            + " in registers" * self.streams
            + " in shared memory" * self.halo
            + " ahead of time" * bool(self.panel)
            + blocks
            + ", pooled" * self.pools
            + ", computing an operand" * self.computes
            + " in runs" * self.in_runs
            + ", reduced by tiles" * bool(self.tile)
            + f" in {self.pieces} pieces" * (self.pieces > 1)
        )


@dataclass(frozen=True)
class Hardware:
    processors: int
    tensor_cores: bool
    vectors: bool = False
    """It is a CPU."""
    halos: bool = False
    """Its tensor cores can read a convolution's taps where they lie in shared memory, and it takes CUDA C++."""
    prunes: bool = True
    """Whether methods that cannot pay at a product's size are left out."""
    lanes: int = 16
    """Floats in a CPU's vector."""
    shared_bytes: int = 227 << 10
    """That a GPU's block can have."""

    @property
    def tiled_types(self) -> list[torch.dtype]:
        return [torch.float32, *HALVES] if self.tensor_cores else [torch.float32] * self.vectors


def padded_depth(depth: int, method: Method) -> int:
    return depth if method.name == "packed" or varies(depth) else depth + -depth % 16


def padded_channels(node: Convolution, method: Method) -> int:
    """Enough for loads of 16 bytes, or of 8 where that saves half of the work."""
    channels, vector = node.inputs_per_group, 16 // packing.item_size(node.dtype, method.arithmetic)
    return channels if method.is_for_cpu else channels + -channels % (4 if channels <= 4 else vector)


def halo_of(node: Convolution, method: Method) -> Halo:
    dims = blocking.block(node, method.widening)
    if method.pools:  # which drops a last, partial window
        dims = [replace(each, blocks=size // each.size) for each, size in zip(dims, node.shape[2:], strict=True)]
    vector = 16 // packing.item_size(node.dtype, method.arithmetic)
    return Halo(
        tuple(dims), (node.shape[0], node.inputs_per_group, *node.left.shape[2:]), node.outputs_per_group, vector
    )
