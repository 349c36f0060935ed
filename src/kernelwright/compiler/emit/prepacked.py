"""The function that packs a region's weights, and the line that fetches what it made."""

from collections.abc import Iterable, Mapping, Sequence

from kernelwright.compiler.emit.host import Built, CpuHost, Host
from kernelwright.compiler.emit.loops import unpacked
from kernelwright.compiler.emit.text import indented
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.program import Program

FEW_WEIGHTS = 8


def definitions(program: Program, built: Mapping[Kernel, Built], suffix: str, taken: Iterable[str]) -> list[str]:
    if not (preparation := program.preparation):
        return []
    host = CpuHost([*taken, "weights"])
    weights = list(map(host.name, preparation.inputs.values()))
    body = host.body(preparation, built, {"weights": weights}, owns_inputs=False)
    lines = ['device = "cpu"', *unpacked("weights", weights, body), *body]
    cache = f"_packed{suffix} = _Packed(_pack{suffix}, lambda weights: _Checksum(weights, _library))"
    return [f"def _pack{suffix}(*weights):\n{indented(lines)}", cache]


def fetch(program: Program, host: Host, suffix: str, operands: Sequence[str], body: Sequence[str]) -> list[str]:
    if not (preparation := program.preparation):
        return []
    weights = [host.name(program.inputs[node]) for node in preparation.inputs]
    if len(weights) > FEW_WEIGHTS and set(weights) <= set(operands):
        weights = [f"*operator.itemgetter({', '.join(str(operands.index(each)) for each in weights)})(operands)"]
    call = f"prepacked = _packed{suffix}({', '.join(weights)})"
    return [call, *unpacked("prepacked", list(map(host.name, program.prepared)), body)]
