"""Samples from PyTorch's op_db, compiled and compared with eager, in the layouts that it gives and in others."""

import operator
import random

import numpy
import torch
from compiling import device_for, moved
from random_graphs import Outcome, compiled, layout_fault
from torch.testing._internal import common_methods_invocations as samples_of_ops
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from kernelwright.compiler.frontend.guards import NotCapturable

vars(torch.backends.m)["__allow_nonbracketed_mutation_flag"] = True  # importing op_db freezes the flags
samples_of_ops.wrapper_set_seed = operator.call  # we seed outside the call

# These leave their result open, or read storage that a copy of a sample lacks.
OPEN = ("empty", "resize", "jiterator", "as_strided_partial", "max_unpool", "lowrank")
OPS = [op for op in samples_of_ops.op_db if not any(word in op.formatted_name for word in OPEN)]
DTYPES = [torch.float32] * 6 + [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool]
MAX_ELEMENTS = 50_000


def _relaid(tensor, rng):
    """The same values, at an offset, with the dimensions in a random order and perhaps with gaps."""
    order, step = rng.sample(range(tensor.dim()), tensor.dim()), rng.choice([1, 1, 2])
    memory = tensor.new_zeros(3 + step * tensor.numel())[3::step].view([tensor.shape[dim] for dim in order])
    return memory.permute([order.index(dim) for dim in range(tensor.dim())]).copy_(tensor)


def _run(function, tensors, trains, wide=False):
    inputs = [x.double() if wide and x.is_floating_point() else moved(x, x.device) for x in tensors]
    inputs = [each.requires_grad_(trains and each.is_floating_point()) for each in inputs]
    torch.manual_seed(0)
    with torch.set_grad_enabled(trains), numpy.errstate(all="ignore"):
        results = tree_leaves(function(*inputs))
        outputs = [each for each in results if isinstance(each, torch.Tensor)]
        used = [each for each in outputs if each.requires_grad]
        upstream = [torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x.dtype) for x in used]
        sources = [each for each in inputs if each.requires_grad]
        found = torch.autograd.grad(used, sources, upstream, materialize_grads=True) if used else ()
    return [*inputs, *outputs], list(found), [repr(x) for x in results if not isinstance(x, torch.Tensor)]


def _value_fault(ours, theirs, wide, eps):
    """Ours may differ from eager by rounding, or lie about as near to the float64 result as eager does."""
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return "" if torch.equal(ours, theirs) or torch.equal(ours, wide) else f"{ours}, not {theirs}"
    eps = max(eps, torch.finfo(theirs.dtype).eps)
    ours, theirs, wide = (
        x.detach().to(torch.complex128 if x.is_complex() else torch.float64) for x in (ours, theirs, wide)
    )
    if not theirs.numel():
        return ""
    sizes, error = (
        theirs.where(theirs.isfinite(), wide).abs().nan_to_num(0, 0),
        (theirs - wide).abs().nan_to_num(0, 0).max(),
    )
    allowed = (4 if eps > 1e-4 else 64) * eps * (sizes + sizes.mean() + 1) + 4 * error
    right = torch.zeros_like(sizes, dtype=torch.bool)
    for each in (theirs, wide):
        right |= (ours == each) | (ours.isnan() & each.isnan()) | ((ours - each).abs() <= allowed)
    return "" if right.all() else f"{ours[~right][:3].tolist()}, not {theirs[~right][:3].tolist()}"


def function_of(op, sample):
    """A sample as a function of tensors, and those tensors. None if they are unfit."""
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
    tensors = [leaves[at].detach() for at in places]
    if any(x.layout != torch.strided or x.numel() > MAX_ELEMENTS or x.is_conj() or x.is_neg() for x in tensors):
        return None
    others, call = [None if at in places else each for at, each in enumerate(leaves)], op.op

    def function(*given):
        filled = dict(zip(places, given, strict=True))
        first, args, kwargs = tree_unflatten([filled.get(at, each) for at, each in enumerate(others)], tree)
        return call(first, *args, **kwargs)

    return function, tensors


def _sample(op, rng, device):
    """A function of tensors, those tensors, and whether to take gradients. None if the op has no fit sample."""
    dtypes = [each for each in DTYPES if each in op.supported_dtypes(device.type)]
    dtype = rng.choice(dtypes) if dtypes else None
    samples = list(op.sample_inputs(device.type, dtype)) if dtypes else []
    if not samples or not (call := function_of(op, sample := rng.choice(samples))):
        return None
    function, tensors = call
    if rng.random() < 0.5 and "as_strided" not in op.name:
        tensors = [_relaid(each, rng) for each in tensors]
    trains = rng.random() < 0.2 and op.supports_autograd and dtype in (torch.float32, torch.float64)
    return function, tensors, trains, f"{op.formatted_name} {dtype} {sample.summary()}"


def run_case(seed, language):
    """Consecutive seeds go through the ops in turn."""
    rng, op = random.Random(seed), OPS[seed % len(OPS)]
    for seed_with in (random.seed, numpy.random.seed, torch.manual_seed):  # samples draw from all three
        seed_with(seed)
    if (sample := _sample(op, rng, device_for(language))) is None:
        return Outcome()
    return compared(op, *sample, language)


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def compared(op, function, tensors, trains, title, language):
    try:
        expected, gradients, plain = _run(function, tensors, trains)
    except Exception:  # eager refuses this layout, or a gradient for one of these tensors
        return Outcome()
    if any(each.layout != torch.strided for each in expected + gradients):
        return Outcome()
    try:
        with torch.set_grad_enabled(trains):
            example = [moved(x, x.device).requires_grad_(trains and x.is_floating_point()) for x in tensors]
            loaded, has_kernels = compiled(function, example, language, trains)
    except NotCapturable as reason:
        return Outcome(remark=f"{op.formatted_name} is not captured: {reason}")
    actual, our_gradients, our_plain = _run(loaded.fast, tensors, trains)
    try:
        wide, wide_gradients, _ = _run(function, tensors, trains, wide=True)
    except Exception:
        wide, wide_gradients = expected, gradients
    eps = max((torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point()), default=0)
    triples = zip(actual + our_gradients, expected + gradients, wide + wide_gradients, strict=True)
    faults = (f"tensor {at}: {fault}" for at, each in enumerate(triples) if (fault := _value_fault(*each, eps)))
    fault = f"{our_plain}, not {plain}" * (our_plain != plain) or layout_fault(actual, expected) or next(faults, "")
    strides = [each.stride() for each in tensors]
    return Outcome(has_kernels and bool(loaded.runs), fault and f"{fault}\n{title}, strides {strides}, trains {trains}")
