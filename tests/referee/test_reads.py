"""A candidate reads what it needs and nothing else. Every private file here is one that the test made."""

import json
import os
import subprocess
import sys

import pytest
import torch
from referee.judged import candidate, expect, judge, task
from serving import RIGHT, TASK

import kernelwright
from kernelwright import cli, referee, tasks
from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder
from kernelwright.core.policy import Policy
from kernelwright.core.record import silent
from kernelwright.languages import building
from kernelwright.referee.isolation import access
from kernelwright.referee.profiling import nvidia_tools
from kernelwright.rl import Environment
from kernelwright.service import sandboxed_evaluation
from kernelwright.service.submission import Submission
from kernelwright.toolchain import sandbox

confining = pytest.mark.skipif(sandbox.isolation() is None, reason="needs Landlock")
SECRET = "made-up-secret"


def prying(*paths):
    """Code that raises with the first of these files or folders that it can read."""
    return (
        f"import os\nfor path in {list(map(str, paths))}:\n"
        "    try: found = os.listdir(path) if os.path.isdir(path) else open(path).read()\n"
        "    except PermissionError: continue\n"
        "    raise ValueError(path, found)\n"
    )


@pytest.fixture
def home(write, tmp_path, monkeypatch):
    """The user works in the home folder, which is on sys.path and PATH."""
    for name in (".env", "notes.txt", "settings.py", "kernel.cu", ".aws/credentials", "data/key.json"):
        write(name, f"# {SECRET}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def private_in(home):
    (reply := cache_folder("searches") / "reply").write_text(SECRET)
    files = [path for path in home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    return [*files, home, reply, cache_folder("cpp"), f"/proc/{os.getpid()}/environ"]


@confining
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nothing_beside_the_task_can_be_read(home, write, device):
    in_home = tasks.read_task(write("task.py", TASK))
    source = prying(*private_in(home)) + RIGHT
    verdict = judge(
        in_home, candidate("x: x").with_(source=source, path=in_home.path), rules="kernelbench", device=device
    )
    expect(verdict, "accepted")
    assert verdict.kernelbench.correct, verdict.kernelbench.detail
    submission = Submission(task=prying(*private_in(home)) + TASK, candidate=source, policy=Policy(timing=False))
    expect(sandboxed_evaluation.evaluate(submission, device, sandboxed_evaluation.Access(), silent).verdict, "accepted")


@confining
def test_neither_a_profile_nor_a_build_check_reads_them(home):
    spy = candidate("x: x + x", top=f"open({str(home / '.env')!r})")
    with pytest.raises(UsageError, match=r"PermissionError.*--allow-read"):
        referee.profile(task("x: x * 2", "torch.randn(64)"), spy, Policy())
    source = f"kernels = load_cpp('#include \"{home}/kernel.cu\"')"
    assert "Permission denied" in building.build_error("cpp", source)
    assert SECRET in building.build_error("cpp", source, allow_read=[str(home / "kernel.cu")])


@confining
def test_a_path_can_be_allowed(home, write, capsys):
    reader = f"open({str(home / 'data/key.json')!r}).read()\n{prying(home / '.env')}"
    pair = [str(write("task.py", TASK)), str(write("mine.py", reader + RIGHT))]
    assert cli.run(["verify", *pair, "--no-timing", "--device", "cpu", "--allow-read", "data"]) == 0
    with pytest.raises(UsageError, match="no such file"):
        kernelwright.verify(*pair, allow_read="missing")
    granted = sandboxed_evaluation.Access(hidden=[str(home / ".aws")], allow_read=[str(home)])
    source = f"open({str(home / 'notes.txt')!r}).read()\n{prying(home / '.aws/credentials')}"
    submission = Submission(task=source + TASK, candidate=source + RIGHT, policy=Policy(timing=False))
    expect(sandboxed_evaluation.evaluate(submission, "cpu", granted, silent).verdict, "accepted")


@confining
def test_a_dotfile_that_the_task_reads_needs_leave(home):
    reader = task("x: x * 2", "torch.randn(8)", top=f"open({str(home / '.env')!r}).close()")
    verdict = judge(reader, candidate("x: x + x"))
    assert verdict.verdict == "error" and "--allow-read" in verdict.reason
    expect(judge(reader, candidate("x: x + x"), allow_read=(str(home / ".env"),)), "accepted")


def test_what_is_allowed_is_never_stored():
    policy = Policy(allow_read=("/data",), allow_unconfined=True)
    assert policy.model_dump() == Policy().model_dump()
    assert policy.with_(seed=1).allow_read == ("/data",) and policy.digest != Policy().digest


@confining
def test_a_tasks_own_files_can_be_read(home, write):
    write("shards/a.txt", "2")
    write("by_name.py", "ONE = 1")
    write("csrc/mine.cpp", '#include "mine.h"')
    write("csrc/mine.h", "")
    pytest.importorskip("safetensors.torch").save_file({"shift": torch.ones(1)}, home / "shift.safetensors")
    top = """
        import importlib, pathlib, safetensors.torch
        here = pathlib.Path(__file__).parent
        scale = sum(int(shard.read_text()) for shard in (here / "shards").glob("*.txt"))
        shift = safetensors.torch.load_file(here / "shift.safetensors")["shift"]
    """
    source = task("x: x * scale * importlib.import_module('by_name').ONE + shift", "torch.randn(64)", top=top).source
    private = [path for path in private_in(home) if path != home / "kernel.cu"]  # a file may name the code beside it
    code = f"open(here / 'csrc' / 'mine.cpp'), open(here / 'csrc' / ('mine' + '.h'))\n{prying(*private)}"
    mine = write("mine.py", candidate("x: super().forward(x)", top=code).source)
    expect(judge(tasks.read_task(write("task.py", source)), tasks.read_candidate(mine)), "accepted")


@confining
def test_an_editable_install_is_read_without_the_project_round_it(write, tmp_path, monkeypatch):
    write("project/flat/__init__.py", "import pathlib\nTWO = int(pathlib.Path(__file__).with_name('two').read_text())")
    write("project/flat/two", "2")
    write("project/spaced/inner/one.py", "ONE = 1")
    private = [write(f"project/{name}", SECRET) for name in (".env", "keys.json", "flat/.env", "spaced/keys.json")]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "project"), prepend=":")
    monkeypatch.syspath_prepend(tmp_path / "project")
    mine = candidate("x: x * flat.TWO * ONE", top=f"import flat\nfrom spaced.inner.one import ONE\n{prying(*private)}")
    expect(judge(task("x: x * 2", "torch.randn(64)"), mine), "accepted")


@confining
def test_an_editable_install_that_an_import_hook_finds_is_read(write, tmp_path, monkeypatch):
    package = write("project/hooked/__init__.py", "from hooked.two import TWO")
    write("project/hooked/two.py", "TWO = 2")
    write("site-packages/hooked-1.dist-info/top_level.txt", "hooked")
    write("site-packages/hooked-1.dist-info/direct_url.json", '{"dir_info": {"editable": true}}')
    hook = f"""
        import importlib.util, sys
        class Finder:
            def find_spec(name, *unused):
                return importlib.util.spec_from_file_location(name, {str(package)!r}) if name == "hooked" else None
        sys.meta_path.append(Finder)
    """
    monkeypatch.syspath_prepend(write("site-packages/sitecustomize.py", hook).parent)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=":")
    mine = candidate("x: x * TWO", top=f"from hooked import TWO\n{prying(write('project/.env', SECRET))}")
    expect(judge(task("x: x * 2", "torch.randn(64)"), mine), "accepted")


@confining
def test_nvidias_tools_run_it_under_the_same_limits(home, write):
    """With a stand-in for the tool, which only starts the program."""
    mine = candidate("x: x", top=f"{prying(*private_in(home))}\nraise SystemExit('it found nothing')")
    subjects = tasks.read_task(write("task.py", TASK)), mine, Policy(seed=0)
    tool = ["sh", "-c", 'shift 2; exec "$@"', "sh"]
    assert "it found nothing" in nvidia_tools._run_under(tool, access.with_inputs(*subjects), *subjects)


@confining
def test_a_live_module_whose_code_cannot_be_pickled_is_imported(home, write):
    layers = """
        import threading, torch
        LOCK = threading.Lock()
        class Layer(torch.nn.Module):
            def forward(self, x):
                with LOCK:
                    return x * 2
    """
    write("layers.py", layers)
    source = prying(*private_in(home), home / "script.py") + "def ModelNew(reference): return reference"
    script = f"""
        import torch, layers
        from kernelwright import referee, tasks
        from kernelwright.core.policy import Policy
        from kernelwright.core.task import Candidate
        task = tasks.pickle_task(layers.Layer(), [torch.randn(8)])
        print(referee.judge(task, Candidate(name="mine", source={source!r}), Policy(timing=False)).model_dump_json())
    """
    run = subprocess.run([sys.executable, write("script.py", script)], capture_output=True, text=True)
    assert run.stdout and json.loads(run.stdout)["verdict"] == "accepted", run.stdout + run.stderr


def test_without_landlock_only_the_users_own_code_runs_unasked(monkeypatch, write, tmp_path, capsys):
    monkeypatch.setattr(sandbox, "isolation", lambda: None)
    monkeypatch.delenv(sandbox.WAIVER_VARIABLE, raising=False)
    path = str(write("task.py", TASK))
    model = ["--llm", "local", "--llm-url", "http://127.0.0.1:9/v1", "--device", "cpu"]
    for command in (["serve", "--state", str(tmp_path)], ["optimize", path, "--out", str(tmp_path / "out"), *model]):
        assert cli.run(command) == 2
        assert "--allow-unconfined" in capsys.readouterr().err
    with pytest.raises(UsageError, match="lacks Landlock"):
        Environment([path], device="cpu")
    with pytest.raises(UsageError, match="lacks Landlock"):  # as a cluster's node does, for each job
        sandboxed_evaluation.evaluate(
            Submission(task=TASK, candidate=RIGHT, policy=Policy()), "cpu", sandboxed_evaluation.Access(), silent
        )
    assert Environment([path], device="cpu", allow_unconfined=True).tasks
    assert kernelwright.verify(path, write("mine.py", RIGHT), device="cpu", timing=False).accepted
