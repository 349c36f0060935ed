"""Triton kernels, for GPUs."""

import importlib.util
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch

from kernelwright.compiler.backends.base import Function, Rendered
from kernelwright.compiler.backends.triton.attention import AttentionPrinter
from kernelwright.compiler.backends.triton.bulk import BulkPrinter
from kernelwright.compiler.backends.triton.computed import ComputedPrinter
from kernelwright.compiler.backends.triton.launchers import keep_launchers_apart
from kernelwright.compiler.backends.triton.printer import TritonPrinter
from kernelwright.compiler.backends.triton.products import ProductPrinter
from kernelwright.compiler.backends.triton.quotients import QuotientPrinter
from kernelwright.compiler.backends.triton.recurrence import RecurrencePrinter, Steps, StepSpace
from kernelwright.compiler.backends.triton.schedule import Schedule, Space, lay_out
from kernelwright.compiler.backends.triton.segments import SegmentPrinter
from kernelwright.compiler.backends.triton.skipping import SkippingPrinter
from kernelwright.compiler.backends.triton.tiles import BULK_PAYS, Tile, TileSpace, count_tiles
from kernelwright.compiler.contractions.methods import Hardware
from kernelwright.compiler.kernel import Kernel
from kernelwright.compiler.sizes import guessing
from kernelwright.compiler.snippets import python_helpers
from kernelwright.compiler.values import Buffer
from kernelwright.core.errors import UsageError

NUMBERS = {torch.float64: 0.5, torch.int64: 3, torch.int32: 3, torch.bool: True}


class TritonBackend:
    language = "triton"

    def __init__(self, processors: int, gpu: str = "", device: str = "cpu", shared_bytes: int = 227 << 10) -> None:
        self.gpu, self.device = gpu, device
        self.hardware = Hardware(processors, tensor_cores=shared_bytes > 0, shared_bytes=shared_bytes)
        self.rows, self.steps = Space(processors), StepSpace(shared_bytes)
        self.tiles = TileSpace(processors, shared_bytes)

    @classmethod
    def for_gpu(cls, device: str) -> Self:
        if importlib.util.find_spec("triton") is None:
            raise UsageError("GPU kernels need Triton, which is not installed", "Run: pip install triton")
        properties = torch.cuda.get_device_properties(device)
        # The tiled products count on the fp16 subnormals and the TF32 of NVIDIA's tensor cores, from Ampere on.
        suits = torch.version.hip is None and properties.major >= 8
        shared_bytes = properties.shared_memory_per_block_optin if suits else 0  # type: ignore[attr-defined]
        backend = cls(properties.multi_processor_count, properties.name, device, shared_bytes)
        backend.tiles.major = properties.major
        backend.tiles.bulk_from = BULK_PAYS if suits and properties.major == 9 else math.inf
        return backend

    def space(self, kernel: Kernel) -> Space | TileSpace | StepSpace:
        return self.rows if not kernel.dot else self.steps if kernel.dot.tiling.kept else self.tiles

    @guessing()
    def starts(self, kernel: Kernel) -> list[Any]:
        return self.space(kernel).starts(kernel)

    @guessing()
    def neighbours(self, kernel: Kernel, schedule: Any) -> Iterator[Any]:
        return iter(list(self.space(kernel).neighbours(kernel, schedule)))

    @guessing()
    def adapted(self, kernel: Kernel, schedule: Any) -> Any | None:
        if kernel.dot:
            is_tile = isinstance(schedule, Tile) and self.space(kernel) is self.tiles
            return self.tiles.fitted(kernel, schedule) if is_tile else None
        return schedule if self.rows.is_valid(kernel, schedule) else None

    def identity(self) -> str:
        return f"triton {importlib.import_module('triton').__version__} on {self.gpu}"

    def render(self, kernel: Kernel, schedule: Schedule | Tile | Steps, name: str, checks: bool = True) -> Rendered:
        if isinstance(schedule, Steps):
            return Rendered((RecurrencePrinter(kernel, schedule).product(name),))
        if isinstance(schedule, Tile):
            return self.render_product(kernel, schedule, name, checks)
        layout = lay_out(kernel, schedule)
        phases = layout.phases
        if schedule.lag is not None:
            printer = TritonPrinter(phases, layout, schedule, checks)
            arrived = Buffer("arrived", (printer.programs() // phases[0].outer[-1].extent,), (1,), torch.int32)
            return Rendered((printer.chained(name, phases[1], arrived),), (arrived,))
        functions = []
        for at, phase in enumerate(phases):
            is_last = at == len(phases) - 1
            kind = SegmentPrinter if kernel.sums_runs else QuotientPrinter if schedule.reciprocals else TritonPrinter
            printer = kind([phase], layout, schedule, checks)
            functions.append(printer.single(name if is_last else f"{name}_partials{at or ''}", is_last))
        return Rendered(tuple(functions))

    def render_product(self, kernel: Kernel, tile: Tile, name: str, checks: bool) -> Rendered:
        assert kernel.dot
        printer = AttentionPrinter if kernel.dot.tiling.features else BulkPrinter if tile.bulk else ProductPrinter
        printer = ComputedPrinter if kernel.dot["computed"] else SkippingPrinter if kernel.dot["gap"] else printer
        flags = Buffer("doubts", (count_tiles(kernel, tile),), (1,), torch.float32)
        doubts = flags if kernel.dot.may_need_repair else None
        functions = [printer(kernel, tile, doubts).product(name)]
        if doubts and checks:
            functions.append(printer(kernel, tile, doubts).repair(f"{name}_repair", self.hardware.processors))
        return Rendered(tuple(functions))

    def section(self, functions: Sequence[Function]) -> str:
        kernels = "\n\n\n".join(function.source for function in functions)
        if functions and self.device != "cpu":
            rows = [f"({each.name}, {', '.join(map(_example, each.buffers))})" for each in functions]
            rows += ["tensor_cores=True"] * ("tl.dot(" in kernels)
            kernels += "\n\n\n# Each kernel, and the types of its arguments.\n_triton = _TritonLibrary(\n"
            kernels += "".join(f"    {row},\n" for row in rows) + ")"
        helpers = python_helpers(__name__, ("runtime.py", "library_runtime.py"), kernels)
        return f"{helpers}\n\n\n{kernels}"

    def ready_check(self, functions: Sequence[Function], gpu: str) -> str:
        return f"_triton.ready({gpu})" if functions and self.device != "cpu" else ""

    def build(self, namespace: dict[str, Any], functions: Sequence[Function]) -> None:
        if functions and self.device != "cpu":
            keep_launchers_apart()
            with torch.cuda.device(self.device), ThreadPoolExecutor() as pool:
                namespace["_triton"].load(torch.cuda.current_device(), pool.map)


def _example(buffer: Buffer) -> str:
    return str(NUMBERS[buffer.dtype] if buffer.strides is None else buffer.dtype)
