"""A model's captured regions, fused one way, with a schedule for each distinct kernel."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from kernelwright.compiler.codegen.base import Backend, describe
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.codegen.naming import title
from kernelwright.compiler.emit.host import Built
from kernelwright.compiler.emit.module import module_source, steps_source
from kernelwright.compiler.emit.replay import can_replay, is_worth_replaying
from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.fusion import CLOSE_CALLS, Choices, fuse
from kernelwright.compiler.ir.contractions import Contraction, Convolution
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Graph
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.names import Names
from kernelwright.compiler.ir.program import Library, Program, Step
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.verify import verify_graph, verify_program
from kernelwright.compiler.pass_order import PASSES
from kernelwright.compiler.passes.base import Context, Outcome, Pass, run_passes
from kernelwright.compiler.steps import step_key
from kernelwright.compiler.templates.base import Candidate
from kernelwright.compiler.templates.expand import expand
from kernelwright.compiler.templates.selection import FEW_CONTRACTIONS, candidates_for, select
from kernelwright.core.report import LeftOp
from kernelwright.core.version import source_digest


@dataclass
class Plan:
    regions: Sequence[Region]
    choices: Choices
    backend: Backend

    def __post_init__(self) -> None:
        called = [each for each in self.regions if not each.is_body]
        self.regions = [*called, *(body for each in called for body in each.bodies)]

    @classmethod
    def initial(cls, regions: Sequence[Region], backend: Backend) -> "Plan":
        """Before anything is measured. A model of many convolutions starts channels-last on tensor cores."""
        nodes = (node for region in regions for node in region.graph.nodes())
        dtypes = [node.dtype for node in nodes if isinstance(node, Convolution) and not node.is_thin]
        family = "channels_last" if len(dtypes) > FEW_CONTRACTIONS and backend.target.mma else ""
        is_inference = not any(region.gradients or region.is_backward for region in regions)
        if family and backend.target.cuda_cpp and is_inference and set(dtypes) <= set(HALVES):
            family = "wgmma"
        return cls(regions, Choices(family=family), backend)

    @cached_property
    def outcomes(self) -> list[list[Outcome]]:
        """Of each pass, in each region."""
        off = {*self.choices.without, *(x.name for x in PASSES if not (x.by_default or x.name in self.choices.extra))}
        contexts = (
            Context(self.backend.target, x.weights, bool(x.sizes), self.choices.generates, x.trains)
            for x in self.regions
        )
        return [list(run_passes(PASSES, x.graph, each, off)) for x, each in zip(self.regions, contexts, strict=True)]

    @cached_property
    def applied(self) -> list[Pass]:
        found = {outcome.of for region in self.outcomes for outcome in region if outcome.applied}
        return [each for each in PASSES if each in found]

    @property
    def simplified(self) -> list[Graph]:
        return [region[-1].graph for region in self.outcomes]

    @cached_property
    def contractions(self) -> dict[str, Contraction]:
        """One for each signature."""
        nodes = (node for graph in self.simplified for node in graph.nodes() if isinstance(node, Contraction))
        return {node.signature: node for node in nodes}

    @property
    def is_large(self) -> bool:
        return len(self.contractions) > FEW_CONTRACTIONS

    @cached_property
    def candidates(self) -> dict[str, dict[str, Candidate]]:
        """For each signature, by family."""
        target = self.backend.target
        return {at: select(candidates_for(node, target), self.is_large) for at, node in self.contractions.items()}

    @cached_property
    def families(self) -> dict[str, str]:
        """The one that each signature uses. A widened family falls back to the nearest narrower one."""
        chosen = dict(self.choices.families)

        def nearest(signature: str, candidates: Iterable[str]) -> str:
            wanted = chosen.get(signature, self.choices.family)
            narrower = [each for each in candidates if each.split()[:1] == wanted.split()[:1] and each <= wanted]
            default = next(iter(candidates))
            if default == "library" and wanted.startswith("wgmma") and "channels_last" in candidates:
                default = "channels_last"  # as its neighbours are
            return max(narrower, default=default)

        return {signature: nearest(signature, candidates) for signature, candidates in self.candidates.items()}

    @property
    def chosen(self) -> dict[str, Candidate]:
        return {signature: self.candidates[signature][family] for signature, family in self.families.items()}

    @cached_property
    def graphs(self) -> list[Graph]:
        chosen, target = self.chosen, self.backend.target
        return [expand(graph, lambda node: chosen[node.signature].algorithm, target) for graph in self.simplified]

    @cached_property
    def programs(self) -> list[Program]:
        pairs = zip(self.graphs, self.regions, strict=True)
        return [fuse(graph, self.choices, x.weights, not self.backend.target.is_cpu) for graph, x in pairs]

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each distinct step runs."""
        counts: Counter[str] = Counter()
        for region, program in zip(self.regions, self.programs, strict=True):
            for step in program.steps:
                counts[step_key(step)] += region.frequency
        return counts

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
        for signature, candidates in self.candidates.items():
            for family in (each for each in candidates if candidates[each].changes_fusion and len(self.candidates) > 1):
                yield partial(Plan.with_family, signature=signature, family=family)
        for each in PASSES:
            if not each.by_default:
                yield partial(Plan.with_pass, name=each.name)
            elif each.measured and each in self.applied:
                yield partial(Plan.without, names=[each.name])
        for change in CLOSE_CALLS:
            yield partial(Plan.with_choices, **change)
        if not self.is_algebraic:
            yield partial(Plan.without, names=[each.name for each in PASSES if each.algebraic])

    def by_family(self) -> list["Plan"]:
        """For each family of algorithms, the plan that uses it wherever it can. The libraries come first."""
        names = dict.fromkeys(family for candidates in self.candidates.values() for family in candidates)
        plans = (self.with_choices(family=name, families=()) for name in names)
        distinct: dict[tuple[str, ...], Plan] = {}
        for plan in plans:
            distinct.setdefault(tuple(plan.families.values()), plan)
        return list(distinct.values())

    def fallbacks(self, first: "Plan") -> Iterator["Plan"]:
        """What keeps most of its tuning if the referee rejects it.

        That is the plan that breaks ties as PyTorch does; each algorithm's own fallback; and then the
        algorithms of the plan that the search began with, and the libraries' if those were ours.
        """
        plan = self
        if tipping := [each.name for each in self.applied if each.breaks_ties]:
            yield (plan := self.without(tipping))
        safer = plan.with_choices(
            families=tuple((at, x.fallback or plan.families[at]) for at, x in plan.chosen.items())
        )
        if safer.families != plan.families:
            yield safer
        if (plain := plan.with_choices(family=first.choices.family, families=())).families != safer.families:
            yield plain
        if "wgmma" in plain.families.values():
            yield plan.with_choices(family="library", families=())

    def owned(self) -> dict[str, Counter[str]]:
        """For each signature, how often each step runs that belongs to it or follows it."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for region, program in zip(self.regions, self.programs, strict=True):
            for step in program.steps:
                counts[step.owner][step_key(step)] += region.frequency
        return counts

    def describe(self) -> str:
        algorithms = Counter(str(each.algorithm) for each in self.chosen.values())
        fusion = describe(replace(self.choices, family="", families=()))
        return "; ".join([fusion, *(name + f" ({count} shapes)" * (count > 1) for name, count in algorithms.items())])

    def with_family(self, signature: str, family: str) -> "Plan":
        return self.with_choices(families=tuple((self.families | {signature: family}).items()))

    def with_choices(self, **changes: Any) -> "Plan":
        return replace(self, choices=replace(self.choices, **changes))

    def without(self, names: Iterable[str]) -> "Plan":
        return self.with_choices(without=tuple(dict.fromkeys([*self.choices.without, *names])))

    def with_pass(self, name: str) -> "Plan":
        return self.with_choices(extra=(*self.choices.extra, name))

    def exact(self) -> "Plan":
        return self.without(each.name for each in PASSES if not each.exact)

    def fits_in(self, other: "Plan") -> bool:
        """Whether it needs no more memory than `other`, give or take a few row statistics.

        A plan that only stores what PyTorch does may have the memory for that.
        """
        switched = set(self.applied) ^ set(other.applied)
        may_grow = any((each.measured or not each.by_default) and not each.bounds_memory for each in switched)
        if may_grow or self.choices.streams != other.choices.streams:
            return True
        peaks = [max(program.peak_bytes() for program in plan.programs) for plan in (self, other)]
        return peaks[0] <= 1.02 * peaks[1]

    @cached_property
    def names(self) -> dict[str, str]:
        names = Names()
        return {key: names.fresh(f"{title(kernel)}_kernel") for key, kernel in self.all_kernels.items()}

    def defaults(self) -> dict[str, Any]:
        return {key: self.backend.seeds(kernel)[0] for key, kernel in self.all_kernels.items()}

    def render(self, schedules: Mapping[str, Any]) -> dict[str, Built]:
        packing = {x.fingerprint for each in self.programs if each.preparation for x in each.preparation.kernels}

        def render(key: str, kernel: Kernel) -> Built:
            schedule = schedules[key] if key in self.kernels else self.backend.seeds(kernel)[0]
            rendered = self.backend.render(kernel, schedule, self.names[key])
            if key in packing:  # the host checks those weights on each call
                functions = (replace(each, needs=each.needs | {"checksum_spans"}) for each in rendered.functions)
                rendered = replace(rendered, functions=tuple(functions))
            return Built(kernel, rendered)

        return {key: render(key, each) for key, each in self.all_kernels.items()}

    def verify(self) -> None:
        for region, outcomes, graph in zip(self.regions, self.outcomes, self.graphs, strict=True):
            verify_graph(region.graph, "lowering")
            for each in (each for each in outcomes if each.applied):
                verify_graph(each.graph, f"the pass {each.of.name!r}")
            verify_graph(graph, "the templates", is_expanded=True)
        for program in self.programs:
            verify_program(program)

    def source(self, original: str, built: Mapping[str, Built], replay: bool = False) -> str:
        return module_source(original, *self._emitted(built), self.backend, replay)

    def steps_source(self, built: Mapping[str, Built], head: str, rest: str) -> str:
        return steps_source(*self._emitted(built), self.backend, head, rest)

    def _emitted(self, built: Mapping[str, Built]) -> tuple[list[tuple[Region, Program]], dict[Kernel, Built]]:
        self.verify()
        by_kernel = {kernel: built[kernel.fingerprint] for program in self.programs for kernel in program.all_kernels}
        return list(zip(self.regions, self.programs, strict=True)), by_kernel

    def is_launch_bound(self, times: Mapping[str, float]) -> bool:
        """Whether the host would take so long to launch the steps that a CUDA graph is worth its copies."""
        pairs = [pair for pair in zip(self.regions, self.programs, strict=True) if can_replay(*pair)]
        return is_worth_replaying(pairs, lambda step: times.get(step_key(step)))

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
        before = _multiplications(region.graph for region in self.regions)
        after = _multiplications([x.graph for x in region if x.of.algebraic][-1] for region in self.outcomes)
        return 2 * after <= before > 0

    def left_to_pytorch(self) -> list[LeftOp]:
        steps = (step for program in self.programs for step in program.steps if isinstance(step, Library))
        counts = Counter((step.op, step.call.reason, str(step.source or "")) for step in steps if step.call.reason)
        return [LeftOp(op=op, reason=why, source=at, count=count) for (op, why, at), count in counts.items()]


def _multiplications(graphs: Iterable[Graph]) -> int:
    nodes = (node for graph in graphs for node in graph.nodes() if isinstance(node, Contraction))
    return sum(size_hint(node.multiplications) for node in nodes)
