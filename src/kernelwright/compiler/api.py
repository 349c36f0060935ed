"""All that the rest of kernelwright may import from the compiler."""

from kernelwright.compiler.codegen.backends import backend_for, with_dependent_launch
from kernelwright.compiler.codegen.base import Backend, describe
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.codegen.snippets import global_names, python_helpers
from kernelwright.compiler.dump import dump
from kernelwright.compiler.emit.guard import state_definition
from kernelwright.compiler.emit.host import Built
from kernelwright.compiler.emit.module import plain_source, with_helpers
from kernelwright.compiler.emit.replay import stays_on_device
from kernelwright.compiler.emit.runtime.dispatch import _Usage as Usage
from kernelwright.compiler.emit.runtime.replay import _Capture as Capture
from kernelwright.compiler.emit.runtime.replay import _Recording as Recording
from kernelwright.compiler.emit.text import indented
from kernelwright.compiler.frontend.arguments import (
    Leaf,
    describe_arguments,
    form_of,
    leaves_of,
    map_arguments,
    with_ones,
)
from kernelwright.compiler.frontend.aten.importer import REDUNDANT
from kernelwright.compiler.frontend.capture.eager_guards import guards_of_eager_call
from kernelwright.compiler.frontend.capture.export import export
from kernelwright.compiler.frontend.capture.flat import FlatCall
from kernelwright.compiler.frontend.capture.inference import capture_with_one
from kernelwright.compiler.frontend.capture.keywords import with_usual_keyword
from kernelwright.compiler.frontend.capture.lazy_logits import with_lazy_logits
from kernelwright.compiler.frontend.capture.parts import capture_forms, capture_parts, record_calls
from kernelwright.compiler.frontend.capture.ragged.tracing import with_example
from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.frontend.capture.rewritten import capture_rewritten
from kernelwright.compiler.frontend.guards import ChangesItself, NotCapturable, literal
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.ir.graph import sizes_read_as_numbers
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.names import Names
from kernelwright.compiler.ir.program import Library, Program, Step
from kernelwright.compiler.ir.rebuild import LIBRARY_CALL
from kernelwright.compiler.ir.sizes import Symbol, Undecided, evaluate, size_hint, symbols_in
from kernelwright.compiler.ir.values import Buffer
from kernelwright.compiler.passes.greedy import with_greedy_tokens
from kernelwright.compiler.pipeline import Plan
from kernelwright.compiler.replacing import REGISTRY, calling, kernel_text, source_with, step_names, step_signature
from kernelwright.compiler.steps import BuiltStep, build_step, step_key

__all__ = [
    "LIBRARY_CALL",
    "REDUNDANT",
    "REGISTRY",
    "Backend",
    "Buffer",
    "Built",
    "BuiltStep",
    "Capture",
    "ChangesItself",
    "Choices",
    "FlatCall",
    "Kernel",
    "Leaf",
    "Library",
    "Names",
    "NotCapturable",
    "Plan",
    "Program",
    "Recording",
    "Region",
    "Step",
    "Symbol",
    "Undecided",
    "Usage",
    "backend_for",
    "build_step",
    "calling",
    "capture_forms",
    "capture_parts",
    "capture_rewritten",
    "capture_with_one",
    "describe",
    "describe_arguments",
    "dump",
    "evaluate",
    "export",
    "form_of",
    "global_names",
    "guards_of_eager_call",
    "indented",
    "kernel_text",
    "leaves_of",
    "literal",
    "map_arguments",
    "plain_source",
    "python_helpers",
    "record_calls",
    "run_source",
    "size_hint",
    "sizes_read_as_numbers",
    "source_with",
    "state_definition",
    "stays_on_device",
    "step_key",
    "step_names",
    "step_signature",
    "symbols_in",
    "with_dependent_launch",
    "with_example",
    "with_greedy_tokens",
    "with_helpers",
    "with_lazy_logits",
    "with_ones",
    "with_usual_keyword",
]
