"""When each kind of implicit GEMM applies."""

import math
from collections.abc import Iterator

import torch

from kernelwright.compiler.ir import blocking
from kernelwright.compiler.ir.contractions import Convolution
from kernelwright.compiler.ir.graph import Graph
from kernelwright.compiler.ir.rebuild import marked
from kernelwright.compiler.ir.tiling import OperandFormat, is_scaled
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import AlgorithmOf, Candidate, before_expansion, proposes
from kernelwright.compiler.templates.conv import cpp_winograd, cuda_kernel, winograd  # noqa: F401
from kernelwright.compiler.templates.conv.implicit_gemm import ByWinograd, ImplicitGemm, InSharedMemory, OnCpu
from kernelwright.compiler.templates.conv.pools import find_pools
from kernelwright.compiler.templates.conv.smem_layout import MAX_FILTER_BYTES
from kernelwright.compiler.templates.gemm import formats, prepacking

MAX_SMS_FOR_WEIGHTS = 4
BYTES_A_CYCLE = 18
"""Each SM's share of the memory's bandwidth."""


@proposes(Convolution)
def on_cpu(node: Convolution, target: Target) -> Iterator[Candidate]:
    """For fp32 on a CPU, with over two channels."""
    columns = node.outputs_per_group
    if not target.is_cpu or node.dtype != torch.float32 or (node.is_thin and columns < 2 * target.vector_lanes):
        return
    yield Candidate("packed", OnCpu(), 30)
    if winograd.suits(node):
        yield Candidate("winograd", ByWinograd(widening=(2, 2)), 31)
    if not node.has_constant_b:
        return
    yield prepacking.candidate(OnCpu(panel=prepacking.panel_for(columns, target.vector_lanes)), columns, target)
    for block, variant, fallback in ((2, "winograd", ""), (4, "winograd wide", "prepacked winograd")):
        if winograd.suits(node, block):
            fuses_pool = bool(node.pool) and not any(block % each for each in node.pool)
            algorithm = ByWinograd(widening=(block, block), fuses_pool=fuses_pool, panel=winograd.PANEL)
            yield prepacking.candidate(algorithm, columns, target, variant, fallback)


def _formats(node: Convolution, target: Target) -> list[OperandFormat]:
    is_depthwise = node.inputs_per_group == node.outputs_per_group == 1
    return formats.tensor_core_formats(node) if target.mma and not is_depthwise else []


@proposes(Convolution)
def on_tensor_cores(node: Convolution, target: Target) -> Iterator[Candidate]:
    """For fp16, bf16, or fp32 where TF32 is allowed, on tensor cores; not depthwise."""
    if not (usable := _formats(node, target)):
        return
    widening = blocking.least_widening({x: blocking.traffic(node, x) for x in blocking.widenings(len(node.slides))})
    widening_pays = max(widening) > 1 and node.multiplications >= formats.SCALING_PAYS / 8
    for each in [(), widening] if max(widening) > 1 else [()]:
        for format in usable:
            pays = formats.pays(format, node) and bool(each) == widening_pays
            yield formats.candidate(format, ImplicitGemm(format, widening=each).with_split_k(node, target), pays)


@proposes(Convolution)
def in_shared_memory(node: Convolution, target: Target) -> Iterator[Candidate]:
    """For the same on wgmma, in CUDA C++, if the weights fit in the shared memory of a few SMs.

    The cheapest by a model first. They come before Triton's, since CUDA kernels build fastest.
    """
    strides, found = [slide.stride if node.transposed else 1 for slide in node.slides], dict[str, InSharedMemory]()
    for format in _formats(node, target) if target.mma == "wgmma" and target.cuda_cpp else ():
        costs = {x: _cycles(node, InSharedMemory(format, widening=x)) for x in blocking.widenings(len(strides))}
        found[f"smem {format}"] = InSharedMemory(format, widening=blocking.least_widening(costs))
        if node.pool and not any(size % stride for size, stride in zip(node.pool, strides, strict=True)):
            factors = tuple(size // stride for size, stride in zip(node.pool, strides, strict=True))
            found[f"smem {format} pooled"] = InSharedMemory(format, widening=factors, fuses_pool=True)
    cycles = {family: _cycles(node, algorithm) for family, algorithm in found.items()}
    for family in sorted((each for each in found if cycles[each] < math.inf), key=cycles.__getitem__):
        pays = node.numel >= 64 * 64 * target.sm_count and cycles[family] < 1.6 * min(cycles.values())
        yield Candidate(family, found[family], 70, pays, group="smem")


def _cycles(node: Convolution, algorithm: InSharedMemory) -> float:
    """With the extra passes that find a scale and do a pool. Infinite if the weights do not fit on a few SMs."""
    layout, fuses_pool = algorithm.layout(node), algorithm.fuses_pool
    shares = [(joint, -(-layout.outputs // parts)) for joint in (True, fuses_pool) for parts in (1, 2, 4, 8, 16)]
    few = (x for x in shares if layout.filter_bytes(x[0], layout.outputs) <= MAX_SMS_FOR_WEIGHTS * MAX_FILTER_BYTES)
    computing = min((layout.cycles(*each) for each in few if layout.fits(*each)), default=math.inf)
    reading, writing = (each.nbytes / (node.shape[0] * node.groups * BYTES_A_CYCLE) for each in (node.a, node))
    stored = 0 if fuses_pool else writing
    return math.hypot(computing, reading + stored) + reading * is_scaled(algorithm.format) + stored * bool(node.pool)


@before_expansion
def keep_fused_pools_as_reductions(graph: Graph, algorithm_of: AlgorithmOf) -> Graph:
    chosen = {pool: algorithm_of(node) for node, pool in find_pools(graph).items()}
    return marked(
        graph, {pool: {"swept": True} for pool, x in chosen.items() if isinstance(x, ImplicitGemm) and x.fuses_pool}
    )
