"""For one region: the function that runs it."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import torch

from kernelwright.compiler.emit import prepacked as prepared
from kernelwright.compiler.emit.host import Built, CpuHost, GpuHost, strided
from kernelwright.compiler.emit.loops import unpacked
from kernelwright.compiler.emit.replay import can_replay_passes, most_copied
from kernelwright.compiler.emit.text import indented, table, tuple_of
from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.frontend.guards import literal
from kernelwright.compiler.ir.graph import LOOPS, Call, Node, nodes_in, reachable
from kernelwright.compiler.ir.index import dense_strides, is_dense
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.program import Library, Program, buffers_in
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.values import Buffer

TAKEN = (
    "torch aten math operator model original args kwargs operands prepacked tensors results state copy functools types"
    f" {LOOPS}"
)
CHECK = re.compile(r"if not (\{(\d+)\}): return _MISSED")
LONG_BYTES = 64 << 20
"""Steps that touch this much outlast what a second stream costs the host."""


def early_flags(region: Region, program: Program) -> dict[int, Buffer]:
    """The flags of its assumptions that are known long before its end, by their steps."""
    found = {}
    for flag in buffers_in([program.outputs[int(each[2])] for each in map(CHECK.fullmatch, region.changes) if each]):
        at = max((at for at, step in enumerate(program.steps) if flag in step.writes), default=len(program.steps))
        later = {each for step in program.steps[at + 1 :] for each in (*step.reads, *step.writes)}
        if sum(size_hint(each.nbytes) for each in later) >= LONG_BYTES:
            found[at] = flag
    return found


class Forward:
    def __init__(
        self, region: Region, program: Program, suffix: str, taken: Iterable[str], replay: bool = False
    ) -> None:
        self.region, self.program, self.suffix, self.replay = region, program, suffix, replay
        self.backward: Forward | None = None
        self.bodies: list[Forward] = []
        self.sizes = [symbol.name for symbol in region.sizes]
        self.taken = [*TAKEN.split(), *taken, *self.sizes]
        self.host = (CpuHost if region.graph.device.type == "cpu" else GpuHost)(self.taken)
        sources = {node: region.sources[node] for node in (*region.arguments, *region.sources)}
        self.fetched = {node: at for node, at in sources.items() if isinstance(at, str)}
        self.tensors = [node for node in self.fetched if node in region.specs]
        if not (region.is_backward or region.is_body):
            self.tensors.sort(key=lambda node: varies(*node.shape, *(node.strides or ())))
        self.operands = self.tensors + [node for node in self.fetched if node not in region.specs]
        used = program.last_uses()
        self.literals = {
            node: at for node, at in sources.items() if isinstance(at, torch.Tensor) and program.inputs[node] in used
        }
        for node in (*self.operands, *self.literals):
            self.host.name(program.inputs[node])
        if region.graph.device.type == "cuda" and not (replay or region.gradients):
            self.host.early_flags = early_flags(region, program)

    @property
    def changes(self) -> list[str]:
        """The statements that follow a run, with a field for each of its results."""
        checks = r"if not _holds(\1): return _MISSED" if self.host.early_flags else r"\g<0>"
        return [CHECK.sub(checks, each) for each in self.region.changes]

    @property
    def programs(self) -> list[Program]:
        return [self.program, *(x for each in (*self.bodies, *filter(None, [self.backward])) for x in each.programs)]

    @property
    def follows_gradients(self) -> bool:
        """Whether it serves calls that are made with gradients on."""
        return bool(self.region.gradients) or self.region.without_gradients

    @property
    def is_random(self) -> bool:
        return any(each.strides is not None or each.reason for each in self.region.graph.effects)

    @cached_property
    def readers(self) -> dict[Node, set[Node | None]]:
        return self.region.graph.readers()

    @property
    def precision_flags(self) -> set[str]:
        return {flag for program in self.programs for flag in program.precision_flags}

    def run(self, built: Mapping[Kernel, Built]) -> str:
        names = [self.host.name(self.program.inputs[node]) for node in self.operands]
        is_backward, parameters = self.region.is_backward, [*names, *self.sizes]
        tuples = {"operands": parameters, "prepacked": list(map(self.host.name, self.program.prepared))}
        body = self.host.body(self.program, built, {} if is_backward else tuples, owns_inputs=is_backward)
        lines = [*self._fetch_literals(), *prepared.fetch(self.program, self.host, self.suffix, names, body), *body]
        lines[:0] = [f"{LOOPS} = {tuple_of([each.repeated() for each in self.bodies])}"] * bool(self.bodies)
        if is_packed := not is_backward and any(re.search(r"\boperands\b", line) for line in lines):
            parameters = ["*operands"]
        elif is_backward:
            parameters = ["operands", *self.sizes]
        if self.region.is_backward:
            lines.insert(0, "operands.clear()  # so that each is freed after its last use")
        if self.region.graph.device.type == "cpu":
            lines.insert(0, 'device = "cpu"')
        else:
            on_gpu = [
                name
                for name, node in zip(names, self.tensors, strict=False)
                if self.region.specs[node].device.type == "cuda" and node.shape != (0,)  # which may stand for a tape
            ]
            lines = [
                f"device = {on_gpu[0]}.device"
                if on_gpu
                else 'device = torch.device("cuda", torch.cuda.current_device())',
                "if device.index != torch.cuda.current_device():",
                "    with torch.cuda.device(device):",
                f"        return _run{self.suffix}({', '.join(parameters)})",
                *lines,
            ]
        if is_backward or is_packed:
            lines[:0] = (
                [f"{tuple_of(names)} = operands"] if is_backward else unpacked("operands", tuples["operands"], lines)
            )
        definitions = [
            *(each.run(built) for each in self.bodies),
            *self._literals(),
            *prepared.definitions(self.program, built, self.suffix, self.taken),
            f"def _run{self.suffix}({', '.join(parameters)}):\n{indented(lines)}",
        ]
        if self.replay:
            places = tuple(at for at, node in enumerate(self.operands) if node in self.region.arguments)
            limits = f", sizes={len(self.sizes)}, most_copied={most_copied(self.program)}" * bool(self.sizes)
            definitions.append(f"_replay{self.suffix} = _Replay(_run{self.suffix}, {places}{limits})")
        definitions += [self._passes(self.backward)] if self.backward else [self._opaque()] if self.is_opaque else []
        return "\n\n\n".join(definitions)

    def repeated(self) -> str:
        """For a loop's body: the function that runs the loop."""
        strides, sizes = [node.strides for node in self.operands], ", ".join(self.sizes)
        if count := self.region.graph.count:
            return f"functools.partial(_stepped, _run{self.suffix}, {strides}, [{sizes}], {count})"
        if self.region.graph.tape == "reads":
            sums = ", ".join(f"({node.shape}, {node.dtype})" for node in self.region.graph.updates)
            return f"functools.partial(_unwound, _run{self.suffix}, {strides}, [{sizes}], [{sums}])"
        runner = "_recorded" if self.region.graph.tape else "_repeated"
        return f"functools.partial({runner}, _run{self.suffix}, {strides}, [{sizes}])"

    def _literals(self) -> Iterator[str]:
        made = []
        for node, tensor in self.literals.items():
            strides = node.strides or ()
            reach = node.numel and 1 + sum((size - 1) * step for size, step in zip(node.shape, strides, strict=True))
            numbers = literal(tensor.detach().as_strided((reach,), (1,)).tolist())
            device = '"cpu"' if self.region.specs[node].device.type == "cpu" else "device"
            made.append(
                f"torch.tensor({numbers}, dtype={node.dtype}, device={device}).as_strided({node.shape}, {strides})"
            )
        if made:
            yield f"@functools.cache\ndef _literals{self.suffix}(device):\n    return {tuple_of(made)}"

    def _fetch_literals(self) -> Iterator[str]:
        buffers = [self.program.inputs[node] for node in self.literals]
        if buffers:
            yield f"{tuple_of([self.host.name(buffer) for buffer in buffers])} = _literals{self.suffix}(device)"
            calls = (step for step in self.program.steps if isinstance(step, Library) and step.call.aliases)
            escaping = self.program.results.union(self.program.updates, *(step.reads for step in calls))
            for buffer in filter(escaping.__contains__, buffers):
                yield f"{self.host.name(buffer)} = copy.deepcopy({self.host.name(buffer)})"

    def _passes(self, backward: "Forward") -> str:
        gradients = self.region.gradients
        assert gradients
        given = textwrap.fill(", ".join(f"{node.strides}" for node in backward.operands), 110, subsequent_indent="    ")
        is_replayable = can_replay_passes(self.region, self.program, backward.program)
        places = tuple(at for at, node in enumerate(self.operands) if node in self.region.arguments)
        settings = [
            f"forward=_run{self.suffix}",
            f"backward=_run{backward.suffix}",
            f"results={gradients.results}",
            f"differentiable={gradients.differentiable}",
            f"trained={tuple(map(self.operands.index, gradients.trained))}",
            f"through={gradients.through}",
            f"roots={self._roots()}",
            f"chain={gradients.chain}{', chained=_Chain' * bool(gradients.chain)}",
            f"flagged={gradients.flagged}",
            f"has_tapes={any(each.region.graph.tape for each in self.bodies)}",
            f"returned={self._returned()}",
            f"recomputation={self._recomputation()}",
            f"sizes={len(self.sizes)}",
            f"replay=None, arguments={places if is_replayable else None}",
            f"strides=lambda {', '.join(self.sizes)}: [{given}]",
        ]
        return table(f"_PASSES{self.suffix}", "types.SimpleNamespace", settings)

    def _roots(self) -> str:
        assert self.region.gradients
        places = {node: at for at, node in enumerate(self.operands)}
        roots = {at: tuple(places[x] for x in each) for at, each in sorted(self.region.gradients.roots.items())}
        return textwrap.fill(str(roots), 110, subsequent_indent="    ")

    def _recomputation(self) -> str:
        """The settings of a `_Recomputation`. None if a second run of the original would not be like the first."""
        region, graph, gradients = self.region, self.region.graph, self.region.gradients
        assert gradients
        is_plain = list(dict.fromkeys(gradients.returned)) == [(at, None) for at in range(gradients.results)]
        sources = reachable(nodes_in(graph.outputs[: gradients.results]))
        calls = [each for each in graph.nodes() if isinstance(each, Call) and each.function.startswith("torch.ops.")]
        checks = [CHECK.fullmatch(each) for each in region.changes]
        has_effects = not all(checks) or region.guards.has_effects or any(each in graph.effects for each in calls)
        is_random = self.is_random
        if not is_plain or has_effects or not graph.updates.keys().isdisjoint(sources):
            return "None"
        result = [whole for whole, _ in gradients.returned]
        hidden = [*(valid for valid, _ in gradients.selections.values()), *(int(each[2]) for each in checks if each)]
        selections = (
            f"{result[at]}: ({result[valid]}, lambda rows: rows{layout})"
            for at, (valid, layout) in gradients.selections.items()
        )
        settings = [
            f"guard=lambda *call: _operands{self.suffix}(*call)",
            f"steady={tuple(at for at, node in enumerate(self.tensors) if node not in graph.updates)}",
            f"updated={tuple(at for at, node in enumerate(self.tensors) if node in graph.updates)}",
            f"{is_random=}, device={graph.device.type!r}, autocast={region.autocast}",
            f"lazy={tuple(each.place for each in gradients.lazy)}",
            f"hidden={tuple(result[at] for at in sorted(hidden))}, selections={{{', '.join(selections)}}}",
        ]
        return f"types.SimpleNamespace(\n{indented([f'{each},' for each in settings])}\n)"

    def _returned(self) -> str:
        """A function from the results and the operands to what the call returns."""
        assert self.region.gradients
        texts = []
        for whole, view in self.region.gradients.returned:
            name = f"results[{whole}]" if isinstance(whole, int) else f"operands[{self.operands.index(whole)}]"
            texts.append(strided(name, view) if view else name)
        for at, (valid, layout) in self.region.gradients.selections.items():
            texts[at] += f"[{texts[valid]}]{layout}"
        for each in self.region.gradients.lazy:
            operands = ", ".join([texts[each.place], *(f"operands[{self.operands.index(x)}]" for x in each.weights)])
            texts[each.place] = f"_Head.apply(lambda *operands: {each.recipe}, {each.dtype}, {operands})"
        return f"lambda {', '.join(['results', 'operands', *self.sizes])}: {tuple_of(texts)}"

    @property
    def output_count(self) -> int:
        return len(self.region.gradients.returned if self.region.gradients else self.program.outputs)

    @cached_property
    def is_opaque(self) -> bool:
        """Whether torch.compile can take it as one op: from tensors, which it leaves alone, to new ones."""
        region, program = self.region, self.program
        is_plain = not (region.gradients or region.is_backward or region.autocast or region.without_gradients)
        is_plain &= not region.is_body
        gives_tensors = bool(program.outputs) and all(
            getattr(each, "strides", None) is not None for each in program.outputs
        )
        takes_tensors = bool(self.tensors) and self.operands == self.tensors and not program.updates
        return (
            is_plain
            and gives_tensors
            and takes_tensors
            and not program.shares_inputs()
            and not region.guards.has_effects
        )

    def _opaque(self) -> str:
        rows = []
        for each in self.program.outputs:
            strides = each.strides if is_dense(each.shape, each.strides) else dense_strides(each.shape)
            rows.append(f"({each.shape}, {strides}, {getattr(each, 'buffer', each).dtype})")
        forms = f"lambda {', '.join(self.sizes)}: {tuple_of(rows)}"
        return table(f"_opaque{self.suffix}", "_Opaque", [f"_run{self.suffix}", forms, str(len(self.tensors))])
