"""The function that packs a region's weights, and the line that fetches what it made."""

import textwrap
from collections.abc import Iterable, Mapping

from kernelwright.compiler.emit.host import Built, CpuHost, Host
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.program import Program


def definitions(program: Program, built: Mapping[Kernel, Built], suffix: str, taken: Iterable[str]) -> list[str]:
    if not (preparation := program.preparation):
        return []
    host = CpuHost(taken)
    weights = _listed(map(host.name, preparation.inputs.values()))
    body = textwrap.indent("\n".join(['device = "cpu"', *host.body(preparation, built)]), "    ")
    cache = f"_packed{suffix} = _Packed(_pack{suffix}, lambda weights: _Checksum(weights, _library))"
    return [f"def _pack{suffix}{weights}:\n{body}", cache]


def fetch(program: Program, host: Host, suffix: str) -> list[str]:
    if not (preparation := program.preparation):
        return []
    weights = _listed(host.name(program.inputs[node]) for node in preparation.inputs)
    return [f"{_listed(map(host.name, program.prepared))} = _packed{suffix}{weights}"]


def _listed(names: Iterable[str]) -> str:
    text = ", ".join(names) + ","
    return f"({text})" if len(text) < 50 else f"(\n{textwrap.indent(textwrap.fill(text, 110), '    ')}\n)"
