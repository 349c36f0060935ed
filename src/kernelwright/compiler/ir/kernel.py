"""A kernel: stores of values over outer axes, with sweeps over inner axes. Block sizes live in its schedule."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from kernelwright.compiler.ir.graph import Source
from kernelwright.compiler.ir.index import Axis, Expr, Lookup, Within
from kernelwright.compiler.ir.sizes import Symbol, size_hint, symbols_in
from kernelwright.compiler.ir.tiling import (
    Branches,
    Gemv,
    Payload,
    Scattering,
    Segmented,
    SmallKernels,
    Sorting,
    Tiling,
)
from kernelwright.compiler.ir.values import (
    AlongRun,
    Argument,
    Buffer,
    Checked,
    Dot,
    Literal,
    Load,
    ReduceOp,
    Rewriter,
    ScanOp,
    Value,
    walk,
)
from kernelwright.core.record import digest_of


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Expr
    value: Value
    conditions: tuple[Within, ...] = ()

    def rewritten(self, rewriter: Rewriter) -> Store:
        offset, conditions = rewriter.expr(self.offset), rewriter.conditions(self.conditions)
        return Store(self.buffer, offset, rewriter(self.value), conditions)

    @property
    def roots(self) -> list[Value]:
        """Its value, and the positions that its offset looks up."""
        looked_up = (atom.value for atom in self.offset.atoms() if isinstance(atom, Lookup))
        return [self.value, *(each for each in looked_up if isinstance(each, Value))]


@dataclass(frozen=True, kw_only=True)
class ScatterStore(Store):
    """It goes to the memory of `over`, whose other elements stay."""

    over: Buffer
    when: Value
    combine: str
    is_racy: bool

    def rewritten(self, rewriter: Rewriter) -> Store:
        return replace(self, offset=rewriter.expr(self.offset), value=rewriter(self.value), when=rewriter(self.when))

    @property
    def roots(self) -> list[Value]:
        return [*super().roots, self.when]


@dataclass
class Sweep:
    """One pass over some inner axes."""

    axes: tuple[Axis, ...]
    folds: list[ReduceOp] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def roots(self) -> list[Value]:
        return [*(each for fold in self.folds for each in fold.inputs), *(store.value for store in self.stores)]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Positions along the outer axes are independent. Axes are listed from slowest to fastest."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    ops: tuple[str, ...] = ()
    """The PyTorch ops that it does the work of."""
    overwrites: bool = False
    """It writes over memory that it reads, so no position may be computed twice."""
    owner: str = ""
    """The signature of the contraction whose algorithm its time counts for."""
    sources: tuple[Source, ...] = ()

    @cached_property
    def values(self) -> list[Value]:
        return list(walk(root for store in self.stores for root in store.roots))

    @cached_property
    def loads(self) -> list[Load]:
        return [value for value in self.values if isinstance(value, Load)]

    @cached_property
    def reads(self) -> list[Buffer]:
        loaded = (value.buffer for value in self.values if isinstance(value, Load | Argument))
        return list(dict.fromkeys([*loaded, *([self.scatter.over] if self.scatter else [])]))

    @property
    def scatter(self) -> ScatterStore | None:
        return next((store for store in self.stores[:1] if isinstance(store, ScatterStore)), None)

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.loads, *self.stores]

    @property
    def rows(self) -> int:
        return math.prod(axis.extent for axis in self.outer)

    @property
    def row_length(self) -> int:
        return math.prod(axis.extent for axis in self.inner)

    @property
    def scans(self) -> bool:
        return any(isinstance(value, ScanOp) for value in self.values)

    @property
    def is_segmented(self) -> bool:
        """Whether its sweep has a length that comes from data."""
        return any(isinstance(value, ReduceOp) and value.kind == "segment_sum" for value in self.values)

    @cached_property
    def dot_products(self) -> list[ReduceOp]:
        return [value for value in self.values if isinstance(value, ReduceOp) and value.kind == "dot"]

    @property
    def gemv_axes(self) -> tuple[Axis, Axis, Axis, Axis]:
        """The batch, the rows, the columns and K."""
        outer = {axis.name: axis for axis in self.outer}
        g, m, n = (outer.get(name, Axis(name, 1)) for name in "gmn")
        return g, m, n, self.inner[0]

    @property
    def payload(self) -> Payload | None:
        """None for a generic kernel."""
        if self.dot:
            return self.dot.tiling.payload
        if self.scatter:
            return Scattering()
        if any(isinstance(value, ScanOp) and value.kind == "sort" for value in self.values):
            return Sorting()
        return Gemv() if self.dot_products else Segmented() if self.is_segmented else None

    @property
    def members(self) -> tuple[Kernel, ...]:
        """The kernels that its launch runs."""
        return (self,)

    @property
    def dead_tables(self) -> list[Buffer]:
        """Those of `Matmul.dead`."""
        return [x.buffer for each in self.members for dot in each.dots for x in dot["dead"] if isinstance(x, Load)]

    @property
    def tiling(self) -> Tiling:
        assert self.dot
        return self.dot.tiling

    @cached_property
    def dots(self) -> list[Dot]:
        """Its tiled contractions, which have one tiling. Everything else in it is then an epilogue."""
        return [value for value in self.values if isinstance(value, Dot)]

    @cached_property
    def dot(self) -> Dot | None:
        return next(iter(self.dots), None)

    @cached_property
    def run(self) -> int:
        """The columns that its epilogue needs together."""
        return math.lcm(*(each.length for each in self.values if isinstance(each, AlongRun)))

    @cached_property
    def bytes_moved(self) -> int:
        """The least traffic: each buffer's touched elements, once."""
        touched: Counter[Buffer] = Counter()
        for access in self.accesses:
            touched[access.buffer] += math.prod(size_hint(axis.extent) for axis in access.offset.axes)
        return sum(min(count, size_hint(buffer.numel)) * buffer.dtype.itemsize for buffer, count in touched.items())

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The sizes that it takes at run time."""
        conditions = [each for value in self.values for each in getattr(value, "conditions", ())]
        indices = [*(each for value in self.values for each in value.indices), *(store.offset for store in self.stores)]
        extents = [size for buffer in (*self.reads, *self.writes) for size in (*buffer.shape, *(buffer.strides or ()))]
        extents += [self.rows, self.row_length, *(each.size for each in conditions)]
        extents += [value.extent for value in self.values if isinstance(value, Checked)]
        return symbols_in([*extents, *(size for index in indices for size in index.sizes())])

    @cached_property
    def fingerprint(self) -> str:
        """Equal for kernels that differ only in which buffers they use."""
        buffers = {buffer: (at, buffer.dtype) for at, buffer in enumerate((*self.reads, *self.writes))}
        numbers = {f"~{value.serial:012}": f"~{at}" for at, value in enumerate(self.values)}

        def plain(part: object) -> object:
            if isinstance(part, Value | Store):
                return [type(part).__name__, *(link(getattr(part, f.name)) for f in fields(part) if f.name != "serial")]
            return part

        def link(part: object) -> object:
            if isinstance(part, tuple):
                return [link(each) for each in part]
            if isinstance(part, Value):
                return plain(part) if isinstance(part, Literal) else f"~{part.serial:012}"
            return buffers[part] if isinstance(part, Buffer) else part

        text = repr([self.symbols, self.outer, self.inner, self.overwrites, *map(plain, (*self.values, *self.stores))])
        return digest_of(re.sub(r"~\d{12}", lambda match: numbers[match[0]], text))

    def rewritten(self, rewriter: Rewriter, outer: Sequence[Axis], inner: Sequence[Axis]) -> Kernel:
        stores = tuple(store.rewritten(rewriter) for store in self.stores)
        return replace(self, outer=wide(outer), inner=wide(inner), stores=stores)

    @cached_property
    def depths(self) -> dict[Value, int]:
        """How many sweeps must end before each value is known."""
        depths: dict[Value, int] = {}
        for value in self.values:
            depths[value] = max((depths[each] for each in value.operands), default=0) + isinstance(value, ReduceOp)
        return depths

    def is_inner(self, store: Store) -> bool:
        return not store.offset.axes.isdisjoint(self.inner)

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """In running order. Stores wait for the last sweep, so that nothing is read after it is overwritten."""
        sweeps: dict[tuple[int, tuple[Axis, ...]], Sweep] = {}

        def sweep(depth: int, axes: set[Axis] | frozenset[Axis]) -> Sweep:
            ordered = tuple(axis for axis in self.inner if axis in axes)
            return sweeps.setdefault((depth, ordered), Sweep(ordered))

        for value in self.values:
            if isinstance(value, ReduceOp):
                sweep(self.depths[value] - 1, set(value.over)).folds.append(value)
        stores = [store for store in self.stores if self.is_inner(store)]
        last = max([*(depth for depth, _ in sweeps), *(self.depths[store.value] for store in stores)], default=0)
        for store in stores:
            sweep(last, store.offset.axes).stores.append(store)
        return [sweeps[key] for key in sorted(sweeps, key=lambda key: (key[0], bool(sweeps[key].stores), key[1]))]


@dataclass(frozen=True, eq=False)
class Group(Kernel):
    """Independent kernels in one launch, each with its own blocks. Its stores are those that reach memory.

    Every block first runs the whole `prologue`, and keeps what the parts read of that in shared memory.
    """

    parts: tuple[Kernel, ...] = ()
    prologue: Kernel | None = None

    @classmethod
    def of(cls, parts: Sequence[Kernel], prologue: Kernel | None = None, kept: Sequence[Store] = ()) -> Group:
        """`kept` are the prologue's stores that later steps need."""
        members = [*filter(None, [prologue]), *parts]
        ops = tuple(dict.fromkeys(op for each in members for op in each.ops))
        sources = tuple(dict.fromkeys(source for each in (*parts, *members) for source in each.sources))
        stores = (*kept, *(store for each in parts for store in each.stores))
        return cls((), (), stores, ops, False, parts[0].owner, sources, tuple(parts), prologue)

    @property
    def members(self) -> tuple[Kernel, ...]:
        return (*filter(None, [self.prologue]), *self.parts)

    @property
    def payload(self) -> Payload:
        return self.parts[0].payload or SmallKernels()

    @cached_property
    def values(self) -> list[Value]:
        return list(dict.fromkeys(value for each in self.members for value in each.values))

    @cached_property
    def reads(self) -> list[Buffer]:
        staged = self.prologue.writes if self.prologue else []
        return list(dict.fromkeys(buffer for each in self.members for buffer in each.reads if buffer not in staged))

    @cached_property
    def symbols(self) -> list[Symbol]:
        return sorted({symbol for each in self.members for symbol in each.symbols}, key=lambda each: each.name)

    @cached_property
    def fingerprint(self) -> str:
        places = {buffer: at for at, buffer in enumerate((*self.reads, *self.writes))}
        wiring = [[(places.get(x), x.is_weight) for x in (*each.reads, *each.writes)] for each in self.members]
        return digest_of(repr([wiring, bool(self.prologue), *(each.fingerprint for each in self.members)]))


@dataclass(frozen=True, eq=False)
class Branched(Group):
    """A group with no prologue, whose parts keep their own tiles."""

    @property
    def payload(self) -> Payload:
        return Branches()

    @property
    def scatter(self) -> None:
        return None


def wide(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The axes that have more than one position."""
    return tuple(axis for axis in axes if axis.extent != 1)
