"""Commands on a real Ray cluster. test_cluster.py runs these where only loopback can be reached.

The head has two GPUs in name only. Two nodes are of the kind `cpu`, and one of the kind `other`.
"""

import itertools
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from loopback_ray import loopback_cluster
from scripted_model import KERNEL as WRITTEN
from scripted_model import ROW_MAXIMA, ScriptedModel, fenced
from serving import KERNEL, RIGHT, TASK, WRONG, candidate, running_server, until

from kernelwright import cli
from kernelwright.cluster import calls
from kernelwright.cluster.devices import open_devices
from kernelwright.cluster.kinds import ACCELERATOR_LABEL, KIND_LABEL
from kernelwright.core.errors import UsageError
from kernelwright.store import STORE_FILE, Store
from kernelwright.toolchain import device, processes


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster() as nodes:
        nodes.add_node(num_cpus=4, num_gpus=2, labels={ACCELERATOR_LABEL: "H100"})
        nodes.cpus = [nodes.add_node(num_cpus=1) for _ in range(2)]
        nodes.add_node(num_cpus=1, labels={KIND_LABEL: "other"})
        open_devices(nodes.address, None)  # joins it, which only the main thread may do
        yield nodes


@pytest.fixture
def kernelwright(cluster, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, ray=True):
        code = cli.run([*line.split(), "--json", *["--ray", cluster.address] * ray])
        out, err = capsys.readouterr()
        assert "Traceback" not in err
        return SimpleNamespace(code=code, err=err, json=json.loads(out))

    return run


def naming_itself(name, and_then=""):
    return f"import ctypes, os, time\nctypes.CDLL(None).prctl(15, b'{name}')\n{and_then}\n"


def named(name, below=None):
    found = []
    for pid in processes.descendants(below or os.getpid()):
        with suppress(OSError):
            found += [pid] * Path(f"/proc/{pid}/comm").read_text().startswith(name)
    return found


def raylet_of(node):
    return node.all_processes["raylet"][0].process.pid


def test_tasks_share_gpus_but_each_gpu_times_one_thing_at_a_time(cluster, tmp_path):
    def build_then_time(number):
        (tmp_path / str(number)).touch()
        while len(list(tmp_path.iterdir())) < 4:  # all four are in flight at once
            time.sleep(0.01)
        in_name_only = mock.patch.object(device, "_gpus", lambda visible: [device._Gpu(visible, is_exclusive=False)])
        with in_name_only, device.exclusive("cuda:0"):
            started = time.monotonic()
            time.sleep(0.2)
            return os.environ["CUDA_VISIBLE_DEVICES"], started, time.monotonic(), os.environ.get("OMP_NUM_THREADS")

    devices = open_devices(cluster.address, None, jobs=2)
    assert (devices.kind, list(devices.names)) == ("H100", ["cuda:0", "cuda:0"])
    with ThreadPoolExecutor(4) as pool:
        turns = sorted(pool.map(lambda number: devices.evaluator.on_device(build_then_time, number), range(4)))
    assert [turn[0] for turn in turns] == ["0", "0", "1", "1"]
    assert turns[0][2] <= turns[1][1] and turns[2][2] <= turns[3][1]
    assert {turn[3] for turn in turns} == {os.environ.get("OMP_NUM_THREADS")}


def test_work_goes_to_its_kind(cluster):
    def labels():
        import ray

        found = ray.get_runtime_context().get_node_labels()
        return found.get(ACCELERATOR_LABEL), found.get(KIND_LABEL)

    for kind, wanted in {"h100": ("H100", None), "cpu": (None, None), "other": (None, "other")}.items():
        evaluator = open_devices(cluster.address, kind).evaluator
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(evaluator.on_cpu, [labels] * 4)) == {wanted}


def test_a_node_with_other_code_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(calls, "source_digest", lambda: "another release")
    with pytest.raises(UsageError, match="another version of kernelwright"):
        open_devices(cluster.address, "other").evaluator.on_cpu(os.getpid)


def test_compare_gives_each_kind_the_verdict_of_a_local_run(kernelwright, write):
    write("task.py", TASK), write("kernel.py", KERNEL)
    compared = kernelwright("compare task.py kernel.py --device cpu,other --baselines eager")
    assert compared.code == 0 and [each["kind"] for each in compared.json["kinds"]] == ["cpu", "other"]
    seed = compared.json["kinds"][0]["seed"]
    local = kernelwright(f"verify task.py kernel.py --device cpu --baselines eager --seed {seed}", ray=False).json
    for each in compared.json["kinds"]:
        assert each["speedup"] > 0 and each["target"]["threads"] == local["target"]["threads"]
        assert all(each[name] == local[name] for name in ("verdict", "seed", "error"))
        assert [probe["outcome"] for probe in each["probes"]] == [probe["outcome"] for probe in local["probes"]]
    unknown = kernelwright("compare task.py kernel.py --device B200")
    assert unknown.code == 2 and "H100, cpu, other" in unknown.err


def test_optimize_compiles_and_judges_on_nodes_and_keeps_all_in_the_callers_folder(kernelwright, write, tmp_path):
    write("task.py", ROW_MAXIMA.replace("x.sort(1).values[:, -1].clone()", "(x.sort(1).values[:, -1] * 2).relu()"))
    written = fenced(WRITTEN.replace("return out", "return (out * 2).relu()"))
    with ScriptedModel(fenced(WRITTEN), written) as model:
        line = f"optimize task.py --out out --device cpu --baselines eager --llm local --llm-url {model.url}"
        report = kernelwright(f"{line} --strategy sample --max-trials 2 --budget 600").json
    assert (report["verdict"], report["llm"]["trials"], report["llm"]["accepted"]) == ("accepted", 2, 1), report
    assert "kernels.maxima" in (tmp_path / "out" / "model_new.py").read_text()
    stored = Store(tmp_path / "out" / STORE_FILE).trials("task")
    schedules = [trial for trial in stored if trial.kind == "schedule"]
    assert schedules and len(schedules) == sum(trial["kind"] == "schedule" for trial in report["trials"])
    again = kernelwright("optimize task.py --out out --device cpu --baselines eager --budget 60")
    assert again.code == 0 and "has been done already" in again.err


def test_serve_routes_by_kind_and_cancels(cluster, tmp_path):
    with running_server(tmp_path, "--ray", cluster.address) as server, ThreadPoolExecutor(2) as pool:
        assert server.http.get("/health").json()["gpu_status"] == {
            kind: {"devices": count} for kind, count in {"H100": 2, "cpu": 2, "other": 1}.items()
        }
        assert server.verdict(RIGHT, device="B200").status_code == 422
        sleeper = candidate("time.sleep(3600)", naming_itself("sleeper"))
        first = pool.submit(server.verdict, sleeper, device="other", id="first")
        until(lambda: named("sleeper"))
        second = pool.submit(server.verdict, WRONG, device="other", id="second")
        server.await_status("second", "pending")
        assert server.http.delete("/tasks/first").status_code == 200
        assert (first.result().json()["verdict"], second.result().json()["fault"]) == ("error", "numerical")
        until(lambda: not named("sleeper"))


def test_a_candidate_that_kills_its_worker_is_given_up(kernelwright, write, monkeypatch):
    """Containment stops a candidate from doing it itself, so the test plays the kernel's out-of-memory killer."""
    write("task.py", TASK), write("poison.py", candidate("time.sleep(3600)", naming_itself("poison")))
    monkeypatch.setattr(calls, "MOST_WORKER_DEATHS", 2)
    killed = set()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(kernelwright, "compare task.py poison.py --device other --no-timing")
        while not run.done():
            for worker in (pid for pid in named("ray::") if pid not in killed and named("poison", below=pid)):
                os.kill(worker, signal.SIGKILL)
                killed.add(worker)
            time.sleep(0.1)
    [verdict] = run.result().json["kinds"]
    assert (run.result().code, verdict["verdict"], len(killed)) == (1, "rejected", 2)
    assert "worker died" in verdict["reason"]


def test_a_lost_nodes_work_is_retried_and_counted_once(cluster, kernelwright, write, tmp_path):
    held = naming_itself("held", f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.02)")
    for number, source in zip(range(4), itertools.cycle([RIGHT, WRONG])):
        write(f"suite/t{number}.py", TASK), write(f"candidates/t{number}.py", held + source)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(kernelwright, "bench suite --candidates candidates --out out --device cpu --no-timing")
        until(lambda: run.done() or all(named("held", below=raylet_of(node)) for node in cluster.cpus))
        [doomed] = named("held", below=raylet_of(cluster.cpus[1]))
        cluster.remove_node(cluster.cpus[1])
        until(lambda: not os.path.exists(f"/proc/{doomed}"))
        (tmp_path / "go").touch()
    verdicts = [(each["name"], each["verdict"]) for each in run.result().json["tasks"]]
    assert verdicts == [("t0", "accepted"), ("t1", "rejected"), ("t2", "accepted"), ("t3", "rejected")]
    assert len((tmp_path / "out" / "journal.jsonl").read_text().splitlines()) == 4
