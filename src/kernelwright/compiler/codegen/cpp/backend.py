"""Vectorised OpenMP C++, for CPUs."""

import shlex
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

from kernelwright.compiler.codegen.base import Backend, Function, argument_types
from kernelwright.compiler.codegen.cpp.generator import HEADERS
from kernelwright.compiler.codegen.layout import wrapped
from kernelwright.compiler.codegen.snippets import cpp_helpers, python_helpers
from kernelwright.compiler.ir.ops import HEAVY, OPS
from kernelwright.compiler.target import cpu_target
from kernelwright.toolchain.cxx import find_compiler

PRELUDE = """#define INLINE inline __attribute__((always_inline))
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")"""


class CppBackend(Backend):
    languages = ("cpp",)

    def __init__(self, lanes: int | None = None) -> None:
        super().__init__(cpu_target(lanes))
        self.compiler = find_compiler()

    def identity(self) -> str:
        version = subprocess.run(
            [*shlex.split(self.compiler), "--version"], capture_output=True, text=True, check=False
        )
        return (
            f"{version.stdout.partition(chr(10))[0]}, {self.target.vector_lanes} lanes, {self.target.threads} threads"
        )

    def source(self, functions: Sequence[Function]) -> str:
        """One translation unit, with a namespace for each vector width in use."""
        parts = [PRELUDE]
        for lanes in (16, 8, 4):
            if group := [function for function in functions if f"lanes {lanes}" in function.needs]:
                kernels = "\n\n".join(function.source for function in group)
                calls = sorted({need for function in group for need in function.needs if " " not in need})
                by_lane = "\n".join(self._by_lane([call for call in calls if call not in HEADERS.names]))
                vectors = [f"{call}s" for call in calls if OPS.get(call.rpartition("_")[0], OPS["add"]).cost >= HEAVY]
                helpers = cpp_helpers(HEADERS.text, " ".join([kernels, by_lane, *calls, *vectors, "vec"]))
                helpers = helpers.replace("LANE_NUMBERS", ", ".join(map(str, range(lanes))))
                body = "\n\n".join(filter(None, [helpers, wrapped(by_lane, is_python=False), kernels]))
                parts.append(f"#define W {lanes}\nnamespace lanes{lanes} {{\n\n{body}\n\n}}\n#undef W")
        return "\n\n".join(parts)

    def _by_lane(self, calls: Sequence[str]) -> Iterator[str]:
        """The functions that have no vector form of ours come from the compiler or the C library.

        A scalar uses the vector form, so that a value is the same in every kernel that computes it.
        """
        for op, _, kind in (call.rpartition("_") for call in calls):
            names = ["x", "y"][: OPS[op].cpp.count("{")]
            lane = "[k]" * kind.endswith("s")
            builtin = f"__builtin_{op.removeprefix('r') if op == 'rsqrt' else op}{'f' * kind.startswith('float')}"
            call = "1 / " * (op == "rsqrt") + f"{builtin}({', '.join(name + lane for name in names)})"
            if f"{op}_{kind}s" in HEADERS.names and OPS[op].cost >= HEAVY:
                call = f"{op}({', '.join(f'splat({name})' for name in names)})[0]"
            loop = f'_Pragma("omp simd") for (int k = 0; k < W; ++k) x[k] = {call}; return x;'
            signature = ", ".join(f"{kind} {name}" for name in names)
            yield f"INLINE {kind} {op}({signature}) {{ {loop if lane else f'return {call};'} }}"

    def section(self, functions: Sequence[Function]) -> str:
        lines = [f'_library = _Library(r"""\n{self.source(functions)}\n""")']
        for function in functions:
            types = argument_types(function)
            lines.append(wrapped(f'{function.name} = _library.function("{function.name}", {", ".join(types)})'))
        return "\n".join(
            [python_helpers(__package__, "runtime.py", "_Library"), "\n", "_TENSOR = ctypes.c_void_p", *lines]
        )

    def ready_check(self, functions: Sequence[Function], gpu: str) -> str:
        return "_library.ready()" if functions else ""

    def build(self, namespace: dict[str, Any], functions: Sequence[Function]) -> None:
        library = namespace["_library"]
        library.loaded = library.load()
