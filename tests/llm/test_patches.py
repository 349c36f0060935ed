"""A writer changes part of the compiler's work. The compiler, the sandbox and the referee are real."""

import json
import os
import re
import subprocess
import sys
import time

import pytest
import torch
from compiling import plan_for
from scripted_model import fenced

from kernelwright import cli, languages, tasks
from kernelwright.compiler.api import run_source
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.record import silent
from kernelwright.languages.loaders.guards import _form_of
from kernelwright.mcp_server.agent_state import AgentState
from kernelwright.search.plan_summary import summary
from kernelwright.toolchain import processes

MEDIANS = """\
import time
import torch

@torch.library.custom_op("opaque::median", mutates_args=())
def median(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)  # so that a patch wins on the busiest machine
    return x.median(-1).values

median.register_fake(lambda x: x.new_empty(len(x)))

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(3))

    def forward(self, x):
        return median({before}){after}

def get_inputs():
    return [torch.randn(rows, 3)]

rows = 200
"""
MEDIAN = '''
kernels = load_cpp("""
extern "C" void middle(const float* x, float* out, long rows) {
    for (long i = 0; i < rows; i++, x += 3) {
        float low = x[0] < x[1] ? x[0] : x[1], high = x[0] < x[1] ? x[1] : x[0], next = x[2] < high ? x[2] : high;
        out[i] = x[0] != x[0] || x[1] != x[1] || x[2] != x[2] ? __builtin_nanf("") : next < low ? low : next;
    }
}
""")

@replaces("median")
def middle(x):
    out = x.new_empty(len(x))
    kernels.middle(x, out, len(x))
    return out
'''
SCALED = """\
import torch

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.power = torch.nn.Parameter(torch.randn(8)), 2

    def forward(self, x):
        return {body}

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = Scale()

    def forward(self, x):
        return self.scale(x) + 1

def get_inputs():
    return [torch.randn(6, 8)]
"""
SQUARE = '@rewrites("Scale")\ndef forward(self, x):\n    return x * x * self.gain\n'


def started(source, budget_s=0, **options):
    agent = AgentState(tasks.task_from_source(source, "task"), Policy(baselines=("eager",), **options), None)
    agent.listed = agent.compile(budget_s, silent)
    return agent


def accepted(agent, code):
    """The module in its file, and that file's names."""
    answer = agent.submit(code, None, silent)
    assert "Accepted" in answer, answer
    names = run_source(agent.evaluator.tree[int(answer.split()[1].rstrip("."))].source)
    return names["ModelNew"]().eval(), names


@pytest.fixture(scope="module")
def squares():
    return started(SCALED.format(body="x**self.power * self.gain"))


def test_a_rewrite_runs_under_the_originals_guards(squares):
    (model, names), x = accepted(squares, SQUARE), torch.randn(6, 8)
    with torch.no_grad():
        torch.testing.assert_close(model(x), x**2 * model.scale.gain + 1)
        model.scale.power = 3  # which the rewrite never reads
        torch.testing.assert_close(model(x), x**3 * model.scale.gain + 1)
        torch.testing.assert_close(model(x[:2]), x[:2] ** 3 * model.scale.gain + 1)
    assert (names["_USAGE"].kernel_calls, names["_USAGE"].fallback_calls) == (1, 2)


MIXED = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

kernels = load_cpp('extern "C" void add_one(float* x, long n) { for (long i = 0; i < n; i++) x[i] += 1; }')

@triton.jit
def scale(x, gain, out):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + at, libdevice.pow(tl.load(x + at), 2.0) * tl.load(gain + tl.arange(0, 8)))

class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x)
        scale[(6,)](x, self.scale.gain, out)
        kernels.add_one(out, 48)
        return out
"""


def test_a_file_mixes_languages_and_its_triton_is_interpreted():
    task = tasks.task_from_source(SCALED.format(body="x**self.power * self.gain"), "task")
    agent = AgentState(task, Policy(device="cpu", baselines=("eager",)), None)
    agent.evaluator.language = languages.find("triton")  # as on a GPU
    assert "Right on the task's own inputs" in (answer := agent.check(MIXED, None, silent)), answer
    assert "declared" in agent.check(MIXED.replace("x[i] +=", "y[i] +="), None, silent)


def test_a_written_kernel_on_a_gpu_gets_no_unaligned_tensor():
    whole = torch.empty(64, device="meta")
    verified, aligned, unaligned = (_form_of(whole[at : at + 32], False) for at in (0, 4, 1))
    assert verified == aligned != unaligned


def test_a_rewrite_of_what_cannot_be_traced_gets_kernels():
    agent = started(SCALED.format(body="x * self.gain if x.numpy().sum() > self.power else -x"))
    assert not agent.evaluator.steps.steps
    branchless = SQUARE.replace("x * x * self.gain", "torch.where(x.sum() > 2, x * self.gain, -x)")
    (model, names), x = accepted(agent, branchless), torch.ones(6, 8)
    with torch.no_grad():
        torch.testing.assert_close(model(x), x * model.scale.gain + 1)
        model.scale.power = 100
        torch.testing.assert_close(model(x), 1 - x)
    assert (names["_USAGE"].kernel_calls, names["_USAGE"].fallback_calls) == (1, 1)


def test_a_rewrite_of_a_loop_over_selected_rows():
    loop = """out = torch.zeros_like(x)
        for sign in (-1, 1):
            rows = (x[:, 0].sign() == sign).nonzero()[:, 0]
            if len(rows):
                out[rows] = x[rows] * sign
        return out"""
    agent = started(SCALED.replace("return {body}", loop))
    dense = SQUARE.replace("x * x * self.gain", "torch.where(x[:, :1] > 0, x, torch.where(x[:, :1] < 0, -x, 0))")
    assert (answer := agent.check(dense, None, silent)).startswith("Right"), answer


def test_a_rewrite_keeps_to_the_sizes_that_the_originals_trace_holds_for():
    agent = started(SCALED.format(body="x * x * self.gain if x.shape[0] < 9999 else x"), dynamic=("x:0",))
    model, names = accepted(agent, SQUARE)
    with torch.no_grad():
        torch.testing.assert_close(model(x := torch.randn(77, 8)), x * x * model.scale.gain + 1)
        torch.testing.assert_close(model(x := torch.randn(9999, 8)), x + 1)
    assert (names["_USAGE"].kernel_calls, names["_USAGE"].fallback_calls) == (1, 1)


def test_one_kernel_is_replaced_with_gradients_and_dynamic_sizes():
    source = "import torch\nclass Model(torch.nn.Module):\n    def forward(self, x): return x.sin() * 3\n"
    agent = started(f"{source}def get_inputs(): return [torch.randn(6, 8)]", backward=True, dynamic=("x:0",))
    step = next(
        each for each in agent.evaluator.steps.steps if "backward" in each.signature and ": int" in each.signature
    )
    assert step.signature.startswith("`(gradient: float32[n_dim0, 8], ") and step.name in agent.listed
    patch = f"""
SEEN = []

@replaces("{step.name}")
def gradients(gradient, x, out, rows):
    SEEN[:] = [rows]
    out.copy_(gradient * 3 * x.cos())
"""
    assert "wrong answer" in agent.check(patch.replace("x.cos", "x.sin"), None, silent)
    (model, names), x = accepted(agent, patch), torch.randn(11, 8, requires_grad=True)
    model(x).sum().backward()
    torch.testing.assert_close(x.grad, 3 * x.cos())
    assert names["SEEN"] == [11] and names["_USAGE"].fallback_calls == 0
    assert re.search(rf"- {step.name} \([^)]*; yours ", agent.profile(agent.evaluator.tree.written[0].number, silent))


TRITON = """
import triton
import triton.language as tl

@triton.jit
def squared(x, gain, out):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + at, tl.load(x + at) * tl.load(x + at) * tl.load(gain + tl.arange(0, 8)) + 1)

@replaces({name!r})
def launch(x, gain, out):
    squared[(len(x),)](x, gain, out)
"""


def test_a_triton_kernel_replaces_one_in_the_interpreter(squares):
    assert squares.check(TRITON.format(name=squares.evaluator.steps.steps[0].name), None, silent).startswith("Right")


@pytest.mark.gpu
def test_on_a_gpu_a_kernel_is_replaced_and_a_rewrite_is_tuned():
    agent = started(SCALED.format(body="x**self.power * self.gain"), 5, device="cuda:0")
    [step] = agent.evaluator.steps.steps
    assert re.search(rf"- {step.name} \([\d.]+ [mun]s", agent.listed), agent.listed
    for patch in (TRITON.format(name=step.name), SQUARE):
        assert "Accepted" in (answer := agent.submit(patch, None, silent)), answer
    assert "yours " in agent.profile(2, silent)


def test_a_schedule_is_changed_and_the_stages_are_shown(squares):
    [step] = squares.evaluator.steps.steps
    shown = squares.show([step.name, "passes", "fusion", "nothing"], None, silent)
    assert all(each in shown for each in ("'serial': ", 'extern "C"', "found nothing to change", "no such stage"))
    _, names = accepted(squares, f"SCHEDULES = {{{step.name!r}: {{'serial': False, 'rows': 2}}}}")
    assert "omp parallel" in names["_library"].source and "omp parallel" not in shown


@pytest.mark.parametrize(
    ("patch", "complaint"),
    [
        ('@replaces("gone")\ndef f(): ...', "no step named 'gone'. There are: "),
        ('CHOICES = {"recompute": "much"}', "is 12 now, and cannot be 'much'"),
        (SQUARE.replace('"Scale"', '"Norm"'), "There are: Model, Scale"),
        (SQUARE.replace("x * x", "torch.tensor(x.numpy())"), ", at patch.py:3"),
        (f"{SQUARE}def _run(): ...", "has a `_run` already"),
        (SQUARE.replace("x * x", "x"), "wrong answer"),
        ('SHOW = ["program"]', "changes nothing, so it was not judged.\n\n## program"),
        (f"import os\nos._exit(3)\n{SQUARE}", "ended the compiler's process"),
    ],
)
def test_a_bad_patch_is_told_what_is_wrong(squares, patch, complaint):
    assert complaint in squares.check(patch, None, silent)


def test_a_rewrite_is_traced_inside_the_sandbox(squares, write):
    private = write("private.txt", "secret")
    for act in (f"open({str(private)!r}).read()", f"open({str(private)!r}, 'w')"):
        assert "PermissionError" in squares.check(SQUARE.replace("    return", f"    {act}\n    return"), None, silent)
    assert private.read_text() == "secret"


def test_a_signature_tells_what_a_replacement_must_not_assume():
    def parts(x):
        return x.mode(-1).indices, torch.stack([x := (x @ x.T).tanh() for _ in range(24)])

    plan = plan_for(parts, [torch.randn(30, 7)], "cpp")
    signatures = " ".join(each.signature for each in summary(plan, plan.defaults(), {}).steps)
    assert "only these are used: [1]: int64[30]." in signatures and "fills part of `" in signatures


def test_a_patch_needs_the_compilers_result():
    agent = AgentState(tasks.task_from_source(SCALED.format(body="x"), "task"), Policy(), None)
    with pytest.raises(UsageError, match="compile_task first"):
        agent.submit(SQUARE, None, silent)


def test_a_models_patch_wins_and_is_tried_in_another_module(serve, write, tmp_path):
    def optimised(name, server, trials, **parts):
        task = write(f"{name}.py", MEDIANS.format(**parts))
        line = f"optimize {task} --out {tmp_path / name} --device cpu --baselines eager --budget 600 --llm local"
        assert cli.run([*line.split(), "--llm-url", server.url, "--strategy", "refine", "--max-trials", trials]) == 0
        return json.loads((tmp_path / name / "report.json").read_text())

    server = serve(fenced(MEDIAN))
    first = optimised("first", server, "1", before="x * self.gain", after=" + 1")
    assert first["method"] == "fusion compiler, with a patch by local" and len(first["kernels"]) == 3
    assert first["llm"]["won"] and not first["left_to_pytorch"]
    second = optimised("second", server, "0", before="x.abs()", after="")
    assert second["method"] == first["method"] and second["llm"]["requests"] == 0


def test_the_skill_names_only_tools_that_exist():
    import anyio

    from kernelwright.mcp_server.server import build_server

    skill = subprocess.check_output([sys.executable, "-m", "kernelwright", "mcp", "--skill"], text=True)
    tools = anyio.run(build_server().list_tools)
    known = {name for each in tools for name in (each.name, *each.input_schema["properties"])}
    assert skill.startswith("---\nname: ") and {"check", "export"} <= set(re.findall(r"`([a-z_]+)`", skill)) <= known


def test_a_cancelled_call_ends_its_processes_and_the_server_goes_on(write):
    import anyio
    from mcp import Client, StdioServerParameters

    command = StdioServerParameters(command=sys.executable, args=["-m", "kernelwright", "mcp"], env=dict(os.environ))
    task = write("task.py", SCALED.format(body="x"))
    hangs = "import ctypes, time\nctypes.CDLL(None).prctl(15, b'hanging')\ntime.sleep(3600)\nModelNew = Model"

    def is_hanging():
        return any(name(pid) == "hanging\n" for pid in processes.descendants(os.getpid()))

    def name(pid):
        try:
            with open(f"/proc/{pid}/comm") as file:
                return file.read()
        except OSError:
            return ""

    async def until(condition):
        deadline = time.monotonic() + 100  # which is less than the candidate's own time-out
        while not condition():
            assert time.monotonic() < deadline
            await anyio.sleep(0.05)

    async def session():
        async with Client(command) as client:
            opened = await client.call_tool("describe_task", {"path": str(task), "device": "cpu"})
            on = {"task_id": opened.content[0].text.split()[1]}
            async with anyio.create_task_group() as calls:
                calls.start_soon(client.call_tool, "submit", on | {"code": hangs})
                await until(is_hanging)
                calls.cancel_scope.cancel()
            await until(lambda: not is_hanging())
            checked = await client.call_tool("check", on | {"code": "class ModelNew(Model): ..."})
            assert checked.content[0].text.startswith("Right on the task's own inputs")

    anyio.run(session)
