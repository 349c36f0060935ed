"""Random graphs of ops, compiled and compared with eager: values, dtypes, strides, aliasing, errors and gradients."""

import math
import random
import re
from dataclasses import dataclass

import numpy
import torch
import torch.nn.functional as F
from compiling import GPU, backend_for, device_for, load, moved

from kernelwright.compiler.frontend.arguments import describe_arguments
from kernelwright.compiler.frontend.capture.parts import capture_forms
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan
from kernelwright.tasks.pickling import FunctionModule

# In these, a, b and c are tensors, d and e are dimensions of a, k is a small count, and s is a number.
VIEWS = """a.transpose(d, e) | a.movedim(d, e) | a.unsqueeze(d) | a.squeeze() | a.flatten() | a.reshape(-1, k)
a.narrow(d, 1, k) | a.select(d, -1) | a[..., 1:] | a[::2] | a[..., ::k] | a.expand(k, *a.shape)
a.diagonal(k - 2, d, e) | a.unfold(d, 2, k) | a.split([1, a.shape[d] - 1, 0], d)[k - 1] | a.chunk(2, d)[-1]
a.unbind(d)[0] | a.detach() | a.contiguous() | a.to(a.dtype) | a.view_as(a) | F.dropout(a, 0.5, False) | a.mT
a.float() | a.double() | a.long() | a.contiguous(memory_format=torch.channels_last) | a.type_as(b)
torch.einsum('...ij->...ji', a) | a.ravel()"""
RESTRIDED = "(a * 1).as_strided((2, k), (k, 2)) | a.clone().as_strided((k, 2), (1, 1), 1) | a.as_strided((2,), (1,))"
MOVES = """a.clone() | a.flip(d) | a.roll(k, d) | a.repeat(2, *[1] * a.dim()) | torch.cat([a, b], d)
torch.stack([a, b], d) | F.pad(a, (k, -1), value=s) | F.pad(a, (1, 1), mode='reflect')
F.pad(a, (k, 0), mode='replicate') | a.tril(k - 2) | a.triu() | a.clone().fill_diagonal_(s)
torch.where(a > b, a, c) | a.masked_fill(b > 0, s) | torch.full_like(a, s) | torch.zeros_like(a)
a.index_select(d, b.long().flatten()[:3]) | a.gather(d, b.long()) | a[b.long()] | a.diag_embed()
F.embedding(b.long(), a) | F.one_hot(a.long(), 4) | a.scatter(d, b.long().narrow(d, 0, 1), s)
a.repeat_interleave(2, d) | F.interpolate(a, scale_factor=2) | F.pixel_shuffle(a, 2) | a.rot90(1, (d, e))
a.take_along_dim(a.argmax(d, True), d)"""
EXACT = """a + b | a - b | a * b | a / b | -a | a * s | a + s | s - a | 1 / a | a.abs() | a * 1 | a + 0 | a.square()
a.floor() | a.ceil() | a.round() | a.trunc() | a.sign() | a // b | a // 2 | a % 3 | torch.copysign(a, b.nan_to_num())
torch.div(a, b, rounding_mode='trunc') | a < b | a == b | a >= s | a.isnan() | a.isfinite() | a.bool()
a.nan_to_num() | a & b | a ^ b | ~a | a << k | a >> k | a.logical_or(b) | a.argmax(d) | a.argmin() | a.any(d)
a.all() | a.count_nonzero(d) | F.threshold(a, 0.5, s) | F.leaky_relu(a, 0.25) | torch.heaviside(a, b)
torch.bucketize(a, torch.arange(3).to(a))"""
# PyTorch's own loops disagree on the sign of a zero that these give.
UNSIGNED = """a.relu() | a.clamp(-1, s) | torch.maximum(a, b) | torch.fmin(a, b) | torch.fmax(a, b) | a.amax(d)
a.amin((d, e)) | a.max(d).values | F.max_pool2d(a, 2) | F.max_pool1d(a, 2, 1, 1) | F.hardtanh(a)
a.sort(dim=d, stable=True).values | a.frac() | F.hardshrink(a) | F.softshrink(a)"""
ROUNDED = """a.exp() | a.exp2() | a.expm1() | a.log() | a.log2() | a.log10() | a.log1p() | a.sin() | a.cos()
a.tan() | a.tanh() | a.sinh() | a.asinh() | a.atan() | a.erf() | a.sigmoid() | a.rsqrt() | a.sqrt() | 2**a | a**3
a.abs() ** b | torch.atan2(a, b) | torch.xlogy(a, b) | torch.hypot(a, b) | F.silu(a) | F.elu(a) | F.softplus(a)
F.logsigmoid(a)"""
# The error of these is in proportion to their largest operand.
SUMMED = """a.sum(d) | a.sum() | a.mean((d, e), keepdim=True) | a.cumsum(d) | a.prod(d) | a.var(d) | a.norm(dim=d)
a @ b | a @ a.mT | F.linear(a, b) | a.softmax(d) | a.log_softmax(d) | a.logsumexp(d) | F.layer_norm(a, a.shape[-1:])
F.gelu(a.clamp(max=50)) | F.avg_pool2d(a, 2, 1) | F.conv2d(a, b.nan_to_num(0, 0, 0), padding=1) | F.conv1d(a, b)
F.mse_loss(a, b.expand_as(a)) | torch.lerp(a, b, 0.25)
F.binary_cross_entropy(a.sigmoid(), b.expand_as(a), reduction='none') | F.cross_entropy(a, b.long()[..., 0])
F.mish(a) | torch.addcmul(a, b, c) | torch.logaddexp(a, b) | F.normalize(a, dim=d) | F.group_norm(a, 1) | F.glu(a, d)"""
IN_PLACE = """a.add_(b) | a.mul_(2) | a.neg_() | a.copy_(b) | a.zero_() | a.masked_fill_(b > 0, s)
a.fill_diagonal_(s) | a.select(d, 0).fill_(s) | a.narrow(d, 1, 1).sub_(1) | a.diagonal(0, d, e).mul_(3) | a.tril_()
a.transpose(d, e).abs_() | a.floor_divide_(b) | a.copysign_(b.nan_to_num()) | a.__setitem__(b > 0, s) or a
a.__setitem__(-1, b) or a | a.triu_(1)"""
# Ties and repeated positions have one right answer in these, on a GPU too.
ORDERED = """a.argsort(dim=d, stable=True) | a.sort(dim=d, descending=True, stable=True).indices | a.cummax(d).indices
a.scatter(d, b.argsort(dim=d, stable=True), c) | a.scatter(d, b.long(), s) | a.index_fill(d, b.long().flatten(), s)
a.index_copy(d, a.argsort(dim=d, stable=True).movedim(d, -1)[(0,) * (a.dim() - 1)], b) | a.take(b.long())
a.masked_scatter(b > 0, c) | a.float().clamp(-9, 9).nan_to_num().to(torch.float8_e4m3fn).float() | a.frexp().exponent
a.float().to(torch.float8_e5m2).flip(d).double() | torch.histc(a.float(), 4, -2, 2) | torch.diagonal_copy(a, 0, d, e)"""
SELECTED = """a.contiguous().median(d).values | a.nanmedian() | a.kthvalue(k, d).values | a.cummin(d).values
a.scatter_reduce(d, b.long(), c, 'amax') | a.scatter_reduce(d, b.long(), c, 'amin', include_self=False)
F.adaptive_max_pool2d(a, (2, 3)) | a.topk(k, d).values"""  # eager's median misreads a stride of 0
SCATTERED = """a.scatter_add(d, b.long(), c) | a.index_add(d, b.long().flatten()[:2], c.narrow(d, 0, 2)) | a.trace()
a.index_put((b.long(),), c, accumulate=True) | a.scatter_reduce(d, b.long(), c, 'mean') | F.adaptive_avg_pool2d(a, 3)"""
WRITTEN = """a.scatter_(d, b.long(), s) | a.index_fill_(d, b.long().flatten()[:2], s) | a.__setitem__(b.long(), s) or a
a.select(d, 0).index_fill_(0, b.long().flatten()[:2], s) | a.view(-1).index_fill_(0, b.long().flatten()[:2], s)
a.scatter_(d, b.argsort(dim=d, stable=True), c)"""
FIRST_WITH_SCATTERS = 1_000_000
"""Seeds from here on also draw from those four, each of which is judged as one of the earlier tables is."""
LIKE = {ORDERED: MOVES, SELECTED: UNSIGNED, SCATTERED: SUMMED, WRITTEN: IN_PLACE}
WEIGHTS = {VIEWS: 5, RESTRIDED: 0.4, MOVES: 3, EXACT: 4, UNSIGNED: 1.5, ROUNDED: 3, SUMMED: 3, IN_PLACE: 1.5}
SPECIALS = [0.0, -0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 8.0, 1024.0, 100.0, -3.0]
DTYPES = [torch.float32] * 6 + [torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool]
MAX_ELEMENTS, DRAWS, DISTURBED_RUNS = 4000, 3, 4


@dataclass
class Outcome:
    ran_kernels: bool = False
    fault: str = ""
    """Empty unless it disagrees with eager."""
    remark: str = ""


@dataclass
class Argument:
    shape: list
    strides: list
    dtype: torch.dtype

    @classmethod
    def random(cls, rng, sizes, dtype):
        shape = [
            1 if rng.random() < 0.1 else size for size in sizes[rng.randrange(len(sizes)) * (rng.random() < 0.3) :]
        ]
        order, strides, step = list(range(len(shape))), [0] * len(shape), rng.choice([1, 1, 1, 1, 2])
        if rng.random() < 0.5:
            rng.shuffle(order)
        for dim in reversed(order):
            strides[dim], step = step, step * shape[dim] + (rng.random() < 0.1)
        if rng.random() < 0.05:
            strides[0] = 0
        return cls(shape, strides, dtype)

    def draw(self, seed, kind):
        """Kind 0 is a valid index or probability. Kind 1 has zeros and exact powers, and 2 has inf and NaN too."""
        generator, offset = torch.Generator().manual_seed(seed), seed % 7 * kind
        count = offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        memory = torch.rand(count, generator=generator, dtype=torch.float64)
        if not self.dtype.is_floating_point:
            memory = (memory * 9 - 3).floor() if kind else memory.round()
        elif kind:
            specials = torch.tensor(SPECIALS + [math.inf, -math.inf, math.nan] * (kind == 2))
            picks = torch.randint(len(specials) * 4, (count,), generator=generator)
            memory = torch.where(picks < len(specials), specials[picks % len(specials)], memory * 6 - 3)
        memory = memory.to(self.dtype) if self.dtype.is_floating_point else memory.long().to(self.dtype)
        return memory.as_strided(self.shape, self.strides, offset)


class Graph:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.seed, self.trains = seed, rng.random() < 0.25
        sizes = [rng.choice([2, 3, 4, 4, 5, 8, 17]) for _ in range(rng.choice([1, 2, 2, 3, 3, 4]))]
        sizes = [min(size, 5) for size in sizes] if math.prod(sizes) > 600 else sizes
        dtypes = [torch.float32 if self.trains else rng.choice(DTYPES)]
        dtypes += [rng.choice([dtypes[0], rng.choice(DTYPES)]) for _ in range(rng.randint(0, 2))]
        self.arguments = [Argument.random(rng, sizes, dtype) for dtype in dtypes]
        self.names = [f"x{at}" for at in range(len(dtypes))]
        self.steps = []
        wanted, values = rng.randint(2, 9), self.values()
        for _ in range(20 * wanted):
            if len(self.steps) < wanted:
                self.steps.append(self.random_step(values))
                try:
                    values = self.values()
                except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError):
                    self.steps.pop()
        read = re.findall(r"\bv\d+", " ".join(text for text, _ in self.steps))
        # Tracing drops an op that nothing reads, and so the error that it might raise.
        self.outputs = [name for name in values if rng.random() < 0.2 or (name[0] == "v" and name not in read)]
        self.outputs = self.outputs or self.names

    def random_step(self, values):
        rng, names = self.rng, list(values)
        weights = WEIGHTS | dict.fromkeys(LIKE if self.seed >= FIRST_WITH_SCATTERS else (), 6)
        (table,) = rng.choices(list(weights), weights.values())
        fields = {key: rng.choice(names[-2:] if rng.random() < 0.5 else names) for key in "abc"}
        rank = max(values[fields["a"]].dim(), 1)
        fields |= {"d": rng.randrange(-rank, rank), "e": rng.randrange(rank), "k": rng.randint(1, 3)}
        fields["s"] = rng.choice([0, -0.0, 1, 2, 0.5, -1.5])
        template = rng.choice(re.split(r" \| |\n", table))
        return re.sub(r"\b[abcdeks]\b", lambda match: str(fields[match[0]]), template), LIKE.get(table, table)

    def inputs(self, kind):
        inputs = [each.draw(self.seed * 16 + at * 4 + kind, kind) for at, each in enumerate(self.arguments)]
        return [each.requires_grad_(self.trains and each.is_floating_point()) for each in inputs]

    def values(self):
        """Raises if the last step is not valid in eager, or if PyTorch leaves its effect open."""
        values = dict(zip(self.names, self.inputs(0), strict=True))
        for at, (text, table) in enumerate(self.steps):
            operands = [values[name] for name in re.findall(r"\b[xv]\d+", text)]
            if table is IN_PLACE:
                target, *others = operands
                assert all(_storage(each) != _storage(target) for each in others)
                sharers = [each for each in values.values() if _storage(each) == _storage(target)]
                assert not any(0 in each.stride() for each in sharers) and not _overlaps(target)
                assert not (self.trains and any(each.is_leaf for each in sharers))
            assert table is not RESTRIDED or (operands[0].numel() >= 8 and _is_dense(operands[0]))
            values[f"v{at}"] = value = eval(text, {"torch": torch, "F": F, **values})
            assert value.numel() <= MAX_ELEMENTS and (value.numel() or "split" in text)
        if tracked := [each.sum() for each in values.values() if each.requires_grad]:
            sum(tracked).backward()
        return values

    def source(self, disturbed=False):
        lines, outputs = [f"def function({', '.join(self.names)}):"], list(self.outputs)
        for at, (text, table) in enumerate(self.steps):
            table = ROUNDED if GPU and " / " in text else table  # there a quotient may be two units off
            if disturbed and table in (UNSIGNED, ROUNDED, SUMMED):
                operands = re.findall(r"\b[xv]\d+", text) if table is SUMMED else []
                text = f"disturb({text}, {table is not UNSIGNED}, {table is not ROUNDED}, [{', '.join(operands)}])"
            if overwritten := re.match(r"(v\d+).*\.(zero|fill|copy)_\(", text):  # or nothing would have read it
                lines.append(f"    old{at} = {overwritten[1]}.clone()")
                outputs.append(f"old{at}")
            lines.append(f"    v{at} = {text}")
        return "\n".join([*lines, f"    return {', '.join(outputs)},"])

    def function(self, disturb=None):
        exec(self.source(bool(disturb)), scope := {"torch": torch, "F": F, "disturb": disturb})
        return scope["function"]

    def run(self, function, kind, device):
        """The inputs as they are left, the outputs, and the gradients from some of those."""
        inputs = self.inputs(kind)
        inputs = [x.requires_grad_(like.requires_grad) for x, like in zip(moved(inputs, device), inputs, strict=True)]
        with torch.set_grad_enabled(self.trains), numpy.errstate(all="ignore"):
            outputs = function(*inputs)
            used = [each for each in outputs if each.requires_grad][kind % 2 :: 1 + kind % 2]
            upstream = [torch.arange(x.numel(), device=device).cos().view(x.shape).to(x.dtype) for x in used]
            sources = [each for each in inputs if each.requires_grad]
            gradients = torch.autograd.grad(used, sources, upstream, allow_unused=True) if used else ()
        return [*inputs, *outputs], gradients


def _storage(tensor):
    return tensor.untyped_storage()._cdata


def _is_dense(tensor):
    return tensor.permute(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))).is_contiguous()


def _overlaps(tensor):
    reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return len(torch.arange(max(reach, 0)).as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel()


def _disturber(seed):
    """Changes a result by as much as another correct implementation might."""
    generator = torch.Generator().manual_seed(seed)

    def disturb(x, rounds, is_unsigned, operands):
        if not x.is_floating_point() or not x.numel():
            return x
        data, noise = x.data, torch.rand(x.shape, generator=generator, dtype=x.dtype).to(x.device) + 1
        noise = noise * ((-1) ** seed if seed < 2 else torch.randint(2, x.shape, generator=generator).to(x) * 2 - 1)
        sizes = [each.detach().double().nan_to_num(0, 0, 0).abs().max() for each in operands if each.numel()]
        scale = data.abs().nan_to_num(0, 0, 0) + max(sizes, default=0)
        if rounds:
            data.copy_(torch.where(scale == 0, data, data + noise * scale * 2 * torch.finfo(x.dtype).eps))
        if is_unsigned:
            data.copy_(torch.where(data == 0, torch.zeros_like(data).copysign(noise), data))
        return x

    return disturb


def layout_fault(ours, theirs):
    """Of two lists of tensors: a difference in shape, dtype, strides, or in which of them share what memory."""

    def describe(tensors, at):
        x = tensors[at]
        first = (
            next(at for at, each in enumerate(tensors) if each.numel() and _storage(each) == _storage(x))
            if x.numel()
            else at
        )
        return {
            "shape": x.shape,
            "dtype": x.dtype,
            "requires_grad": x.requires_grad,
            "strides": [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()],
            "memory": (first, x.storage_offset() - tensors[first].storage_offset()),
        }

    for at in range(len(theirs)):
        got, wanted = describe(ours, at), describe(theirs, at)
        if key := next((key for key in wanted if got[key] != wanted[key]), None):
            return f"tensor {at} has {key} {got[key]}, not {wanted[key]}"
    return ""


def value_fault(ours, theirs, disturbed, is_gradient=False):
    """An element is judged by how far the disturbed runs moved it."""
    if theirs is None or ours is None:
        return "" if ours is theirs else "only one is None"
    eps = torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0
    ours, theirs, *disturbed = (each.detach().cpu().double() for each in (ours, theirs, *disturbed))
    disturbed = torch.stack([theirs, *disturbed])
    same = (disturbed == theirs) | (disturbed.isnan() & theirs.isnan())
    spread = torch.where(same, 0, (disturbed - theirs).abs().nan_to_num(math.inf, math.inf)).amax(0)
    allowed = 16 * spread + 4 * eps * theirs.abs().nan_to_num(0, 0) + 1e-36
    if is_gradient and theirs.numel():
        allowed += 1e-4 * (1 + theirs.abs().nan_to_num(0, 0).max())
        allowed = torch.where(theirs.isfinite(), allowed, math.inf)  # the order of a chain rule's factors is open
    right = (ours == theirs) | (ours.isnan() & theirs.isnan()) | ((ours - theirs).abs() <= allowed) | allowed.isinf()
    if not is_gradient:
        is_signed = (theirs == 0) & (ours == 0) & (same & (disturbed.signbit() == theirs.signbit())).all(0)
        right &= ~is_signed | (ours.signbit() == theirs.signbit())
    return "" if right.all() else f"{ours[~right][:3].tolist()}, not {theirs[~right][:3].tolist()}"


def compiled(function, inputs, language, trains=False):
    """The loaded result, and whether it has kernels. Raises NotCapturable."""
    forms = [describe_arguments(tuple(inputs), {})]
    regions = capture_forms(FunctionModule(function), forms, device_for(language), trains)
    plan = Plan(regions, Choices(), backend_for(language))
    return load(plan, function), bool(plan.kernels)


def _fault(graph, fast, kind, device):
    try:
        expected, gradients = graph.run(graph.function(), kind, device)
    except (RuntimeError, IndexError) as error:
        if device.type == "cpu":  # a GPU's failed assertion ends the process
            try:
                graph.run(fast, kind, device)
            except Exception:
                return ""
            return f"no error, where eager raises {error}"
        return ""
    actual, our_gradients = graph.run(fast, kind, device)
    if fault := layout_fault(actual, expected):
        return fault
    try:
        runs = [graph.run(graph.function(_disturber(seed)), kind, device) for seed in range(DISTURBED_RUNS)]
    except (RuntimeError, IndexError):  # a rounding error decides whether it is valid
        return ""
    for part, pairs in enumerate([zip(actual, expected, strict=True), zip(our_gradients, gradients, strict=True)]):
        for at, (ours, theirs) in enumerate(pairs):
            if fault := value_fault(ours, theirs, [run[part][at] for run in runs], is_gradient=bool(part)):
                return f"{'gradient' if part else 'tensor'} {at}: {fault}"
    return ""


def _is_valid(graph, kind):
    try:
        for disturb in (None, *map(_disturber, range(DISTURBED_RUNS))):
            graph.run(graph.function(disturb), kind, torch.device("cpu"))
    except (RuntimeError, IndexError):
        return False
    return True


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def run_case(seed, language):
    """One graph, compiled once and called on several inputs. Tensors are counted from the first input."""
    graph, device = Graph(seed), device_for(language)
    example = [x.requires_grad_(graph.trains and x.is_floating_point()) for x in moved(graph.inputs(0), device)]
    try:
        with torch.set_grad_enabled(graph.trains):
            loaded, has_kernels = compiled(graph.function(), example, language, graph.trains)
    except NotCapturable as reason:
        return Outcome(remark=f"not captured: {reason}")
    for kind in range(2 if graph.trains else DRAWS):
        if (device.type == "cpu" or _is_valid(graph, kind)) and (fault := _fault(graph, loaded.fast, kind, device)):
            return Outcome(has_kernels, f"on draw {kind}, {fault}\n{graph.source()}\n{graph.arguments}")
    return Outcome(has_kernels and bool(loaded.runs))
