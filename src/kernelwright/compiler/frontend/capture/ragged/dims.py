"""Dimensions whose size depends on data. Each is laid out in a fixed number of tiles, with a mask."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, spread, tracer
from kernelwright.compiler.frontend.capture.ragged.numbers import Number
from kernelwright.compiler.frontend.symbolic_sizes import hint

FEW_ITERATIONS = 8
"""Up to this many, each reads all tiles for its sum. More scatter them."""
LEAST_TILE, CPU_TILE, GPU_TILE = 16, 64, 128


def tile_rows(rows: int, groups: int, is_cpu: bool, least: int = LEAST_TILE) -> int:
    """A power of two, of up to half an average group."""
    share = max(rows // (2 * groups), least)
    return min(1 << share.bit_length() - 1, CPU_TILE if is_cpu else GPU_TILE)


class Dim:
    """Each tile belongs to one iteration, and holds its elements in order. What is not `valid` holds anything."""

    def __init__(self, counts: Tensor, valid: Tensor, limit: int, owner: Tensor | None = None) -> None:
        self.counts, self.valid, self.limit = counts, valid, limit
        """The size in each iteration, or 0 if that is skipped; and a bound on it."""
        self.owner = owner
        """For each tile. None if there is one tile for each iteration."""
        self.first: Tensor | None = None
        """Each iteration's first slot, if its elements have no gaps between them."""
        self.ranges: list[tuple[Tensor, Number]] = []
        """The positions of each range that has been read into it, with their start."""
        self.origin: int | None = None
        """If nothing bounds it where it is made: the number of that size."""
        self.fixed: Any = None
        """The size that it has been assumed to have."""
        self.scope = tracer().scope
        self.length = Number(counts)
        self.tiles, self.rows = valid.shape
        self.capacity = self.tiles * self.rows
        """A bound on the sum of the sizes."""

    def named(self, length: Number | None = None) -> Dim:
        self.length = self.length if length is None else length
        self.length.most = self.limit if self.length.most is None else self.length.most
        self.scope.dims[self.length.form] = self
        return self

    @classmethod
    def dense(cls, length: Number, limit: int, capacity: int | None = None, least_tile: int = LEAST_TILE) -> Dim:
        """The lengths are assumed to be at most `limit`. The caller answers for their sum, which is `capacity`."""
        trace = tracer()
        trace.depends_on_data()
        scope, counts = trace.scope, length.data.clamp(0, limit)
        counts = (counts if scope.active is None else torch.where(scope.active, counts, 0)).expand(scope.count)
        if capacity is None or capacity >= scope.count * limit:
            position = trace.arange(limit).expand(scope.count, limit)
            dim, first = cls(counts, position < counts[:, None], limit), trace.arange(scope.count) * limit
        else:
            rows = tile_rows(hint(capacity), scope.count, trace.device.type == "cpu", least_tile)
            partial = min(scope.count, capacity) if type(capacity) is int else scope.count
            tiles = trace.arange((capacity + partial * (rows - 1)) // rows)
            ends = (needed := (counts + (rows - 1)) // rows).cumsum(0)
            owner = (ends[None, :-1] <= tiles[:, None]).sum(1)
            first = ((ends - needed) * rows).clamp(max=tiles.shape[0] * rows)
            position = (tiles * rows - first.index_select(0, owner))[:, None] + trace.arange(rows)
            dim = cls(counts, position < counts.index_select(0, owner)[:, None], limit, owner)
            dim.capacity = capacity
        dim.first, dim.position = first, position
        return dim.named(length)

    @classmethod
    def masked(cls, mask: Tensor, within: Dim | None = None) -> Dim:
        """The places where a mask is true, left where they are. It has a row for each tile of `within`."""
        tracer().depends_on_data()
        if within is None:
            return cls(mask.sum(1), mask, mask.shape[1]).named()
        limit = within.limit * (mask.shape[1] // within.rows)
        return cls(within.total(mask.sum(1), "sum"), mask, limit, within.owner).named()

    def scaled(self, factor: int) -> Dim:
        """With the fixed dimension that follows it."""
        valid = self.valid.repeat_interleave(factor, 1)
        dim = Dim(self.counts * factor, valid, self.limit * factor, self.owner)
        dim.first = None if self.first is None else self.first * factor
        dim.position = (self.position[:, :, None] * factor + tracer().arange(factor)).flatten(1)
        return dim.named(self.length * factor)

    def cut(self, length: Number) -> Dim:
        """Its first elements."""
        counts = torch.minimum(self.counts, length.data.clamp(min=0))
        dim = Dim(counts, self.valid & (self.position < self.by_tile(counts)[:, None]), self.limit, self.owner)
        dim.first, dim.position = self.first, self.position
        return dim.named(length)

    @cached_property
    def running(self) -> Tensor:
        return self.valid.flatten().cumsum(0, dtype=torch.int32)

    @cached_property
    def before(self) -> Tensor:
        return self.counts.cumsum(0) - self.counts

    @cached_property
    def position(self) -> Tensor:
        """Of each element within its iteration."""
        return self.running.view(self.tiles, self.rows) - 1 - self.by_tile(self.before)[:, None]

    @cached_property
    def iteration(self) -> Tensor:
        return tracer().arange(self.tiles) if self.owner is None else self.owner

    def by_tile(self, values: Tensor) -> Tensor:
        """From a value for each iteration, or one for all."""
        return values if self.owner is None or values.shape[0] == 1 else values.index_select(0, self.owner)

    def slots(self, iteration: Tensor, position: Tensor) -> Tensor:
        """Where elements lie among all the tiles' rows. One that does not exist gets some other's place."""
        if self.first is not None:
            found = self.first[iteration] + position
        else:
            found = torch.searchsorted(self.running, (self.before[iteration] + position + 1).int().contiguous())
        return found.clamp(0, self.tiles * self.rows - 1)

    def total(self, parts: Tensor, kind: str) -> Tensor:
        """For each iteration, the `sum`, `amax` or `amin` of its tiles' values."""
        if self.owner is None:
            return parts
        count = self.counts.shape[0]
        if kind == "sum" and count > FEW_ITERATIONS:
            return parts.new_zeros(count, *parts.shape[1:]).index_add(0, self.owner, parts)
        is_own = spread(self.owner == tracer().arange(count)[:, None], parts.dim() + 1)
        return getattr(torch.where(is_own, parts, identity(kind, parts.dtype)), kind)(1)


@dataclass(frozen=True)
class Padded:
    """A second ragged dimension of a tensor, such as the keys of a tile of queries. It has its greatest size."""

    dim: Dim

    @property
    def width(self) -> int:
        if self.dim.owner is not None and self.dim.first is None:
            raise Unsupported("a selection from a ragged tensor is paired with another")
        return self.dim.rows if self.dim.owner is None else self.dim.limit

    def valid(self, tiled: Dim) -> Tensor:
        if self.dim.first is None:
            return tiled.by_tile(self.dim.valid)
        return tracer().arange(self.width) < tiled.by_tile(self.dim.counts)[:, None]

    def position(self, tiled: Dim) -> Tensor:
        return tiled.by_tile(self.dim.position) if self.dim.first is None else tracer().arange(self.width)[None]


def identity(kind: str, dtype: torch.dtype) -> float:
    if kind == "sum":
        return 0
    if dtype.is_floating_point:
        return float("-inf" if kind == "amax" else "inf")
    return torch.iinfo(dtype).min if kind == "amax" else torch.iinfo(dtype).max


def known_dim(length: Number) -> Dim | None:
    """One that has this size wherever the present code runs."""
    trace = tracer()
    scopes = (each for each in reversed(trace.scopes) if each.loop is trace.scope.loop)
    return next((each.dims[length.form] for each in scopes if length.form in each.dims), None)
