"""Random programs with ragged sizes and branches. The rules run on real tensors, beside plain PyTorch.

python tests/random_ragged.py 2000
"""

import linecache
import random
import sys
import types
from collections import Counter

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelwright.compiler.frontend.capture.ragged.tracing import Run, following_data
from kernelwright.compiler.frontend.capture.reads import Reads
from kernelwright.compiler.frontend.capture.results import Selected
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.ir.graph import Graph

ROWS, COUNT, WIDTH = 90, 11, 4
# Each gives `a`, of ragged rows; `p`, where in `x` those came from; and a weight `v`.
HEADS = """
for i in range(COUNT): s, e = starts[i].item(), int(starts[i + 1]); p = slice(s, e); a, v = x[s:e], w[i]
for i, (s, e) in enumerate(zip(starts.tolist(), starts.tolist()[1:])): p = slice(s, e); a, v = x[p], w[0]
for i, n in enumerate(starts.diff().tolist()): p = slice(at, at + n); at += n; a, v = x[p], w[i]
for i, e in enumerate(starts[1:]): p = slice(at, e); a, v = x[at:e], w[-1 - i]; at = e
for i in range(COUNT): p = ids == i; a, v = x[p], w[i]
for i in range(1, COUNT, 2): p = torch.where(ids == i)[0]; a, v = x.index_select(0, p), w[i - 1]
for i in ids.unique(): p = ids == i; a, v = x[p], w[i]
for i, v in enumerate(w): p = x[:, 0] > i / 8; a = x[p]
for i in range(COUNT): p = torch.arange(starts[i], starts[i + 1]); a, v = x[p], w[ids[i]]
for i in [0]: p = ids > 3; a, v = x[p], w[1]
for i in [2]: p = slice(starts[2], starts[9]); a, v = x[p], w[2]
"""
GUARDS = """
pass
if len(a) == 0: continue
if a.shape[0] < 3 or i == 4: continue
if not (a > 0).any(): continue
"""
STEPS = """
a = a @ v
a = F.linear(a, v, v[0]).tanh()
a = a - a.mean(0)
a = a * len(a) ** 2 / 7
a = a.softmax(0) + a.log_softmax(-1)
a = a.cumsum(0).flip(1) + a.roll(1, 1).sort(1).values
a = (a @ a.T).softmax(-1) @ a
a = torch.tril(a @ a.t()) @ a.sin()
a = F.scaled_dot_product_attention(a[None], a[None], a[None].cos(), is_causal=len(a) > 8)[0]
a = F.scaled_dot_product_attention(a[None], v[None], v[None])[0]
a = a + torch.arange(a.size(0))[:, None]
a = torch.cat([a[:, 2:], a[:, :2] * 2], dim=1)
a = a.view(-1, 2, 2).transpose(1, 2).reshape(len(a), 4)
a = F.layer_norm(a, (4,), v[1], v[2])
a = a.clone(); a *= 2; a += v[0]
a = a * 3 if a.sum() > 0.01 else a.exp()
a = a + a[a[:, 1] > 0].sum(0)
a = a / (a.norm() + 1) + a.abs().amax(0)
a = a + a[-1] * a[0]
a = a.masked_fill(a < 0, 0.5).log() + a.logsumexp(0, keepdim=True)
a = a + (a[1:] - a[:-1]).square().sum(0)
a = a + torch.cat([v, a, a[:, [1, 0, 3, 2]]]).softmax(0)[4:].sum(0)
a = torch.einsum("nd,md->dm", a, a.cos()).sum(1)[None] + a
a = a @ (a.T @ a) / 9
a = a + a.max(0).values - a.argmin(0) + a.var()
a = a.gather(1, a.argmax(1, keepdim=True)) + a.topk(2).values.sum(1, keepdim=True) + a
a = a + a.flatten()[-3:].sum() + a.new_ones(len(a), 1)
a = a * min(len(a), 5) + float(a.sum().item() > 0.01) + len(a) // 3 % 2
a = torch.stack([a, -a.abs()], 1).amin(1) + F.normalize(a, dim=0)
"""
ENDS = """
out[p] = a
out[p] += a
out[p, 1:3] = a[:, :2]
each[i] = a.sum(0)
each[i, 0] = len(a)
each[ids[i]] += a.sum(0)
total = total + a.square().sum()
total += a.sum().item(); count += len(a)
parts.append(a)
parts.append(a.sum(0, keepdim=True))
out.index_add_(0, torch.arange(ROWS)[p] // 2, a)
out[torch.arange(ROWS)[p]] = a
"""
PROGRAM = """
def program(x, w, starts, ids):
    out, each, total, count, at = x * 0.5, x[:COUNT] * 2, 0.0, 0, 0
    parts = []
    {head}:
{body}
    return out, each, x * total + count, torch.cat(parts) if parts else None
"""


def written(seed):
    rng = random.Random(seed)
    heads, guards, steps, ends = (each.strip().splitlines() for each in (HEADS, GUARDS, STEPS, ENDS))
    head, _, first = rng.choice(heads).partition(": ")
    lines = [first, rng.choice(guards), *rng.sample(steps, rng.randint(0, 2)), rng.choice(ends)]
    if rng.random() < 0.3:
        lines[-1:] = [f"if a.sum() > 0.01: {lines[-1]}"]
    source = PROGRAM.format(head=head, body="\n".join(f"        {line}" for line in lines))
    file = f"random_ragged_{seed}.py"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    space = {"__name__": "program", "torch": torch, "F": torch.nn.functional, "ROWS": ROWS, "COUNT": COUNT}
    exec(compile(source, file, "exec"), space)
    return space["program"], source


def drawn(seed):
    torch.manual_seed(seed)
    sizes = torch.randint(seed % 3, 12, (COUNT,)) * (torch.rand(COUNT) < 0.8 + seed % 3)
    starts = torch.cat([sizes.new_zeros(1), sizes.cumsum(0).clamp(max=ROWS)])
    x, w = torch.randn(ROWS, WIDTH).double(), torch.randn(COUNT, WIDTH, WIDTH).double()
    return (
        x.requires_grad_(seed % 2 == 0),
        w.requires_grad_(seed % 2 == 0),
        starts,
        torch.randint(0, COUNT - seed % 3, (ROWS,)),
    )


def by_rules(program, args):
    """None if it would run the original."""

    def capture(*_):
        with (run := Run(list(args))):
            result, flags = run(program, args, {}, Reads()), []
        result = tree_map_only(Selected, lambda x: eval(f"rows[valid]{x.layout}", dict(vars(x))), result)
        run.checks(tree_leaves(result), lambda flag: flags.append(flag) or "")
        is_used = run.trace is not None and all(flags)
        return types.SimpleNamespace(result=result if is_used else None, traced=fx.Graph(), graph=Graph(args[0].device))

    def catching(*call):
        try:
            return capture(*call)
        except Exception as error:
            raise NotCapturable(str(error)) from error

    try:
        return following_data(catching, None, None, args[0].device, "").result
    except NotCapturable:
        return None


def with_gradients(result, args):
    tensors = [each for each in tree_leaves(result) if each is not None]
    loss = sum(each.asinh().sum() for each in tensors)
    return tensors, torch.autograd.grad(loss, args[:2], allow_unused=True) if loss.requires_grad else ()


def compare(seed):
    """Raises AssertionError on a wrong result. Else says what became of the case."""
    (program, source), args = written(seed), drawn(seed)
    try:
        expected = with_gradients(program(*args), args)
    except (IndexError, RuntimeError):
        assert by_rules(program, args) is None, f"seed {seed} should raise:{source}"
        return "raises"
    if (result := by_rules(program, args)) is None:
        return "original"
    torch.testing.assert_close(
        with_gradients(result, args),
        expected,
        equal_nan=True,
        rtol=1e-6,
        atol=1e-6,
        msg=lambda text: f"seed {seed}: {text}{source}",
    )
    return "equal"


if __name__ == "__main__":
    print(Counter(map(compare, range(int(sys.argv[1])))))
