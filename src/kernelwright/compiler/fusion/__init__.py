"""From a graph to a program: choose what is stored, make a kernel for each such value, then merge kernels."""

from collections.abc import Collection

from kernelwright.compiler.fusion.choices import CLOSE_CALLS, Choices
from kernelwright.compiler.fusion.gemv import fuse_gemvs
from kernelwright.compiler.fusion.inline import first_program
from kernelwright.compiler.fusion.launches import share_launches, share_small_launches
from kernelwright.compiler.fusion.memory import reuse_memory
from kernelwright.compiler.fusion.merge import merge_kernels
from kernelwright.compiler.fusion.prepacking import prepacking_of
from kernelwright.compiler.fusion.recompute import recompute
from kernelwright.compiler.ir.graph import Graph, Input
from kernelwright.compiler.ir.program import Program

__all__ = ["CLOSE_CALLS", "Choices", "fuse"]


def fuse(graph: Graph, choices: Choices, weights: Collection[Input] = (), on_gpu: bool = False) -> Program:
    on_gpu &= not choices.generates  # a step of decoding has rules of its own
    program = first_program(graph, choices, weights, on_gpu)
    fuse_gemvs(program)
    merge_kernels(program, choices, on_gpu)
    if choices.short_axes and not choices.generates:
        recompute(program, on_gpu)
    if choices.shared_launches:
        share_launches(program)
    reuse_memory(program, graph.device.type == "cpu" and not choices.generates)
    if on_gpu and choices.horizontal:
        share_small_launches(program)
    if graph.prepared:
        program.preparation = fuse(prepacking_of(graph), Choices(horizontal=False, short_axes=False))
        program.prepared = [program.inputs[node] for node in graph.prepared]
    return program
