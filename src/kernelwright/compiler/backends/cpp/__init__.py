"""Vectorised OpenMP C++, for CPUs."""

import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelwright.compiler.backends.base import Function, Rendered, argument_types
from kernelwright.compiler.backends.cpp.across import AcrossPrinter
from kernelwright.compiler.backends.cpp.attention import AttentionPrinter
from kernelwright.compiler.backends.cpp.computed import ComputedPrinter
from kernelwright.compiler.backends.cpp.depthwise import DepthwisePrinter
from kernelwright.compiler.backends.cpp.folding import FoldingPrinter
from kernelwright.compiler.backends.cpp.panels import Panel, PanelSpace
from kernelwright.compiler.backends.cpp.prepared import PreparedPrinter
from kernelwright.compiler.backends.cpp.printer import CppPrinter
from kernelwright.compiler.backends.cpp.products import ProductPrinter
from kernelwright.compiler.backends.cpp.schedule import Schedule, Space
from kernelwright.compiler.backends.cpp.segments import SegmentPrinter
from kernelwright.compiler.backends.cpp.skipping import SkippingPrinter
from kernelwright.compiler.backends.cpp.turning import TurningPrinter, turning_axis
from kernelwright.compiler.backends.cpp.winograd import WinogradPrinter
from kernelwright.compiler.contractions.methods import Hardware
from kernelwright.compiler.kernel import Kernel
from kernelwright.compiler.ops import HEAVY, OPS
from kernelwright.compiler.snippets import cpp_helpers, cpp_names, python_helpers, read_headers
from kernelwright.toolchain.cxx import find_compiler

PRELUDE = """#define INLINE inline __attribute__((always_inline))
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")"""


def native_lanes() -> int:
    """Floats in a vector register."""
    return {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)


class CppBackend:
    language = "cpp"

    def __init__(self, lanes: int | None = None) -> None:
        self.lanes, self.threads = lanes or native_lanes(), torch.get_num_threads()
        self.rows, self.panels = Space(self.lanes, self.threads), PanelSpace(self.lanes, self.threads)
        self.hardware = Hardware(self.threads, tensor_cores=False, vectors=True, lanes=self.lanes)
        self.compiler = find_compiler()
        self.header = read_headers(__name__, "vector.h", "products.h", "winograd.h", "maths.h")
        self.helpers = cpp_names(self.header)

    def identity(self) -> str:
        version = subprocess.run(
            [*shlex.split(self.compiler), "--version"], capture_output=True, text=True, check=False
        )
        return f"{version.stdout.partition(chr(10))[0]}, {self.lanes} lanes, {self.threads} threads"

    def starts(self, kernel: Kernel) -> list[Any]:
        return self.panels.starts(kernel.dot.tiling.in_example()) if kernel.dot else self.rows.starts(kernel)

    def neighbours(self, kernel: Kernel, schedule: Any) -> Iterator[Any]:
        if kernel.dot:
            return self.panels.neighbours(kernel.dot.tiling.in_example(), schedule)
        return iter(self.rows.neighbours(kernel, schedule))

    def adapted(self, kernel: Kernel, schedule: Any) -> Any | None:
        if not kernel.dot:
            return self.rows.adapted(kernel, schedule)
        tiling, knobs = (
            kernel.dot.tiling.in_example(),
            (schedule.vectors, schedule.depth, schedule.height, schedule.count),
        )
        return None if tiling.plane or tiling.winograd else self.panels.shaped(tiling, *knobs)

    def printers(self, kernel: Kernel, schedule: Schedule | Panel) -> list[CppPrinter]:
        """One for each phase."""
        reserved = {*self.helpers, *OPS, "W"}
        if isinstance(schedule, Panel):
            assert kernel.dot
            tiling = kernel.dot.tiling
            printer = AttentionPrinter if tiling.features else DepthwisePrinter if tiling.plane else ProductPrinter
            printer = PreparedPrinter if tiling.panel else AcrossPrinter if tiling.is_across else printer
            printer = ComputedPrinter if kernel.dot["computed"] else FoldingPrinter if kernel.sweeps else printer
            printer = WinogradPrinter if tiling.winograd else printer
            printer = SkippingPrinter if kernel.dot["skipped"] else printer
            return [printer(kernel, schedule, self.lanes, self.threads, reserved)]
        printers = []
        for phase, vector in self.rows.lay_out(kernel, schedule):
            lanes, plain = self.rows.lanes_for(phase, vector), SegmentPrinter if kernel.sums_runs else CppPrinter
            plain = TurningPrinter if not schedule.stream and turning_axis(phase, vector, lanes) else plain
            printers.append(plain(phase, vector, schedule, lanes, self.threads, reserved))
        return printers

    def render(self, kernel: Kernel, schedule: Schedule | Panel, name: str, checks: bool = True) -> Rendered:
        printers, functions = self.printers(kernel, schedule), []
        for at, printer in enumerate(printers):
            function = printer.function(name if at == len(printers) - 1 else f"{name}_partials{at or ''}")
            source = function.source if checks else function.source.replace("return failed;", "return 0;")
            if not checks:  # the tuner's made-up weights cancel where real ones would not
                source = source.replace("if (doubtful) {", "if (doubtful == ~0u) {")
            needs = {f"lanes {printer.lanes}", *(f"{op}_{kind}" for op, kind in printer.calls)}
            needs |= {"checksum_spans"} if kernel.dot and kernel.dot.tiling.is_prepared and checks else set()
            functions.append(replace(function, source=source, needs=frozenset(needs)))
        return Rendered(tuple(functions))

    def source(self, functions: Sequence[Function]) -> str:
        """One translation unit, with a namespace for each vector width in use."""
        parts = [PRELUDE]
        for lanes in (16, 8, 4):
            if group := [function for function in functions if f"lanes {lanes}" in function.needs]:
                kernels = "\n\n".join(function.source for function in group)
                calls = sorted({need for function in group for need in function.needs if " " not in need})
                by_lane = "\n".join(self._by_lane([call for call in calls if call not in self.helpers]))
                vectors = [f"{call}s" for call in calls if OPS.get(call.rpartition("_")[0], OPS["add"]).cost >= HEAVY]
                helpers = cpp_helpers(self.header, " ".join([kernels, by_lane, *calls, *vectors, "vec"]))
                helpers = helpers.replace("LANE_NUMBERS", ", ".join(map(str, range(lanes))))
                body = "\n\n".join(filter(None, [helpers, by_lane, kernels]))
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
            if f"{op}_{kind}s" in self.helpers and OPS[op].cost >= HEAVY:
                call = f"{op}({', '.join(f'splat({name})' for name in names)})[0]"
            loop = f'_Pragma("omp simd") for (int k = 0; k < W; ++k) x[k] = {call}; return x;'
            signature = ", ".join(f"{kind} {name}" for name in names)
            yield f"INLINE {kind} {op}({signature}) {{ {loop if lane else f'return {call};'} }}"

    def section(self, functions: Sequence[Function]) -> str:
        lines = [f'_library = _Library(r"""\n{self.source(functions)}\n""")']
        for function in functions:
            types = argument_types(function)
            lines.append(f'{function.name} = _library.function("{function.name}", {", ".join(types)})')
        return "\n".join(
            [python_helpers(__name__, "runtime.py", "_Library"), "\n", "_TENSOR = ctypes.c_void_p", *lines]
        )

    def ready_check(self, functions: Sequence[Function], gpu: str) -> str:
        return "_library.ready()" if functions else ""

    def build(self, namespace: dict[str, Any], functions: Sequence[Function]) -> None:
        library = namespace["_library"]
        library.loaded = library.load()
