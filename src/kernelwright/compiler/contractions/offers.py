"""Which methods are worth measuring for a product."""

import math
from dataclasses import replace

import torch

from kernelwright.compiler.contractions import blocking, winograd
from kernelwright.compiler.contractions.computed import can_compute_operand, suits_runs
from kernelwright.compiler.contractions.halo_offers import halo_methods
from kernelwright.compiler.contractions.methods import Hardware, Method, padded_channels, padded_depth
from kernelwright.compiler.contractions.nodes import Attention, Convolution, Matmul, Product
from kernelwright.compiler.contractions.prepared import panel_for
from kernelwright.compiler.dtypes import HALVES
from kernelwright.compiler.graph import Input

LEAST_PIECE = 256
MAX_DIRECT_TERMS = 1024
MAX_DIRECT_CHANNELS = 2
SCALING_PAYS = 2e9
"""Multiplications from which fp16's speed can make up for the extra pass that finds its scale."""
MAX_STREAMED_PARTNER = 1024
"""Rows or columns on the smaller side, beyond which packing the larger one costs too little to be worth saving."""
MAX_STRIP_FLOATS = 100_000
MAX_PATCH_SPAN = 80
FEW_PRODUCTS = 4
UNPREPARED = ("library", "packed", "winograd", "onednn", "channels_last")
THIN = 4
"""A matmul with no more rows, columns or depth than this is bound by memory."""


def methods_for(node: Product, hardware: Hardware) -> dict[str, Method]:
    """By family. The first is the one to use when nothing is measured."""
    if isinstance(node, Attention):
        name = "packed" if hardware.vectors else _tensor_core_methods(node)[0]
        return {name: Method(name)}
    found = {"library": Method()}
    is_thin = _is_thin(node)
    if is_thin:
        direct = {"direct": Method("direct")}
        few_taps = isinstance(node, Convolution) and node.multiplications <= 64 * node.numel
        found = direct | found if few_taps else found | direct
    if isinstance(node, Convolution) and len(node.slides) > 1 and node.dtype != torch.float64:
        found["channels_last"] = Method("channels_last")
    if hardware.vectors and node.dtype == torch.float32 and (not is_thin or _fills_lanes(node, hardware)):
        found["packed"] = Method("packed")
        if isinstance(node, Convolution) and winograd.suits(node):
            found["winograd"] = Method("winograd", (2, 2))
        if isinstance(node, Matmul) and node.left.shape[0] == 1 and torch.backends.mkldnn.is_available():
            found["onednn"] = Method("onednn")
        if node.fixed:
            prepared = _prepared(node, found, hardware)
            found = prepared | found if _columns(node) >= hardware.lanes else found | prepared
    if hardware.vectors and node.dtype == torch.float32 and isinstance(node, Convolution) and _can_slide(node):
        sliding = {"sliding": Method("sliding")}
        found = found | sliding if "prepared" in found and _fills_lanes(node, hardware) else sliding | found
    if hardware.vectors and isinstance(node, Convolution) and node.fixed and _suits_lanes(node, hardware):
        across = {"across": Method("across")}
        lies_in_planes = isinstance(node.left, Input) and (node.left.strides or ())[1] != 1
        found = found | across if lies_in_planes else across | found
    if hardware.halos and node.dtype in hardware.tiled_types and isinstance(node, Convolution):
        found |= _depthwise_in_cuda(node, hardware)
    one_channel = isinstance(node, Convolution) and node.inputs_per_group == node.outputs_per_group == 1
    if hardware.tensor_cores and not one_channel and not (is_thin and isinstance(node, Matmul)):
        found |= _on_tensor_cores(node, hardware)
    return found | _never_stored(node, hardware) if isinstance(node, Matmul) else found


def _depthwise_in_cuda(node: Convolution, hardware: Hardware) -> dict[str, Method]:
    suits = {"sliding": _suits_patches(node), "across": _suits_lanes(node, hardware) and node.numel < 2**31}
    return {name: Method(name) for name in suits if suits[name]}


def _fills_lanes(node: Product, hardware: Hardware) -> bool:
    """A convolution from few channels to many."""
    return isinstance(node, Convolution) and node.outputs_per_group >= 2 * hardware.lanes


def _columns(node: Product) -> int:
    return node.outputs_per_group if isinstance(node, Convolution) else node.right.shape[1]


def _prepared(node: Product, others: dict[str, Method], hardware: Hardware) -> dict[str, Method]:
    found = {"prepared": Method("packed", panel=panel_for(_columns(node), hardware.lanes))}
    if "winograd" in others:
        found["prepared winograd"] = replace(others["winograd"], panel=winograd.PANEL)
    if "winograd" in others and isinstance(node, Convolution) and winograd.suits(node, 4):
        found["prepared winograd wide"] = Method("winograd", (4, 4), panel=winograd.PANEL)
    window = node.pool if isinstance(node, Convolution) else ()
    for family, method in found.items():
        if window and method.name == "winograd" and not any(method.widening[0] % each for each in window):
            found[family] = replace(method, pools=True)
    return found


def _never_stored(node: Matmul, hardware: Hardware) -> dict[str, Method]:
    """Methods that keep the result, or an operand, out of memory."""
    if node.dtype not in hardware.tiled_types:
        return {}
    name = "packed" if hardware.vectors else _tensor_core_methods(node)[-1]
    if node.reduced and node.left.shape[2] > THIN:
        return {"reduced": Method(name, tile=node.run or (64 if hardware.vectors else 128))}
    if can_compute_operand(node) and not (hardware.vectors and _is_thin(node)):
        method = Method(name.replace("tf32", "split"), computes=True)
        if hardware.halos and suits_runs(node):
            return {"runs": replace(method, in_runs=True)}
        if hardware.prunes and method.is_scaled and _is_thin(node):
            return {}
        return {"computed": method if hardware.vectors else _in_pieces(node, method, hardware)}
    if node.rescaled and not _is_thin(node):
        return {"computed": _in_pieces(node, Method(name, computes=True), hardware)}
    return {}


def one_of_each_kind(methods: dict[str, Method], hardware: Hardware) -> dict[str, Method]:
    """For a model with many products, where each family costs many builds."""
    kept: dict[str, Method] = {}
    if next(iter(methods)) == "prepared":  # which does what these do, without packing on each call
        methods = {family: each for family, each in methods.items() if family not in UNPREPARED}
    if {"across", "sliding"} <= methods.keys() and hardware.halos:
        # It suits the channels-last tensors of such a model. `direct` would build slowly, inside what follows it.
        methods = {"across": methods["across"]} | {name: each for name, each in methods.items() if name != "direct"}
    for family, method in methods.items():
        kind = "halo" if method.halo else "rounded" if method.name in ("half", "tf32") else family
        kept[kind] = kept.get(kind, method) if method.halo else method
    return kept


def _on_tensor_cores(node: Product, hardware: Hardware) -> dict[str, Method]:
    """CUDA kernels build fastest, so they come first."""
    if not (names := _tensor_core_methods(node)):
        return {}
    found = halo_methods(node, names, hardware) if isinstance(node, Convolution) else {}
    if hardware.prunes and names[1:]:
        names = names[node.multiplications < SCALING_PAYS : 1 + (node.multiplications < 16 * SCALING_PAYS)]
    found |= {name: _in_pieces(node, Method(name), hardware) for name in names}
    if isinstance(node, Convolution):
        return found | _widened(node, names, hardware)
    (_, rows, depth), columns = node.left.shape, node.right.shape[1]
    if "split" in names and depth % 16 == 0 and min(rows, columns) <= MAX_STREAMED_PARTNER:
        found["split streamed"] = replace(found["split"], streams=True)
    return found


def _widened(node: Convolution, names: list[str], hardware: Hardware) -> dict[str, Method]:
    costs = {each: blocking.traffic(node, each) for each in blocking.widenings(len(node.slides))}
    widening = blocking.least_widening(costs)
    if max(widening) == 1 or (hardware.prunes and node.multiplications < SCALING_PAYS / 8):
        return {}
    suffix = "" if hardware.prunes else " widened"
    return {name + suffix: _in_pieces(node, Method(name, widening), hardware) for name in names}


def _allows_tf32(node: Product) -> bool:
    """What PyTorch's flags permit its own kernels."""
    flags = torch.backends.cudnn.conv if isinstance(node, Convolution) else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return bool(flags.fp32_precision == "tf32")


def _tensor_core_methods(node: Product) -> list[str]:
    if node.dtype == torch.float32:
        return ["half", "tf32"] if _allows_tf32(node) else ["split"] * (not isinstance(node, Convolution))
    return ["plain"] * (node.dtype in HALVES)


def _can_slide(node: Convolution) -> bool:
    padded_row = node.left.shape[-1] + 2 * abs(node.slides[-1].padding)
    height = math.prod(
        s.dilation * size + 8 * s.stride for s, size in zip(node.slides[:-1], node.filter_shape, strict=False)
    )
    is_simple = node.inputs_per_group == 1 and not node.transposed and len(node.slides) <= 2
    return is_simple and node.shape[-1] >= 4 and height <= 80 and height * padded_row <= MAX_STRIP_FLOATS


def _suits_lanes(node: Convolution, hardware: Hardware) -> bool:
    """Depthwise, with a vector of channels or more."""
    is_depthwise = node.inputs_per_group == node.outputs_per_group == 1 and not node.transposed
    spans = [7 * s.stride + (size - 1) * s.dilation + 1 for s, size in zip(node.slides, node.filter_shape, strict=True)]
    fits = len(spans) <= 2 and node.filter_shape[-1] <= hardware.lanes and spans[-1] <= MAX_PATCH_SPAN
    return is_depthwise and node.groups >= hardware.lanes and fits


def _suits_patches(node: Convolution) -> bool:
    """A line of a thread's inputs must fit in its registers."""
    spans = [7 * s.stride + (size - 1) * s.dilation + 1 for s, size in zip(node.slides, node.filter_shape, strict=True)]
    return _can_slide(node) and max(spans) <= MAX_PATCH_SPAN and max(s.stride for s in node.slides) <= 2


def _is_thin(node: Product) -> bool:
    if isinstance(node, Convolution):
        few_channels = min(node.inputs_per_group, node.outputs_per_group) <= MAX_DIRECT_CHANNELS
        return few_channels and not node.transposed and node.multiplications <= MAX_DIRECT_TERMS * node.numel
    return min(*node.left.shape[1:], node.right.shape[1]) <= THIN


def _in_pieces(node: Product, method: Method, hardware: Hardware) -> Method:
    if isinstance(node, Convolution):
        dims = blocking.block(node, method.widening)
        batch, rows = node.groups, node.shape[0] * math.prod(each.blocks for each in dims)
        columns = node.outputs_per_group * math.prod(each.size for each in dims)
        depth = padded_channels(node, method) * math.prod(each.taps for each in dims)
    else:
        (batch, rows, depth), columns = node.left.shape, node.right.shape[1]
        depth = padded_depth(depth, method)
    tiles = batch * -(-rows // blocking.TILE) * -(-columns // blocking.TILE)
    most = min(hardware.processors // tiles, depth // LEAST_PIECE)
    pieces = max((count for count in range(2, most + 1) if depth % (16 * count) == 0), default=1)
    return replace(method, pieces=pieces) if pieces > 3 or depth > 2048 else method
