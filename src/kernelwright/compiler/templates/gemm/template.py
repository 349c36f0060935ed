"""When each kind of GEMM applies."""

from collections.abc import Iterator

import torch

from kernelwright.compiler.ir.contractions import THIN, Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.tiling import OperandFormat, is_scaled
from kernelwright.compiler.passes.operands import can_compute_operand, sides
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Candidate, proposes
from kernelwright.compiler.templates.gemm import cpp_generator, cuda_dequantise, formats, prepacking, triton_generator  # noqa: F401
from kernelwright.compiler.templates.gemm.algorithm import TiledMatmul
from kernelwright.compiler.templates.gemm.prologue import WithPrologue
from kernelwright.compiler.templates.gemm.reduction_epilogue import WithReductionEpilogue
from kernelwright.compiler.templates.gemm.tiler import padded_k, split_k_for

MAX_STREAMED_PARTNER = 1024
"""Rows or columns on the smaller side, beyond which packing the larger one costs too little to be worth saving."""
MAX_DEQUANTISED_PARTNER = 32


@proposes(Matmul)
def on_cpu(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For fp32 on a CPU, with every side over four."""
    if target.is_cpu and node.dtype == torch.float32 and not node.is_thin:
        yield Candidate("packed", TiledMatmul(), 30)
        if node.has_constant_b:
            yield prepacking.candidate(
                TiledMatmul(panel=prepacking.panel_for(node.b.shape[1], target.vector_lanes)), node.b.shape[1], target
            )


@proposes(Matmul)
def on_tensor_cores(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For fp32, fp16 and bf16 on tensor cores, with every side over four."""
    (_, rows, k), columns = node.a.shape, node.b.shape[1]
    for format in formats.tensor_core_formats(node) if target.mma and not node.is_thin else ():
        yield formats.candidate(format, TiledMatmul(format, _split_k(node, target)), formats.pays(format, node))
        if format == "fp16x3" and k % 16 == 0 and min(rows, columns) <= MAX_STREAMED_PARTNER:
            yield Candidate("fp16x3 streamed", TiledMatmul(format, _split_k(node, target), streams=True), 85)


@proposes(Matmul)
def never_stored(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For a result that is only reduced, or an operand that is computed from much smaller tensors."""
    if node.dtype not in target.tiled_dtypes:
        return
    format: OperandFormat = "plain" if target.is_cpu else formats.tensor_core_formats(node)[-1]
    if node.reduced and node.a.shape[2] > THIN:
        tile = node.run or (64 if target.is_cpu else 128)
        yield Candidate("reduction", WithReductionEpilogue(format, tile=tile), 90)
    elif (can_compute := can_compute_operand(node)) and target.cuda_cpp and _suits_dequantising(node):
        yield Candidate("dequantise", WithPrologue(dequantises=True), 90)
    elif (can_compute and not target.is_cpu) or ((can_compute or node.rescaled) and not node.is_thin):
        format = "fp16x3" if format == "tf32" else format
        algorithm, pays = WithPrologue(format, _split_k(node, target)), not (is_scaled(format) and node.is_thin)
        yield Candidate("prologue", algorithm, 90, pays, changes_fusion=True)


def _suits_dequantising(node: Matmul) -> bool:
    large, small, _ = sides(node)
    fits = large.shape[1] >= 16 and small.shape[1] <= MAX_DEQUANTISED_PARTNER and large.shape[2] % 32 == 0
    return fits and node.dtype in HALVES


def _split_k(node: Matmul, target: Target) -> int:
    batch, rows, columns = node.flat_shape
    return split_k_for(batch, rows, columns, padded_k(node.a.shape[2], target), target)
