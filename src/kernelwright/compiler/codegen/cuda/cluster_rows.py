"""Long rows. One that is swept several times lies in the shared memory of a cluster of blocks, and so is read once."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

import torch

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates
from kernelwright.compiler.codegen.cpp.expressions import STORED
from kernelwright.compiler.codegen.cuda.generator import CudaGenerator
from kernelwright.compiler.codegen.cuda.vector_loads import VectorLoads
from kernelwright.compiler.codegen.printer import spell
from kernelwright.compiler.codegen.triton.generator import TritonGenerator
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel, Store, Sweep
from kernelwright.compiler.ir.ops import OPS, REDUCTIONS
from kernelwright.compiler.ir.values import Buffer, Checked, Load, ReduceOp, Rewriter, ScanOp, Value, walk
from kernelwright.compiler.target import Target

MAX_CLUSTER, SLOT_BYTES = 8, 128
"""A slot has a float for each warp."""
LONG_ROW = 16384
"""Up to here, Triton holds a row in registers."""


@dataclass(frozen=True)
class Cluster:
    blocks: int
    """For each row."""
    threads: int


class Row:
    """A row is cut into items, each of which is as many neighbours as one load can take."""

    def __init__(self, kernel: Kernel) -> None:
        (column,) = kernel.inner
        self.folds = [each for each in kernel.values if isinstance(each, ReduceOp | ScanOp)]
        reads = Counter(
            each for sweep in kernel.sweeps for each in walk(sweep.roots, _is_fold) if _lies_along(each, kernel)
        )
        reread = [each for each, count in reads.items() if count > 1 and isinstance(each, Load)]
        loads = reread or [each for each in reads if isinstance(each, Load)]
        self.is_read_in_order = bool(loads)
        steps = [step for load in reread for atom, step in load.offset.terms if atom != column]
        widest = max((each.buffer.dtype.itemsize for each in loads), default=4)
        self.width = math.gcd(16 // widest, column.extent, *steps, *(each.offset.constant for each in reread))
        self.items = column.extent // self.width
        self.held = [x for x in reread if x.offset.stride(column) == 1 and self.width * x.buffer.dtype.itemsize >= 4]

    def share(self, cluster: Cluster) -> int:
        """The items of one block."""
        return -(-self.items // cluster.blocks)

    def held_bytes(self, load: Load, cluster: Cluster) -> int:
        return -(-self.share(cluster) * self.width * load.buffer.dtype.itemsize // 16) * 16

    def nbytes(self, cluster: Cluster) -> int:
        return 2 * SLOT_BYTES * len(self.folds) + sum(self.held_bytes(each, cluster) for each in self.held)


def _is_fold(value: Value) -> bool:
    return isinstance(value, ReduceOp)


def _lies_along(value: Value, kernel: Kernel) -> bool:
    """Whether it loads neighbours, which no other row reads."""
    if not isinstance(value, Load) or value.operands or value.conditions or not value.axes >= set(kernel.outer):
        return False
    return value.offset.stride(kernel.inner[0]) in (1, -1) and value.buffer.dtype.itemsize <= 4


class ClusterSpace(CudaGenerator):
    def suits(self, kernel: Kernel) -> bool:
        if not self.target.clusters or kernel.symbols or len(kernel.inner) != 1 or len(kernel.outer) > 1:
            return False
        if not LONG_ROW < kernel.row_length < 2**30 or MAX_CLUSTER * kernel.rows >= 2**31:
            return False
        row = Row(kernel)
        is_plain = all(each.dtype == torch.float32 and not REDUCTIONS[each.kind].positional for each in row.folds)
        is_plain &= not any(isinstance(each, Checked) for each in kernel.values)
        return is_plain and (len(row.folds) == 1 and row.is_read_in_order if kernel.scans else bool(row.held))

    def is_valid(self, kernel: Kernel, cluster: Cluster) -> bool:
        sized = 1 <= cluster.blocks <= (1 if kernel.scans else MAX_CLUSTER) and 64 <= cluster.threads <= 1024
        return sized and Row(kernel).nbytes(cluster) <= self.target.shared_bytes

    def seeds(self, kernel: Kernel) -> list[Cluster]:
        """Several blocks on an SM let one load while another computes."""
        row, found = Row(kernel), []
        for together, threads in ((4, 256), (2, 512), (1, 1024)):
            sizes = (Cluster(1 << power, threads) for power in range(MAX_CLUSTER.bit_length()))
            found += [each for each in sizes if together * row.nbytes(each) <= self.target.shared_bytes][:1]
        return found[:2]

    def render(self, kernel: Kernel, cluster: Cluster, name: str, checks: bool) -> Rendered:
        return self.rendered(*RowPrinter(kernel, cluster, self.reserved_names()).functions(name))


@generates(NoneType, "cuda")
class LongRowGenerator(Generator):
    """A long row is measured in both languages."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.clusters, self.triton = ClusterSpace(target), TritonGenerator(target)

    def owner(self, schedule: Any) -> Generator:
        return self.clusters if isinstance(schedule, Cluster) else self.triton

    def suits(self, kernel: Kernel) -> bool:
        return self.clusters.suits(kernel)

    def seeds(self, kernel: Kernel) -> list[Any]:
        first, *others = self.triton.seeds(kernel)
        return [first, *self.clusters.seeds(kernel), *others]

    def neighbours(self, kernel: Kernel, now: Any) -> Iterable[Any]:
        return self.owner(now).neighbours(kernel, now)

    def adapted(self, kernel: Kernel, schedule: Any) -> Any | None:
        return self.owner(schedule).adapted(kernel, schedule)

    def render(self, kernel: Kernel, schedule: Any, name: str, checks: bool) -> Rendered:
        return self.owner(schedule).render(kernel, schedule, name, checks)


class RowPrinter(VectorLoads):
    LOCALS = "first count at item slots carry before join a b"

    def __init__(self, kernel: Kernel, cluster: Cluster, reserved: set[str]) -> None:
        super().__init__(kernel, [*reserved, *self.LOCALS.split()])
        self.cluster, self.row, self.warps = cluster, Row(kernel), cluster.threads // 32
        self.at, self.item = expr(Axis("at", self.row.share(cluster))), expr(Axis("item", self.row.items))
        self.places = [Rewriter({kernel.inner[0]: self.item * self.row.width + at}) for at in range(self.row.width)]
        """For each element of an item. They learn what stands for the held loads and for finished folds."""

    def functions(self, name: str) -> tuple[Function, ...]:
        blocks = self.cluster.blocks
        for axis in self.kernel.outer:
            self.line(f"const int {axis.name} = blockIdx.x{f' / {blocks}' * (blocks > 1)};")
        self.line("float* const slots = (float*)shared_memory();")
        if self.kernel.scans:
            self.scan()
        else:
            self.sweep_held()
        launch = (self.kernel.rows * blocks, self.cluster.threads, self.row.nbytes(self.cluster))
        made = self.finished(name, self.buffers, launch, ", ".join(map(self.parameter, self.buffers)))
        head = "void " + f"__cluster_dims__({blocks}, 1, 1) " * (blocks > 1)
        return (replace(made, source=made.source.replace("void ", head, 1)),)

    @staticmethod
    def joined(fold: ReduceOp | ScanOp, first: str, second: str) -> str:
        return spell(OPS[REDUCTIONS[fold.kind].combine].cpp, [first, second])

    def joining(self, fold: ReduceOp | ScanOp) -> str:
        """The last two arguments of a helper: the identity, and the function."""
        none = self.text(values.identity(fold.kind, fold.dtype))
        return f"{none}, [](float a, float b) {{ return {self.joined(fold, 'a', 'b')}; }}"

    def item_stores(self, stores: list[Store]) -> list[Store]:
        return [store.rewritten(place) for store in stores for place in self.places]

    def sweep_held(self) -> None:
        blocks, share = self.cluster.blocks, self.row.share(self.cluster)
        self.line(
            f"const int first = blockIdx.x % {blocks} * {share}, count = minimum({self.row.items} - first, {share});"
        )
        self.hold()
        last_with_folds = [each for each in self.kernel.sweeps if each.folds][-1]
        for sweep in self.kernel.sweeps:
            self.sweep(sweep)
            if blocks > 1 and sweep is last_with_folds:
                self.line("reach_cluster();")
        if of_row := [each.rewritten(self.places[0]) for each in self.kernel.stores if not self.kernel.is_inner(each)]:
            with self.block("if (first == 0 && threadIdx.x == 0) {", "}"):
                self.stores(of_row)
        if blocks > 1:
            self.line("await_cluster();  // until then, the others may read this block's slots")

    def each_item(self) -> str:
        step = self.cluster.threads
        return f"for (int at = threadIdx.x, item = first + at; at < count; at += {step}, item += {step}) {{"

    def hold(self) -> None:
        """Each thread copies the items that it alone will read, so no barrier follows."""
        start, width, copies = 2 * SLOT_BYTES * len(self.row.folds), self.row.width, []
        for load in self.row.held:
            held, kind = Buffer("held", (), (), load.buffer.dtype), STORED[load.buffer.dtype]
            name = self.parameters[held] = self.names.fresh("held")
            self.line(f"{kind}* const {name} = ({kind}*)(shared_memory() + {start // 16});")
            start += self.row.held_bytes(load, self.cluster)
            source = f"{self.parameters[load.buffer]} + ({self.index(self.places[0].expr(load.offset))})"
            copies.append(f"copy_ahead<{width * held.dtype.itemsize}>({name} + at * {width}, {source});")
            self.wide.add(load.buffer)
            for at, place in enumerate(self.places):
                place.done[load] = values.load(held, self.at * width + at)
        with self.block(self.each_item(), "}"):
            for copy in copies:
                self.line(copy)
        self.line("await_copies();")

    def sweep(self, sweep: Sweep) -> None:
        self.line(f"// {self.summary(sweep)}")
        totals = {fold: self.names.fresh(self.noun(fold)) for fold in sweep.folds}
        terms = [(fold, place(fold.inputs[0])) for fold in sweep.folds for place in self.places]
        stores = self.item_stores(sweep.stores)
        roots = [*(term for _, term in terms), *(store.value for store in stores)]
        self.hoist(roots, self.kernel.outer)
        for fold, total in totals.items():
            self.line(f"float {total} = {self.text(values.identity(fold.kind, fold.dtype))};")
        self.line("#pragma unroll 2")
        with self.block(self.each_item(), "}"):
            self.fetch(roots)
            for fold, term in terms:
                self.line(f"{totals[fold]} = {self.joined(fold, totals[fold], self.text(term))};")
            self.stores(stores)
        self.words.clear()
        for fold, total in totals.items():
            slots = f"slots + {SLOT_BYTES // 4 * self.row.folds.index(fold)}"
            self.line(
                f"{total} = join_row<{self.cluster.blocks}, {self.warps}>({total}, {slots}, {self.joining(fold)});"
            )
            finished = self.standing_for(total)
            for place in self.places:
                place.done[fold] = finished

    def scan(self) -> None:
        """A thread past the end repeats the last item. It comes after all others, so it changes none of theirs."""
        (running,), items, threads = self.row.folds, self.row.items, self.cluster.threads
        terms = [place(running.inputs[0]) for place in self.places]
        self.line(f"float carry = {self.text(values.identity(running.kind, running.dtype))};")
        with self.block(f"for (int first = 0; first < {items}; first += {threads}) {{", "}"):
            self.line(f"const int item = minimum(first + int(threadIdx.x), {items - 1});")
            self.fetch(terms)
            so_far: list[str] = []
            for term in terms:
                text = self.joined(running, so_far[-1], self.text(term)) if so_far else self.text(term)
                so_far.append(self.names.fresh("so_far"))
                self.line(f"const float {so_far[-1]} = {text};")
            slots = f"slots + first / {threads} % 2 * {SLOT_BYTES // 4}"
            self.line(
                f"const float before = scan_block<{self.warps}>({so_far[-1]}, carry, {slots}, {self.joining(running)});"
            )
            self.line(f"if (first + threadIdx.x >= {items}) break;")
            for place, partial in zip(self.places, so_far, strict=True):
                name = self.names.fresh(self.noun(running))
                self.line(f"const float {name} = {self.joined(running, 'before', partial)};")
                place.done[running] = self.standing_for(name)
            stores = self.item_stores(list(self.kernel.stores))
            self.fetch(store.value for store in stores)
            self.stores(stores)
