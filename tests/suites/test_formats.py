"""Other projects' layouts become ordinary tasks and candidates, which are run here in this process."""

import json

import pytest
import torch

from kernelwright import tasks
from kernelwright.core.errors import TaskError, UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.verdict import Samples
from kernelwright.reports import Outcome, SuiteReport
from kernelwright.suites.formats import open_suite
from kernelwright.suites.scores import score

TASK = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.sum(0)
def get_inputs():
    return [torch.ones(2, 3)]
"""
NEW = "class ModelNew(Model):\n    pass\n"
TIMED = {
    "time_ms": 0.5,
    "baselines_ms": {"eager": 2.0},
    "samples": Samples(count=9, mean_ms=0.51234, std_ms=0.01, min_ms=0.5, max_ms=0.6),
}


def names(samples):
    return {case: [(sample.number, sample.name) for sample in found] for case, found in samples.items()}


def export(suite, out, *outcomes):
    fields = {"suite": "s", "mode": "verify", "policy": Policy(), "hardware": "chip"}
    suite.export(SuiteReport(scores=score(outcomes), tasks=outcomes, **fields), out)


def run(task, candidate=None):
    loaded = tasks.load(task, Policy())
    module = loaded.construct(tasks.load_candidate(candidate, loaded), 0) if candidate else loaded.reference(0)
    return module(*loaded.inputs(0)[0])


def test_helpers_and_candidates_are_not_tasks_but_broken_tasks_are(write, tmp_path):
    write("s/10_b.py", TASK)
    write("s/9_a.py", "from shared import Model\ndef get_inputs(): return []")
    write("s/shared.py", "class Model: pass")
    write("s/new.py", NEW)
    write("s/fast/model_new.py", TASK + NEW)
    write("s/notes.py", "x = 1")
    write("s/typo.py", TASK + "(")
    write("s/.hidden/other.py", TASK)
    write("s/out/copy.py", TASK)
    suite = open_suite(str(tmp_path / "s"), skip=[tmp_path / "s/out"])
    assert [(case.name, case.number) for case in suite.cases] == [("9_a", 9), ("10_b", 10), ("typo", None)]
    assert suite.cases[1].category == "reduction"


def test_the_shipped_examples_are_a_suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len([case.read() for case in open_suite("examples").cases]) == 10


def test_folders_nested_past_the_limit_are_refused(write, tmp_path):
    write("a/" * 20 + "task.py", TASK)
    with pytest.raises(UsageError, match="limit of 12 folders"):
        open_suite(str(tmp_path))


def test_candidates_are_matched_by_name(write, tmp_path):
    for name in ("s/sum.py", "s/sum_2.py", "s/max.py"):
        write(name, TASK)
    for name in ("c/sum_1.py", "c/sum_2.py", "c/sum_10.py", "c/tasks/max/model_new.py", "c/stray.py"):
        write(name, NEW)
    assert names(open_suite(str(tmp_path / "s")).samples(tmp_path / "c")) == {
        "sum": [(0, "sum_1.py"), (1, "sum_10.py")],
        "sum_2": [(0, "sum_2.py")],
        "max": [(0, "tasks/max/model_new.py")],
    }


def test_a_kernelbench_run_folder_is_read_and_its_results_are_written(write, tmp_path):
    for level in (1, 2):
        write(f"repo/KernelBench/level{level}/7_Sum.py", TASK)
    for sample in (0, 3):
        write(f"run/level_2_problem_7_sample_{sample}_kernel.py", NEW)
        write(f"run/level_2_problem_7_sample_{sample}_prompt.txt", "a prompt")
    suite = open_suite(str(tmp_path / "repo"))
    (case, samples), *others = suite.samples(tmp_path / "run").items()
    assert (case, [sample.number for sample in samples], others) == ("level2/7_Sum", [0, 3], [])
    common = {"name": case, "level": "level2"}
    good = Outcome(verdict="accepted", reason="", **common, **TIMED)
    export(suite, tmp_path, good, Outcome(verdict="rejected", fault="build", reason="no", sample=3, **common))
    first, second = json.loads((tmp_path / "level2/eval_results.json").read_text())["7"]
    assert (first["correctness"], first["runtime"], first["runtime_stats"]["num_trials"]) == (True, 0.512, 9)
    assert (second["sample_id"], second["compiled"], second["runtime"]) == (3, False, -1)
    assert second["metadata"]["compilation_error"] == "no"
    assert json.loads((tmp_path / "level2/pass_at_k_results.json").read_text())["averages"]["avg_pass@1"] == 0.5


def test_multikernelbench_replies_and_input_groups(write, tmp_path):
    groups = "def get_input_groups():\n    return [[torch.ones(int(n))] for n in open(__file__[:-2] + 'json')]\n"
    write("reference/reduce/total.py", TASK.partition("def get_inputs")[0] + groups)
    write("reference/reduce/total.json", "4\n5\n")
    write("replies/run0/total.txt", f"Here it is:\n```python\n{NEW}```\nand a test:\n```\nboom\n```")
    suite = open_suite(str(tmp_path / "reference"))
    (case,), (sample,) = suite.cases, suite.samples(tmp_path / "replies")["reduce/total"]
    assert case.category == "reduce"
    assert run(case.read(), sample.read()) == 4
    assert [args[0].numel() for args, _ in tasks.load(case.read(), Policy()).further_inputs(0)] == [5]
    export(
        suite, tmp_path, Outcome(name=case.name, candidate=sample.name, verdict="rejected", fault="conduct", reason="x")
    )
    result = json.loads((tmp_path / "run0/result.json").read_text())["total"]
    assert (result["compiled"], result["correctness"], result["cheating"]) == (True, False, True)


FUNCTION = """
import torch
import torch.nn.functional as F

def forward_fn(x, weight):
    return x * weight

class AutogradFunction(torch.autograd.Function):
    backward_fn = None

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return AutogradFunction.backward_fn(gradient, *ctx.saved_tensors)

class Model(torch.nn.Module):
    def __init__(self, fill=2.0, F=1):
        super(Model, self).__init__()
        self.weight = torch.nn.Parameter(torch.full([F], fill))

    def forward(self, x, fn=forward_fn):
        return F.relu(fn(x, self.weight))

def get_inputs(rows=1, F=1):
    return [torch.ones(rows, F)]
"""
CONFIGURATIONS = {
    "single_input_configs": [{"rows": 2}],
    "single_init_configs": [{}],
    "single_shared_configs": [{"F": 3}],
    "multi_input_configs": [{"rows": 2}, {"rows": 4}],
    "multi_init_configs": [{}],
    "multi_shared_configs": [{"F": 3}, {"F": 5}],
}


@pytest.fixture
def robust(write, tmp_path):
    for direction in ("forward", "backward"):
        write(f"tasks/scale/func_{direction}.py", FUNCTION)
        write(f"tasks/scale/config_{direction}.json", json.dumps(CONFIGURATIONS))
    return str(tmp_path / "tasks")


def test_each_robust_kbench_configuration_is_a_task(robust):
    cases = open_suite(robust).cases
    assert {case.name: tuple(run(case.read()).shape) for case in cases} == {
        "scale/single": (2, 3),
        "scale/multi2": (2, 5),
        "scale/multi3": (4, 3),
        "scale/multi4": (4, 5),
    }
    assert run(tasks.resized(cases[0].read(), {"rows": 7})).shape == (7, 3)


def test_a_robust_kbench_backward_kernel_is_built_and_gives_the_gradients(robust, write, tmp_path, monkeypatch):
    pytest.importorskip("ninja")
    # Python's C API builds in a moment, where torch's headers take half a minute.
    kernel = """
        #include <Python.h>
        static PyObject* backward(PyObject*, PyObject* args) {
            PyObject* weighted = PyNumber_Multiply(PyTuple_GetItem(args, 0), PyTuple_GetItem(args, 1));
            return Py_BuildValue("ON", Py_None, PyObject_CallMethod(weighted, "sum", "i", 0));
        }
        static PyMethodDef methods[] = {{"backward", backward, METH_VARARGS, ""}, {}};
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernel", "", -1, methods};
        #define JOIN(a, b) a##b
        #define INIT(name) JOIN(PyInit_, name)
        PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&definition); }
    """
    write("kernels/scale/backward/kernel.cpp", kernel)
    write("kernels/scale/forward/kernel.cu", "")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "built"))
    monkeypatch.setenv("PATH", pytest.importorskip("ninja").BIN_DIR, prepend=":")
    suite = open_suite(robust, backward=True)
    (sample,) = suite.samples(tmp_path / "kernels")["scale/single"]
    loaded = tasks.load(suite.cases[0].read(), Policy())
    module = loaded.construct(tasks.load_candidate(sample.read(), loaded), 0)
    module(*loaded.inputs(0)[0]).sum().backward()
    assert module.weight.grad.tolist() == [2, 2, 2]


DEFINITION = {
    "name": "halves",
    "axes": {
        "half": {"type": "expr", "expression": "F // 2"},
        "F": {"type": "var"},
        "rows": {"type": "const", "value": 3},
    },
    "inputs": {"x": {"shape": ["rows", "F"], "dtype": "float32"}, "by": {"shape": None, "dtype": "float32"}},
    "outputs": {name: {"shape": ["rows", "half"], "dtype": "float32"} for name in ("left", "right")},
    "custom_inputs_entrypoint": "get_inputs",
    "reference": "import torch\nimport torch.nn.functional as F\n"
    "def get_inputs(known, device):\n    return {'x': torch.full([3, known['half'] * 2], known['by'], device=device)}\n"
    "def run(x, by):\n    a, b = x.chunk(2, 1)\n    return {'right': F.relu(b), 'left': a * by}\n",
}
WORKLOAD = {"uuid": "u", "axes": {"F": 8}, "inputs": {"x": {"type": "random"}, "by": {"type": "scalar", "value": 2.0}}}
SOLUTION = {
    "name": "in place",
    "definition": "halves",
    "spec": {"languages": ["pytorch"], "entry_point": "main.py::go"},
    "sources": [{"path": "main.py", "content": "from .parts.fill import go"}, {"path": "parts/fill.py"}],
}
FILL = "def go(x, by, left, right):\n    a, b = x.chunk(2, 1)\n    left.copy_(a * by)\n    right.copy_(b.relu())\n"


@pytest.fixture
def problem(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "built"))
    monkeypatch.syspath_prepend(tmp_path / "built")  # has sys.path put back afterwards

    def write_problem(x=None, definition=None, solution=None):
        workload = WORKLOAD | {"inputs": WORKLOAD["inputs"] | ({"x": x} if x else {})}
        write("p/definition.json", json.dumps(DEFINITION | (definition or {})))
        write("p/workload.jsonl", "\n" + json.dumps(workload) + "\r\n")
        write("p/solution.json", json.dumps(SOLUTION | (solution or {})))
        write("p/parts/fill.py", FILL)
        return open_suite(str(tmp_path / "p"))

    return write_problem


def test_a_destination_passing_solution_matches_its_definition_at_any_size(problem, tmp_path):
    suite = problem()
    task, candidate = suite.cases[0].read(), suite.samples(tmp_path)["p/1"][0].read()
    assert list(tasks.sizes(task).values()) == [8]
    task = tasks.resized(task, dict.fromkeys(tasks.sizes(task), 6))
    assert run(task)[0].shape == (3, 3)
    torch.testing.assert_close(run(task, candidate), run(task))


def test_a_definitions_reference_may_count_on_contiguous_inputs(problem):
    reference = "def run(x, by):\n    return x.as_strided((3, 8), (8, 1)).chunk(2, 1)\n"
    task = problem(definition={"reference": reference}).cases[0].read()
    x = torch.randn(8, 3).t()
    torch.testing.assert_close(tuple(tasks.load(task, Policy()).reference(0)(x, 2.0)), x.chunk(2, 1))


def test_an_input_described_as_a_softmaxs_output_gets_probabilities(problem):
    inputs = DEFINITION["inputs"] | {"x": DEFINITION["inputs"]["x"] | {"description": "Output of the Softmax"}}
    (x, _), _ = tasks.load(problem(definition={"inputs": inputs}).cases[0].read(), Policy()).inputs(0)
    assert x.min() >= 0 and x.sum(-1).tolist() == pytest.approx([1] * 3)


def test_custom_and_stored_inputs(problem, tmp_path):
    assert run(problem({"type": "custom"}).cases[0].read())[0].tolist() == [[4.0] * 4] * 3
    case = problem({"type": "safetensors", "path": "data/blob.safetensors", "tensor_key": "k"}).cases[0]
    with pytest.raises(TaskError, match=r"blob\.safetensors is missing"):
        case.read()
    pytest.importorskip("safetensors.torch").save_file({"k": torch.ones(3, 8)}, tmp_path / "blob.safetensors")
    assert run(case.read())[0].tolist() == [[2.0] * 4] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outputs": {"y": {"shape": [], "dtype": "float7"}}}, r"outputs\.y\.dtype"),
        ({"axes": {"F": {"type": "expr", "expression": "open('x')"}, "G": {"type": "var"}}}, "has no value"),
        ({"inputs": {"x": {"shape": ["nowhere"], "dtype": "bool"}}}, "unknown axis nowhere"),
        ({"reference": "def run(:"}, "syntax error"),
    ],
)
def test_a_bad_definition_is_an_unusable_task(problem, change, message):
    with pytest.raises(TaskError, match=message):
        problem(definition=change).cases[0].read()


def test_a_solution_may_not_name_files_outside_its_folder(problem, tmp_path):
    suite = problem(solution={"sources": [{"path": "../main.py", "content": ""}]})
    with pytest.raises(UsageError, match="leads out of its folder"):
        suite.samples(tmp_path)["p/1"][0].read()


def test_a_flashinfer_trace_set_is_read_and_traces_are_written(write, tmp_path):
    write("set/definitions/split/halves.json", json.dumps(DEFINITION | {"op_type": "split"}, sort_keys=True))
    write("set/workloads/split/halves.jsonl", json.dumps({"definition": "halves", "workload": WORKLOAD}))
    write("set/solutions/me/one.json", json.dumps(SOLUTION))
    suite = open_suite(str(tmp_path / "set"))
    assert names(suite.samples(tmp_path / "set")) == {"halves/1": [(0, "in place")]}
    assert run(suite.cases[0].read())[1].shape == (3, 4)
    good = Outcome(name="halves/1", candidate="in place", verdict="accepted", reason="", **TIMED)
    export(suite, tmp_path, good, good.with_(verdict="rejected", fault="shape", sample=1))
    passed, failed = map(json.loads, (tmp_path / "traces/halves.jsonl").read_text().splitlines())
    assert (passed["workload"], passed["solution"]) == (WORKLOAD, "in place")
    assert passed["evaluation"]["performance"]["speedup_factor"] == 4
    assert failed["evaluation"]["status"] == "INCORRECT_SHAPE"
    assert not {"performance", "correctness"} & set(failed["evaluation"])
