"""A model's captured regions, fused one way, with a schedule for each distinct kernel."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from kernelwright.compiler.backends.base import Backend, describe
from kernelwright.compiler.capture.regions import Region
from kernelwright.compiler.contractions.computed import has_rescaled_operand
from kernelwright.compiler.contractions.expand import expand
from kernelwright.compiler.contractions.fixed import mark_fixed
from kernelwright.compiler.contractions.methods import Method
from kernelwright.compiler.contractions.nodes import Product
from kernelwright.compiler.contractions.offers import FEW_PRODUCTS, one_of_each_kind
from kernelwright.compiler.contractions.pools import mark_pools
from kernelwright.compiler.contractions.reduced import mark_reduced
from kernelwright.compiler.contractions.varying import offered_for
from kernelwright.compiler.emit.host import Built
from kernelwright.compiler.emit.module import module_source
from kernelwright.compiler.emit.replay import can_replay
from kernelwright.compiler.fusion import CLOSE_CALLS, Choices, fuse
from kernelwright.compiler.graph import Graph
from kernelwright.compiler.kernel import Kernel
from kernelwright.compiler.loader import run_source
from kernelwright.compiler.names import Names
from kernelwright.compiler.program import Library, Program, Step
from kernelwright.compiler.rewrites import (
    TECHNIQUES,
    fuse_attention,
    merge_siblings,
    reassociate,
    roll_loops,
    with_techniques,
)
from kernelwright.compiler.rewrites.rebuild import marked
from kernelwright.compiler.rewrites.scans import widen_spread_scans
from kernelwright.compiler.single import step_key
from kernelwright.compiler.sizes import Undecided, usual
from kernelwright.core.report import LeftOp
from kernelwright.core.version import source_digest

LIBRARY_HOST_MS, KERNEL_HOST_MS, BYTES_PER_MS = 0.02, 0.012, 2e9
"""Rough, and only for deciding what to put before the referee."""
RECURRENT = ("aten.lstm.", "aten.gru.", "aten.rnn_tanh.", "aten.rnn_relu.")
MINOR_OPS = ("getitem", "to", "float", "contiguous", "clone", "reshape", "view", "add", "mul", "sub", "div", "truediv")


@dataclass
class Plan:
    regions: Sequence[Region]
    choices: Choices
    backend: Backend

    @cached_property
    def techniques(self) -> list[tuple[Graph, list[str]]]:
        without = self.choices.without if self.choices.algebra else tuple(TECHNIQUES)
        fixed_only = [name for name in TECHNIQUES if name not in ("complex", "calls")]
        return [
            with_techniques(each.graph, [*without, *fixed_only])
            if each.sizes
            else with_techniques(widen_spread_scans(each.graph), without)
            for each in self.regions
        ]

    @cached_property
    def reassociated(self) -> list[Graph]:
        return [_if_decided(reassociate, graph) if self.choices.algebra else graph for graph, _ in self.techniques]

    @cached_property
    def simplified(self) -> list[Graph]:
        dtypes = self.backend.hardware.tiled_types
        graphs = (
            _if_decided(fuse_attention, graph, dtypes) if self.choices.attention else graph
            for graph in self.reassociated
        )
        graphs = (merge_siblings(graph) if self.choices.siblings else graph for graph in graphs)
        rolls = self.choices.loops and self.backend.hardware.tensor_cores
        pairs = zip(graphs, self.regions, strict=True)
        shared_bytes = self.backend.hardware.shared_bytes
        graphs = (roll_loops(graph, shared_bytes) if rolls and not region.sizes else graph for graph, region in pairs)
        graphs = (_if_decided(_mark_rescaled, _if_decided(mark_reduced, graph)) for graph in graphs)
        if self.backend.hardware.vectors:
            graphs = (
                mark_fixed(graph, region.weights) for graph, region in zip(list(graphs), self.regions, strict=True)
            )
        hardware = self.backend.hardware
        return [mark_pools(graph) if hardware.halos or hardware.vectors else graph for graph in graphs]

    @cached_property
    def products(self) -> dict[str, dict[str, Method]]:
        """The methods that each signature can use."""
        nodes = (node for graph in self.simplified for node in graph.nodes() if isinstance(node, Product))
        distinct = {node.signature: node for node in nodes}
        offered = {signature: offered_for(node, self.backend.hardware) for signature, node in distinct.items()}
        if len(distinct) <= FEW_PRODUCTS:
            return offered
        return {signature: one_of_each_kind(methods, self.backend.hardware) for signature, methods in offered.items()}

    @cached_property
    def families(self) -> dict[str, str]:
        """The one that each signature uses. A widened family falls back to the nearest narrower one."""
        chosen = dict(self.choices.families)

        def nearest(signature: str, offered: Iterable[str]) -> str:
            wanted = chosen.get(signature, self.choices.family)
            narrower = [each for each in offered if each.split()[:1] == wanted.split()[:1] and each <= wanted]
            return max(narrower, default=next(iter(offered)))

        return {signature: nearest(signature, offered) for signature, offered in self.products.items()}

    @cached_property
    def graphs(self) -> list[Graph]:
        methods = {signature: self.products[signature][family] for signature, family in self.families.items()}
        return [expand(graph, lambda node: methods[node.signature]) for graph in self.simplified]

    @cached_property
    def programs(self) -> list[Program]:
        return [fuse(graph, self.choices) for graph in self.graphs]

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each distinct step runs."""
        return Counter(step_key(step) for program in self.programs for step in program.steps)

    @cached_property
    def steps(self) -> dict[str, Step]:
        first: dict[str, Step] = {}
        for program in self.programs:
            for step in program.steps:
                first.setdefault(step_key(step), step)
        return first

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        return {key: step for key, step in self.steps.items() if isinstance(step, Kernel)}

    @cached_property
    def all_kernels(self) -> dict[str, Kernel]:
        """With those that pack weights ahead of time, which are neither timed nor tuned."""
        return {each.fingerprint: each for program in self.programs for each in program.all_kernels} | self.kernels

    @property
    def version(self) -> str:
        return source_digest("compiler")

    def alternatives(self) -> Iterator[Callable[["Plan"], "Plan"]]:
        """Changes of one choice each, to be applied to whichever plan is the best by then."""
        for signature, offered in self.products.items():
            # A computed operand changes what its neighbours fuse with, so a product's own steps can misjudge it.
            if "computed" in offered and len(self.products) > 1:
                yield partial(Plan.with_family, signature=signature, family="computed")
        for name in dict.fromkeys(name for _, used in self.techniques for name in used):
            yield partial(Plan.without, technique=name)
        for change in CLOSE_CALLS:
            yield partial(Plan.with_choices, **change)
        if not self.is_algebraic:
            yield partial(Plan.with_choices, algebra=False)

    def by_family(self) -> list["Plan"]:
        """For each family of methods, the plan that uses it wherever it can. The libraries come first."""
        names = dict.fromkeys(family for offered in self.products.values() for family in offered)
        plans = (self.with_choices(family=name, families=()) for name in names)
        distinct: dict[tuple[str, ...], Plan] = {}
        for plan in plans:
            distinct.setdefault(tuple(plan.families.values()), plan)
        return list(distinct.values())

    def owned(self) -> dict[str, Counter[str]]:
        """For each signature, how often each step runs that belongs to it or follows it."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for step in (step for program in self.programs for step in program.steps):
            counts[step.owner][step_key(step)] += 1
        return counts

    def describe(self) -> str:
        methods = Counter(str(self.products[signature][family]) for signature, family in self.families.items())
        fusion = describe(replace(self.choices, family="", families=()))
        return "; ".join([fusion, *(name + f" ({count} shapes)" * (count > 1) for name, count in methods.items())])

    def with_family(self, signature: str, family: str) -> "Plan":
        return self.with_choices(families=tuple((self.families | {signature: family}).items()))

    def with_choices(self, **changes: Any) -> "Plan":
        return Plan(self.regions, replace(self.choices, **changes), self.backend)

    def without(self, technique: str) -> "Plan":
        return self.with_choices(without=(*self.choices.without, technique))

    def fits_in(self, other: "Plan") -> bool:
        """Whether it needs no more memory than `other`, give or take a few row statistics.

        A plan that only stores what PyTorch does may have the memory for that.
        """
        if (self.choices.without, self.choices.streams) != (other.choices.without, other.choices.streams):
            return True
        peaks = [max(program.peak_bytes() for program in plan.programs) for plan in (self, other)]
        return peaks[0] <= 1.02 * peaks[1]

    @cached_property
    def names(self) -> dict[str, str]:
        names = Names()
        return {key: names.fresh(f"{_title(kernel)}_kernel") for key, kernel in self.all_kernels.items()}

    def defaults(self) -> dict[str, Any]:
        return {key: self.backend.starts(kernel)[0] for key, kernel in self.all_kernels.items()}

    def render(self, schedules: Mapping[str, Any]) -> dict[str, Built]:
        def render(key: str, kernel: Kernel) -> Built:
            schedule = schedules[key] if key in self.kernels else self.backend.starts(kernel)[0]
            return Built(kernel, self.backend.render(kernel, schedule, self.names[key]))

        return {key: render(key, each) for key, each in self.all_kernels.items()}

    def source(self, original: str, built: Mapping[str, Built], replay: bool = False) -> str:
        by_kernel = {kernel: built[kernel.fingerprint] for program in self.programs for kernel in program.all_kernels}
        parts = list(zip(self.regions, self.programs, strict=True))
        return module_source(original, parts, by_kernel, self.backend, replay)

    def is_launch_bound(self, times: Mapping[str, float]) -> bool:
        """Whether the host would take so long to launch the steps that a CUDA graph is worth its copies."""
        if not all(can_replay(*pair) for pair in zip(self.regions, self.programs, strict=True)):
            return False
        steps = [step for program in self.programs for step in program.steps]
        host_ms = sum(LIBRARY_HOST_MS if isinstance(step, Library) else KERNEL_HOST_MS for step in steps)
        if any(isinstance(step, Library) and step.call.function.startswith(RECURRENT) for step in steps):
            return True  # cuDNN launches kernels for each step of time
        device_ms = sum(times.get(step_key(step)) or _bytes(step.reads, step.writes) / BYTES_PER_MS for step in steps)
        copied = [[each for region in self.regions for each in region.arguments], *(p.results for p in self.programs)]
        return len(steps) > 3 and host_ms > 0.3 * device_ms + 2 * _bytes(*copied) / BYTES_PER_MS

    def warm_cache(self, source: str, built: Mapping[str, Built]) -> None:
        """Compile the kernels of `source` into the cache. Their lines keep their numbers, which Triton hashes."""
        if functions := [function for each in built.values() for function in each.rendered.functions]:
            section = self.backend.section(functions)
            self.backend.build(run_source("\n" * source[: source.index(section)].count("\n") + section), functions)

    @property
    def changes_anything(self) -> bool:
        return bool(self.kernels or self.rewrites() or self.is_launch_bound({}))

    def rewrites(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(note for graph in self.graphs for note in graph.rewrites))

    @property
    def is_algebraic(self) -> bool:
        """Whether rewrites removed most of the arithmetic."""
        before, after = (
            sum(usual(node.multiplications) for graph in graphs for node in graph.nodes() if isinstance(node, Product))
            for graphs in ([region.graph for region in self.regions], self.reassociated)
        )
        return 2 * after <= before > 0

    def left_to_pytorch(self) -> list[LeftOp]:
        steps = (step for program in self.programs for step in program.steps if isinstance(step, Library))
        counts = Counter((step.op, step.call.reason) for step in steps if step.call.reason)
        return [LeftOp(op=op, reason=reason, count=count) for (op, reason), count in counts.items()]


def _mark_rescaled(graph: Graph) -> Graph:
    return marked(graph, {node: {"rescaled": True} for node in graph.nodes() if has_rescaled_operand(node)})


def _if_decided(rewrite: Callable[..., Graph], graph: Graph, *settings: Any) -> Graph:
    """A rewrite that needs the value of a dynamic size is left out."""
    try:
        return rewrite(graph, *settings)
    except Undecided:
        return graph


def _bytes(*groups: Iterable[Any]) -> int:
    return sum(each.nbytes for group in groups for each in group)


def _title(kernel: Kernel) -> str:
    telling = [op for op in kernel.ops if op not in MINOR_OPS] or list(kernel.ops) or ["copy"]
    return "_".join(telling[:3]).lower()
