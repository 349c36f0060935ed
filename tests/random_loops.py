"""Compares random loops over time with eager: `python tests/random_loops.py COUNT [LANGUAGE [FIRST_SEED]]`."""

import linecache
import random
import sys

import torch
from compiling import check, device_for, moved, plan_for

from kernelwright.compiler.ir.loops import Loop

VECTORS = [
    "{v} * 0.5 + {v}.sin()",
    "({v} * {v}).tanh()",
    "torch.where({v} > 0.1, {v}, -{v}) * 0.7",
    "{v}.softmax(-1) + {v}.mean(-1, keepdim=True) / 2",
    "{v} - {v}.amax(0).tanh()",
    "({m} * {v}[:, :, None]).mean(1).tanh()",
    "torch.bmm({m}, {v}[..., None])[..., 0].sin()",
    "({v} @ w).tanh()",
    "{v}.reshape(-1).cos().view({v}.shape)",
    "{v}.contiguous()",
    "{v}.roll(1, 1)",
    "{v} / (t + 2)",
    "{v}.half().float()",
    "{v}",
]
MATRICES = ["{m} * 0.5 + {v}[:, None] * {v}[..., None].tanh()", "({m} @ w).sin()", "{m}.mT", "{m} * {v}[:, None].cos()"]
STATEMENTS = [
    *["a = {V}", "b = {V}", "m = {M}", "u = {V}", "out[:, t] = {V}"] * 3,
    "a, b = b, {V}",
    "a += ({V}) * 0.1",
    "b.mul_(0.5)",
    "u = out[:, t - 1]",
    "u.mul_(0.9)",
    "out[:, t] += {V}",
    "out[:, t, 0] = 1",
    "x[:, t] = {V}",
    "m[:, 0] = {V}",
    "if t == 0: a = {V}",
    "if t + 1 < steps: b = {V}",
]
WALKS = ["range(steps)", "range(steps)", "range(1, steps)", "range(steps - 1, -1, -1)", "range(0, steps, 2)"]
ENDS = ["a.add_(1)", "u.zero_()", "out *= 2", "x += 1", *["pass"] * 8]


def program(draw):
    def filled(text):
        parts = {"v": ["a", "a", "b", "u", "x[:, t]", "y[:, t]"], "m": ["m"], "V": VECTORS, "M": MATRICES}
        while (at := text.find("{")) >= 0:
            choice = draw.choice(parts[text[at + 1]][: None if draw.random() < 0.3 else 8])
            text = text[:at] + choice + text[at + 3 :]
        return text

    body = ["u = x[:, t]", *draw.choices(STATEMENTS, k=draw.randint(1, 4))]
    body.insert(draw.randint(1, len(body)), "kept.append({V})" if (appends := draw.random() < 0.5) else "pass")
    results = [*draw.sample(["a", "b", "m", "u", "out"], 2), *["torch.stack(kept, 1)"] * appends]
    lines = [
        "def function(x, y, a, w):",
        "    steps, kept, out, m = x.shape[1], [], y * 1, a[:, None] * w",
        f"    b = {draw.choice(['a * 2', 'a * 2', 'a', 'y[:, 0]'])}",
        f"    for t in {draw.choice(WALKS)}:",
        *(f"        {filled(each)}" for each in body),
        f"    {draw.choice(ENDS)}",
        f"    return {', '.join(results)}",
    ]
    return "\n".join(lines) + "\n"


def run_case(seed, language):
    """Whether the loop was traced once. Only then is it run."""
    source, file = program(draw := random.Random(seed)), f"<loop {seed}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), space := {"torch": torch, "__name__": "loop"})
    batch, steps, width = (
        draw.choice([2, 5]),
        draw.choice([17, 67]) * (2 if ", 2):" in source else 1),
        draw.choice([3, 8, 20]),
    )
    torch.manual_seed(seed)
    shapes = (batch, steps, width), (batch, steps, width), (batch, width), (width, width)
    args = [torch.randn(shape) / width**0.5 for shape in shapes]
    try:
        plan = plan_for(space["function"], moved(args, device_for(language)), language)
        if is_once := any(isinstance(each, Loop) for each in plan.regions[0].graph.nodes()) or bool(plan.regions[1:]):
            check(space["function"], *args, language=language, plan=plan, slack=2000 if "half" in source else 200)
    except Exception as error:
        error.add_note(source)
        raise
    return is_once


if __name__ == "__main__":
    count, language, first = [*sys.argv[1:], *["cpp", 0][len(sys.argv) - 2 :]]
    for seed in range(int(first), int(first) + int(count)):
        try:
            print(seed, "traced once" if run_case(seed, language) else "unrolled", flush=True)
        except Exception as error:
            print(seed, "FAILED", repr(error)[:400], *error.__notes__, sep="\n", flush=True)
