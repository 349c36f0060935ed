"""CUDA C++ beside Triton, for what Triton cannot say: taps read in shared memory, and operands made in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelwright.compiler.backends.base import Function, Rendered, argument_types
from kernelwright.compiler.backends.cuda.across import AcrossPrinter, Stretch, StretchSpace
from kernelwright.compiler.backends.cuda.bricks import Brick, BrickSpace
from kernelwright.compiler.backends.cuda.printer import ConvolutionPrinter, product_helper
from kernelwright.compiler.backends.cuda.rows import Cluster, ClusterSpace, RowPrinter
from kernelwright.compiler.backends.cuda.segments import LanePrinter, Lanes, LaneSpace, suits_lanes
from kernelwright.compiler.backends.cuda.sliding import Patch, PatchSpace, SlidingPrinter
from kernelwright.compiler.backends.cuda.unpacking import Runs, RunSpace, UnpackingPrinter
from kernelwright.compiler.backends.triton import TritonBackend
from kernelwright.compiler.kernel import Kernel
from kernelwright.compiler.ops import OPS
from kernelwright.compiler.snippets import cpp_helpers, cpp_names, python_helpers, read_headers


def with_alignment(function: Function, launcher: str) -> str:
    return f"_aligned({launcher}, {', '.join(map(str, function.aligned))})" if function.aligned else launcher


class HopperBackend(TritonBackend):
    def __init__(self, processors: int, gpu: str = "", device: str = "cpu", shared_bytes: int = 227 << 10) -> None:
        super().__init__(processors, gpu, device, shared_bytes)
        self.hardware = replace(self.hardware, halos=True)
        self.bricks, self.clusters = BrickSpace(processors, shared_bytes), ClusterSpace(shared_bytes)
        self.header = read_headers(__name__, "hopper.h", "scalar.h")

    def own_space(self, kernel: Kernel) -> BrickSpace | PatchSpace | RunSpace | LaneSpace | StretchSpace | None:
        """None if the kernel is for Triton."""
        if not kernel.dot:
            return LaneSpace() if suits_lanes(kernel) else None
        if (tiling := kernel.dot.tiling).in_runs:
            return RunSpace(self.hardware.processors)
        if tiling.is_across:
            return StretchSpace(self.hardware.processors)
        return self.bricks if tiling.halo else PatchSpace() if tiling.plane else None

    def starts(self, kernel: Kernel) -> list[Any]:
        """A long row is measured in both languages."""
        if space := self.own_space(kernel):
            return space.starts(kernel)
        first, *others = super().starts(kernel)
        return [first, *self.clusters.starts(kernel), *others]

    def neighbours(self, kernel: Kernel, schedule: Any) -> Iterator[Any]:
        space = self.clusters if isinstance(schedule, Cluster) else self.own_space(kernel)
        return space.neighbours(kernel, schedule) if space else super().neighbours(kernel, schedule)

    def adapted(self, kernel: Kernel, schedule: Any) -> Any | None:
        is_own = self.own_space(kernel) or isinstance(schedule, Brick | Patch | Runs | Lanes | Stretch | Cluster)
        return None if is_own else super().adapted(kernel, schedule)

    def render(self, kernel: Kernel, schedule: Any, name: str, checks: bool = True) -> Rendered:
        reserved = {*cpp_names(self.header), *OPS}
        if isinstance(schedule, Brick):
            printer = ConvolutionPrinter(kernel, schedule, self.hardware.processors, reserved)
            return Rendered((printer.function(name),), language="cuda")
        if isinstance(schedule, Patch):
            return Rendered(SlidingPrinter(kernel, schedule, reserved).functions(name), language="cuda")
        if isinstance(schedule, Stretch):
            return Rendered(AcrossPrinter(kernel, schedule, reserved).functions(name), language="cuda")
        if isinstance(schedule, Cluster):
            return Rendered(RowPrinter(kernel, schedule, reserved).functions(name), language="cuda")
        if isinstance(schedule, Lanes):
            return Rendered(LanePrinter(kernel, schedule, checks, reserved).functions(name), language="cuda")
        if isinstance(schedule, Runs):
            return Rendered(UnpackingPrinter(kernel, schedule, reserved).functions(name), language="cuda")
        return super().render(kernel, schedule, name, checks)

    def source(self, functions: Sequence[Function]) -> str:
        kernels = "\n\n".join(function.source for function in functions)
        needs = sorted({need for function in functions for need in function.needs})
        products = [product_helper(kind, int(columns)) for kind, columns in map(str.split, needs)]
        return "\n\n".join([cpp_helpers(self.header, kernels), *products, kernels])

    def cuda_section(self, functions: Sequence[Function]) -> str:
        lines = [f'_cuda = _CudaLibrary(r"""\n{self.source(functions)}\n""")']
        for each in functions:
            arguments = ", ".join([f'"{each.name}"', *map(str, each.launch), *argument_types(each)])
            lines.append(f"{each.name} = {with_alignment(each, f'_cuda.function({arguments})')}")
        helpers = python_helpers(__name__, "runtime.py", "\n".join(["_CudaLibrary", *lines[1:]]))
        return "\n".join([helpers, "\n", "_TENSOR = ctypes.c_void_p", *lines])

    def section(self, functions: Sequence[Function]) -> str:
        triton, cuda = ([each for each in functions if bool(each.launch) == wanted] for wanted in (False, True))
        return "\n\n\n".join(
            ([super().section(triton)] if triton else []) + ([self.cuda_section(cuda)] if cuda else [])
        )

    def ready_check(self, functions: Sequence[Function], gpu: str) -> str:
        cuda = f"_cuda.ready({gpu})" * (self.device != "cpu" and any(each.launch for each in functions))
        return " and ".join(filter(None, [cuda, super().ready_check([x for x in functions if not x.launch], gpu)]))

    def build(self, namespace: dict[str, Any], functions: Sequence[Function]) -> None:
        super().build(namespace, [each for each in functions if not each.launch])
        if any(each.launch for each in functions) and self.device != "cpu":
            with torch.cuda.device(self.device):
                namespace["_cuda"].modules[torch.cuda.current_device()] = namespace["_cuda"].load()
