"""What a person reads in a result: names, headings, constants, loops over layers, and lines that fit."""

import ast
import itertools
import random
import re

import pytest
import torch
from compiling import LANGUAGES, check, load, plan_for
from torch import nn

from kernelwright.compiler.codegen.layout import WIDTH, constant, with_constants, wrapped
from kernelwright.compiler.emit.loops import rolled
from kernelwright.compiler.ir.names import Names


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Stack(nn.Module):
    def __init__(self, depth, keeps=False):
        super().__init__()
        self.layers, self.keeps = nn.ModuleList(GatedBlock() for _ in range(depth)), keeps

    def forward(self, x):
        states = [x := layer(x) for layer in self.layers]
        return states if self.keeps else x


def rotate_half(x):
    return torch.cat([-x[:, 32:], x[:, :32]], 1)


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_kernel_has_the_users_name_line_and_shapes(language):
    plan = check(rotate_half, torch.randn(20, 64), language=language)
    (built,) = plan.render(plan.defaults()).values()
    first, second, *_ = (text := built.rendered.source).splitlines()
    assert first.endswith(f"neg, cat, from test_generated_code.py:{rotate_half.__code__.co_firstlineno + 1}")
    assert second.endswith(" x=float32[20,64] -> out=float32[20,64]")
    assert "rotate_half_kernel(" in text and re.search(r"\bSTRIDE0\b.* = 64\b", text) and "* STRIDE0" in text


def test_arguments_are_named_by_role_and_kernels_by_module():
    plan = plan_for(Stack(2), (torch.randn(16, 32),), "cpp")
    name, key = next((name, key) for key, name in plan.names.items() if "relu" in name)
    assert name == "gated_block_linear_relu_kernel"
    assert re.findall(r"(\w+)_ptr[,)]", plan.render(plan.defaults())[key].rendered.source)[:4] == [
        "a",
        "b",
        "up_bias",
        "out",
    ]


def test_a_file_name_stays_inside_its_comment():
    space = {}
    exec(compile("def f(x): return x.sin() + 1", 'a"""\n*/ b\\', "exec"), space)
    assert "from _b_:1" in load(check(space["f"], torch.randn(9), language="cpp"), space["f"]).source


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_repeated_layer_is_written_once(language, keeps):
    x = torch.randn(16, 32)
    plans = [check(Stack(layers, keeps), x, language=language, slack=8) for layers in (9, 18)]
    short, long = (plan.source("", plan.render(plan.defaults())).partition("---- Forward")[2] for plan in plans)
    assert short.count("_kernel(") + short.count("aten.") == long.count("_kernel(") + long.count("aten.")
    assert max(map(len, long.splitlines())) <= WIDTH


def random_program(rng):
    """Trips of one body over earlier values, a little spoilt. Each value is freed after its last use, or returned."""
    body = [
        [rng.choice(["back", "back", "back", "fixed", "given"]) for _ in range(2)] for _ in range(rng.randint(2, 5))
    ]
    back = [[rng.randint(1, len(body) + (rng.random() < 0.1)) for _ in each] for each in body]
    inputs, made, steps = ["x", "y"], ["x", "y"] * 3, []
    for _, (at, kinds) in itertools.product(range(rng.randint(3, 9)), enumerate(body)):
        reads = []
        for kind, distance in zip(kinds, back[at], strict=True):
            inputs += [f"w{len(inputs)}"] * (kind == "given")
            reads.append({"back": made[-distance], "fixed": "x", "given": inputs[-1]}[kind])
        reads[0] = rng.choice(made) if rng.random() < 0.02 else reads[0]
        made.append(f"v{len(made)}")
        steps.append((made[-1], at, reads))
    results = [made[-1], *rng.choice([[], made[6 :: len(body)], made[-3:-1]])]
    last = {name: at for at, (value, _, reads) in enumerate(steps) for name in (value, *reads)}
    lines = []
    for at, (value, op, reads) in enumerate(steps):
        dying = [name for name in last if last[name] == at and name not in (*inputs, *results)]
        lines += [f"{value} = op({op}, {', '.join(reads)})", *[f"del {', '.join(dying)}"] * bool(dying)]
    return inputs, [*lines, f"return ({', '.join(results)},)"], {*inputs, *made}


def observed(inputs, lines):
    """Each call, with the values that were alive at it; and the result."""
    calls, alive = [], set()

    class Value:
        def __init__(self, name):
            self.name = name
            alive.add(name)

        def __del__(self):
            alive.remove(self.name)

    def op(number, *reads):
        calls.append((number, [each.name for each in reads], frozenset(alive)))
        return Value(len(calls))

    head = f"def run(*operands):\n    {', '.join(inputs)} = operands\n"
    exec(head + "".join(f"    {line}\n" for line in lines), space := {"op": op})
    return calls, [each.name for each in space["run"](*map(Value, inputs))]


def test_a_loop_makes_the_same_calls_and_frees_at_the_same_points():
    loops = 0
    for seed in range(600):
        inputs, lines, variables = random_program(random.Random(seed))
        places = {name: ("operands", at) for at, name in enumerate(inputs)} if seed % 2 else {}
        short = rolled(lines, variables, Names(variables), places)
        loops += short != lines
        assert observed(inputs, short) == observed(inputs, lines), seed
    assert loops > 150


def test_wrapping_changes_no_meaning():
    rng = random.Random(0)
    atoms = [
        "name",
        "a // b",
        "'a, b'",
        '"(, "',
        repr("it's # (" * 3),
        repr("word " * 40),
        repr("x" * 130),
        "x if y else z",
    ]

    def expression(depth):
        if not depth:
            return rng.choice(atoms)
        parts = [expression(rng.randrange(depth)) for _ in range(rng.randint(1, 5))]
        return rng.choice(["f({})", "[{}]", "g(0) + h({})", "{{'key': ({})}}"]).format(", ".join(parts))

    for _ in range(300):
        line = f"a, b = {expression(3)}, {expression(1)}  # so, (it ends"
        assert ast.dump(ast.parse(wrapped(line))) == ast.dump(ast.parse(line))


def test_constants_take_no_name_that_is_in_use():
    text = f"def f(N):\n    return N + {constant('n', 3)} * {constant('n', 4)}"
    exec(with_constants(text, is_python=True), space := {})
    assert space["f"](1) == 13
