"""For one region: the guard that fetches its operands, the function that runs it, and the method that joins them."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping

import torch

from kernelwright.compiler.capture.regions import Region
from kernelwright.compiler.capture.survey import literal
from kernelwright.compiler.emit import prepared
from kernelwright.compiler.emit.host import Built, Host
from kernelwright.compiler.kernel import Kernel
from kernelwright.compiler.program import Library, Program

TAKEN = (
    "torch aten math operator model original args kwargs operands tensors results state import_module copy functools"
)
# Their `fp32_precision` follows `allow_tf32` too, whereas reading that raises once the two have been mixed.
PRECISIONS = {"cudnn": "torch.backends.cudnn.conv", "matmul": "torch.backends.cuda.matmul"}


def indented(lines: Iterable[str], depth: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _tuple(items: list[str], depth: int = 0) -> str:
    if sum(map(len, items)) < 70:
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    return f"(\n{indented((f'{item},' for item in items), depth + 1)}\n{'    ' * depth})"


def _table(name: str, maker: str, rows: Iterable[str]) -> str:
    return f"{name} = {maker}(\n{indented(f'{row},' for row in rows)}\n)"


class Forward:
    def __init__(
        self, region: Region, program: Program, suffix: str, taken: Iterable[str], replay: bool = False
    ) -> None:
        self.region, self.program, self.suffix, self.replay = region, program, suffix, replay
        self.taken = [*TAKEN.split(), *taken]
        self.host = Host(self.taken)
        sources = {node: region.sources[node] for node in (*region.arguments, *region.sources)}
        self.fetched = {node: region.survey.quick.get(at, at) for node, at in sources.items() if isinstance(at, str)}
        self.tensors = [node for node in self.fetched if node in region.specs]
        self.operands = self.tensors + [node for node in self.fetched if node not in region.specs]
        used = program.last_uses()
        self.literals = {
            node: at for node, at in sources.items() if isinstance(at, torch.Tensor) and program.inputs[node] in used
        }
        for node in (*self.operands, *self.literals):
            self.host.name(program.inputs[node])

    def run(self, built: Mapping[Kernel, Built]) -> str:
        names = [self.host.name(self.program.inputs[node]) for node in self.operands]
        lines = [*self._fetch_literals(), *prepared.fetch(self.program, self.host, self.suffix)]
        lines += self.host.body(self.program, built)
        if self.region.graph.device.type == "cpu":
            lines.insert(0, 'device = "cpu"')
        else:
            on_gpu = [
                name
                for name, node in zip(names, self.tensors, strict=False)
                if self.region.specs[node].device.type != "cpu"
            ]
            lines = [
                f"device = {on_gpu[0]}.device"
                if on_gpu
                else 'device = torch.device("cuda", torch.cuda.current_device())',
                "if device.index != torch.cuda.current_device():",
                "    with torch.cuda.device(device):",
                f"        return _run{self.suffix}({', '.join(names)})",
                *lines,
            ]
        definitions = [
            *self._literals(),
            *prepared.definitions(self.program, built, self.suffix, self.taken),
            f"def _run{self.suffix}{_tuple(names).replace(',)', ')')}:\n{indented(lines)}",
        ]
        if self.replay:
            definitions.append(f"_replay{self.suffix} = _Replay(_run{self.suffix}, {len(self.region.arguments)})")
        return "\n\n\n".join(definitions)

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
            yield f"@functools.cache\ndef _literals{self.suffix}(device):\n    return {_tuple(made, 1)}"

    def _fetch_literals(self) -> Iterator[str]:
        buffers = [self.program.inputs[node] for node in self.literals]
        if buffers:
            yield f"{_tuple([self.host.name(buffer) for buffer in buffers])} = _literals{self.suffix}(device)"
            calls = (step for step in self.program.steps if isinstance(step, Library) and step.call.aliases)
            escaping = self.program.results.union(self.program.updates, *(step.reads for step in calls))
            for buffer in filter(escaping.__contains__, buffers):
                yield f"{self.host.name(buffer)} = copy.deepcopy({self.host.name(buffer)})"

    def _module_tables(self) -> dict[str, tuple[str, str]]:
        """By name: the expression for the root of a tree of modules, and the definition of its table."""
        trees: dict[str, list[str]] = {}
        roots: dict[str, str] = {}
        for key, each in self.region.survey.modules.items():
            roots[key] = roots[each.parent] if each.parent else each.name
            row = f"({key!r}, {each.kind!r}, {each.children}, {each.hooks}, {self._dict(each.settings)})"
            trees.setdefault(roots[key], []).append(row)
        names = [f"_MODULES{self.suffix}{f'_TREE_{at + 1}' * bool(at)}" for at in range(len(trees))]
        return {
            name: (root, _table(name, "_modules", rows))
            for name, (root, rows) in zip(names, trees.items(), strict=True)
        }

    def guard(self, ready_check: str) -> str:
        region, tables = self.region, self._module_tables()
        specs = [region.specs[node] for node in self.tensors]
        rows = [f"({s.shape}, {s.strides}, {s.dtype}, {s.device.type != 'cpu'})" for s in specs]
        modules = (f"_unchanged({root}, {name}, state)" for name, (root, _) in tables.items())
        facts = [f'_plain_call("{region.graph.device.type}")', *region.argument_facts, *modules, *region.survey.facts]
        facts += [f'{PRECISIONS[flag]}.fp32_precision == "tf32"' for flag in sorted(self.program.precision_flags)]
        checks = [f"_SPECS{self.suffix}.fit(tensors)"]
        if changed := [f"tensors[{at}]" for at, node in enumerate(self.tensors) if node in region.graph.updates]:
            checks.append(f"_apart({_tuple(changed, 2)}, tensors)")
        checks += filter(None, [ready_check])
        numbers = [self.fetched[node] for node in self.operands[len(self.tensors) :]]
        return f'''# Place, class, numbers of children and of hooks, and the settings that forward reads.
{chr(10).join(table for _, table in tables.values())}
{_table(f"_SPECS{self.suffix}", "_Specs", rows)}


def _operands{self.suffix}(model, original, args, kwargs):
    """What the kernels read, if they were made for this very call; else None."""
    state = {{}}
    try:
        if not (
{indented([facts[0], *(f"and {fact}" for fact in facts[1:])], 3)}
        ):
            return None
        tensors = {_tuple([self.fetched[node] for node in self.tensors], 2)}
        if {" and ".join(checks)}:
            return {f"(*tensors, {', '.join(numbers)})" if numbers else "tensors"}
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        pass
    return None'''

    @staticmethod
    def _dict(settings: Mapping[str, object]) -> str:
        return "{" + ", ".join(f"{name!r}: {literal(value)}" for name, value in settings.items()) + "}"

    def method(self) -> str:
        result = self.region.template.format(*(f"results[{at}]" for at in range(len(self.program.outputs))))
        call = f"_replay{self.suffix}(model, operands)" if self.replay else f"_run{self.suffix}(*operands)"
        lines = [
            f"operands = _operands{self.suffix}(model, original, args, kwargs)",
            "if operands is not None:",
            f"    results = {call}",
            f"    return {result}",
        ]
        if self.region.without_gradients:
            lines = ["with torch.no_grad():  # as in the original", indented(lines)]
        body = ["original = super().forward", *lines, "return original(*args, **kwargs)"]
        return indented(["def forward(model, *args, **kwargs):", indented(body)])
