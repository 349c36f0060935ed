"""Random loops that data ends, and branches, compiled with gradients and compared with eager.

python tests/random_data_loops.py 100
"""

import linecache
import random
import sys
import warnings
from collections import Counter

import torch
from compiler.guarded import optimised

from kernelwright.compiler.api import NotCapturable

HEADS = """
while x.abs().max() > 0.3:
for i in range(12):
for i in range(3):
for i in range(int(x.abs().max() * 2)):
while n < 9 and y.sum() < 9:
"""
STEPS = """
y = (w @ y).tanh() + x
x = x * v.sigmoid()
x, y = y * 0.5, x
y = y + x.abs().sqrt() * 0.9**n
z = (x * v).softmax(0)
y, z = z.sin(), y * 0.5
y = y + z * w[n % 4]
total += x.square().sum()
seen[n % 4] = y.sum()
y = y.detach() + x
y = y + 0.1 * x.sum().item()
if x.abs().max() < 0.5: break
if y[0] > 1: break
if x[1] > 0: y = y + x[1].sqrt()
if x[2] > 0: total += v.sum()
if n % 2: seen[n % 4] += z[0]
if y[1] < 0: n += 1; x = x * 0.8; continue
y = y * v if x[0] > 0 else -y
z = v if y[2] > 0 else z
loss = loss + y.sum()
kept.append(y * v)
if x[3] > 0: kept.append(x)
"""
ENDS = """
return y * 2
return x + y, total + 1
return z * 2, seen * y
return torch.stack(kept).sum(0) * len(kept), x * loss
return kept[-1] * 2, z + 1
return y.log() if y.min() > 0 else total * x
"""
PROGRAM = """
def program(x, w, v):
    y, z, seen, total, n = {first}, torch.ones_like(x), torch.zeros_like(x), torch.zeros_like(x[0]), 0
    loss, kept = 0, [x * 2]
    {head}
{body}
        x, n = x * 0.6, n + 1
    {end}
"""


def written(seed):
    rng = random.Random(seed)
    heads, steps, ends = (each.strip().splitlines() for each in (HEADS, STEPS, ENDS))
    head, lines = rng.choice(heads), rng.sample(steps, rng.randint(2, 5))
    if head.startswith("for") and not any("break" in each for each in lines):
        lines.insert(rng.randint(0, len(lines)), "if x.abs().max() < 0.5: break")
    body, first = "\n".join(f"        {line}" for line in lines), rng.choice(["x.cos()", "torch.ones_like(x)"])
    source, file = PROGRAM.format(first=first, head=head, body=body, end=rng.choice(ends)), f"random_data_{seed}.py"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), space := {"__name__": "program", "torch": torch})
    return space["program"], source


def drawn(seed, scale):
    x, w, v = torch.randn(4).double() * scale, torch.randn(4, 4).double() / 2, torch.randn(4).double()
    return x.requires_grad_(seed % 4 > 0), w.requires_grad_(), v.requires_grad_()


def with_gradients(program, args):
    """Those of all results together, and of each alone."""
    results = program(*args)
    results = results if isinstance(results, tuple) else (results,)
    losses, trained = [each.asinh().sum() for each in results], [each for each in args if each.requires_grad]
    return results, [
        torch.autograd.grad(loss, trained, allow_unused=True, retain_graph=True)
        if loss.requires_grad
        else [None] * len(trained)
        for loss in (sum(losses), *losses)
    ]


def compare(seed):
    """Raises AssertionError on a wrong result. Else says what became of the case."""
    (program, source), _ = written(seed), torch.manual_seed(seed)
    try:
        result = optimised(program, *drawn(seed, 1), backward=True)
    except NotCapturable as reason:
        return str(reason).rpartition(", and ")[2]
    for scale in (0.1, 0.5, 1, 3, 10):
        args = drawn(seed, scale)
        with warnings.catch_warnings(action="ignore"):
            ours, theirs = (with_gradients(each, args) for each in (result.fast, program))
        message = f"seed {seed} at {scale}:{source}{{}}".format
        torch.testing.assert_close(ours, theirs, equal_nan=True, msg=message)
    return "equal" if type(result.fast).forward.__globals__["_USAGE"].kernel_calls else "original"


if __name__ == "__main__":
    print(Counter(map(compare, range(int(sys.argv[1])))))
