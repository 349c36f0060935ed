"""The winning schedule of a kernel, kept as a start for kernels of the same kind and of nearby sizes."""

import ast
import dataclasses
import math
from typing import Any

from kernelwright.compiler.api import Backend, Kernel, size_hint
from kernelwright.core.record import digest_of
from kernelwright.core.report import Trial
from kernelwright.store import Store


class Seeds:
    def __init__(self, store: Store, backend: Backend, context: str) -> None:
        self.store, self.backend, self.context = store, backend, context

    def key(self, kernel: Kernel) -> str:
        """Sizes count by their powers of four."""
        sizes = [kernel.rows, kernel.row_length]
        if dot := kernel.dot:
            sizes = [dot.tiling.rows.extent, dot.tiling.width, dot.tiling.k.extent]
        kind = (
            kernel.ops,
            [buffer.dtype for buffer in kernel.reads],
            len(kernel.sweeps),
            dot and dot.roles,
            bool(kernel.symbols),
        )
        return digest_of(self.context, "winner", repr(kind), [round(math.log(size_hint(size), 4)) for size in sizes])

    def keep(self, kernel: Kernel, schedule: Any) -> None:
        knobs = repr(dataclasses.asdict(schedule))
        if not (known := self.store.find(key := self.key(kernel))) or known.detail != knobs:
            self.store.append(Trial(key=key, task="", kind="schedule", subject=type(schedule).__name__, detail=knobs))

    def added_to(self, starts: list[Any], kernel: Kernel) -> list[Any]:
        """The default stays first."""
        known, kind = self.store.find(self.key(kernel)), type(starts[0])
        if known is None or known.subject != kind.__name__:
            return starts
        try:
            seed = self.backend.adapted(kernel, kind(**ast.literal_eval(known.detail)))
        except (SyntaxError, TypeError, ValueError):  # a damaged record
            return starts
        return list(dict.fromkeys([starts[0], seed, *starts])) if seed else starts
