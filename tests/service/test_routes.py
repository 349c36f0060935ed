"""One real server, used as its clients use it."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import CRASHING, GREEDY, HANGING, KERNEL, RIGHT, TASK, WRONG, candidate, running_server, until

from kernelwright import languages
from kernelwright.core.policy import Policy
from kernelwright.core.verdict import Verdict
from kernelwright.service.requests import Options
from kernelwright.toolchain import processes, sandbox

confining = pytest.mark.skipif(sandbox.isolation() is None, reason="needs Landlock")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(folder):
    (folder / "home").mkdir()
    (folder / "home" / "private").write_text("not for submissions")
    env = {"HOME": str(folder / "home"), "SOME_API_KEY": "not for submissions"}
    with running_server(folder, "--jobs", "2", "--queue", "4", "--memory-limit", "1", env=env) as running:
        yield running


def gym(task_id, kernel_code, **fields):
    return {"task_id": task_id, "reference_code": TASK, "kernel_code": kernel_code, "run_performance": False, **fields}


def test_the_full_verdict_follows_its_options(server):
    task = TASK.replace("rows = 8", "rows = None").replace("\n", "\r\n")
    answer = server.verdict(RIGHT, task, {"seed": 7}, sizes={"rows": 3}, device="cpu")
    verdict = Verdict.model_validate_json(answer.content)
    assert (verdict.verdict, verdict.seed, verdict.time_ms) == ("accepted", 7, None)
    assert len(verdict.probes) > 20


def test_a_candidate_is_given_the_loader_that_it_calls(server):
    task = f"import torch\n{languages.EXAMPLE_TASK}\ndef get_inputs():\n    return torch.randn(99), torch.randn(99)"
    code = languages.find("cpp").example.replace(
        "        out =", "        a, b = a.contiguous(), b.contiguous()\n        out ="
    )
    verdict = server.verdict(code, task, {"require_kernel": True}).json()
    assert verdict["verdict"] == "accepted", verdict["reason"]


def test_the_options_are_those_of_the_policy():
    assert Options().model_dump() == Policy().model_dump(exclude={"device"})


def test_the_sequence_of_dr_kernels_client(server):
    body = {"task_id": "run 1/é", "reference_code": TASK, "kernel_code": KERNEL, "backend": "triton", "timeout": 60}
    body |= {"num_correct_trials": 5, "priority": "normal", "is_valid": None, "reference_backend": None}
    first = server.http.post("/evaluate", json=body | {"enable_profiling": True, "detect_decoy_kernel": True}).json()
    assert server.http.get("/status/run 1/é").json()["status"] == "completed"
    assert server.http.get("/results/run 1/é").json() == first
    assert (first["compiled"], first["correctness"], first["decoy_kernel"]) == (True, True, False)
    assert first["speedup"] == pytest.approx(first["reference_runtime"] / first["kernel_runtime"])
    metadata = first["metadata"]
    assert 1 == metadata["num_custom_kernels"] == metadata["num_total_kernels"]
    assert 0 < metadata["custom_kernel_cuda_time_in_profiling_us"] <= metadata["total_kernel_run_time_in_profiling_us"]
    (kernel,) = metadata["profiling"]["kernels"]
    assert kernel["count"] == 1 and 0 < kernel["cuda_time_us"] == metadata["profiling"]["total_cuda_time_us"]
    assert len(str(first)) < 2000, "the client pastes it into its next prompt"
    full = server.http.get("/verdict/run 1/é").json()
    assert len(full["probes"]) > 10 and full.items() >= metadata["verdict"].items()


def test_a_batch_gives_no_speed_up_to_what_is_wrong_or_has_no_kernel(server):
    renamed = {"reference_code": TASK.replace("class Model", "class Net"), "entry_point": "Net"}
    tasks = [
        gym("wrong", WRONG, run_performance=True),
        gym("broken", "def broken(:\n    pass"),
        gym("decoy", RIGHT.replace("ModelNew", "NetNew"), run_performance=True, **renamed),
        gym("no task", RIGHT, reference_code="import torch  # and no more"),
    ]
    batch = server.http.post("/evaluate/batch", json={"batch_id": "b", "tasks": tasks}).json()
    fields = ("task_id", "status", "compiled", "correctness", "decoy_kernel", "speedup", "error_code")
    assert [tuple(result[name] for name in fields) for result in batch["results"]] == [
        ("wrong", "completed", True, False, False, 0, "CORRECTNESS_ERROR"),
        ("broken", "failed", False, False, False, 0, "COMPILATION_ERROR"),
        ("decoy", "completed", True, True, True, 0, None),
        ("no task", "failed", False, False, False, 0, "VALIDATION_ERROR"),
    ]
    assert (batch["total_tasks"], batch["completed_tasks"], batch["failed_tasks"]) == (4, 2, 2)
    assert "SyntaxError" in server.http.get("/status/broken").json()["error_message"]


def test_an_id_gives_its_old_result_only_for_the_same_code(server):
    def seed_and_correctness(code, **fields):
        result = server.http.post("/evaluate", json=gym("again", code, **fields)).json()
        assert server.http.get("/results/again").json() == result
        return result["metadata"]["verdict"]["seed"], result["correctness"]

    first = seed_and_correctness(RIGHT)
    assert first[1] and seed_and_correctness(RIGHT) == first
    other = seed_and_correctness(WRONG)
    assert not other[1] and seed_and_correctness(WRONG, force_refresh=True)[0] != other[0]


def test_hangs_crashes_and_greed_cost_one_verdict_each(server):
    cases = [(HANGING, {"timeout_s": 2}), (CRASHING, {}), (GREEDY, {"memory_limit_gb": 500}), (RIGHT, {})]
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda case: server.verdict(case[0], options=case[1]).json(), cases))
    assert [each["fault"] for each in verdicts] == ["timeout", "runtime", "runtime", None]
    assert "memory" in verdicts[2]["reason"]


@confining
def test_a_task_is_contained_as_a_candidate_is(server, folder):
    (folder / ".env").write_text("PASSWORD=made-up")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = {
            "write": f"open({str(folder / 'escaped')!r}, 'w')",
            "read the home": f"open({str(folder / 'home' / 'private')!r}).read()",
            "read beside the state": f"open({str(folder / '.env')!r}).read()",
            "list the home": f"os.listdir({str(folder / 'home')!r})",
            "read the jobs": f"open({str(folder / 'state' / 'jobs.sqlite')!r}, 'rb').read()",
            "connect": f"socket.create_connection({listener.getsockname()!r})",
            "read the server's secrets": f"open('/proc/{server.process.pid}/environ').read()",
            "see a secret": "os.environ['SOME_API_KEY']",
        }
        trying = (
            f"import os, socket\nfor name, code in {attempts!r}.items():\n"
            "    try: eval(code)\n    except (PermissionError, KeyError): continue\n    raise ValueError(name)\n"
        )
        verdict = server.verdict(RIGHT, trying + TASK, {"timing": True, "baselines": ["eager"]}).json()
    assert verdict["verdict"] == "accepted", verdict["reason"]
    assert not (folder / "escaped").exists()
    for option in ({"allow_read": [str(folder)]}, {"allow_unconfined": True}):
        assert server.verdict(RIGHT, options=option).status_code == 422


@pytest.mark.parametrize(
    ("misdeed", "told"),
    [("import os; os._exit(0)", "ended its own process"), ("hoard = bytearray(6 << 30)", "MemoryError")],
)
def test_a_task_that_misbehaves_is_unusable(server, misdeed, told):
    verdict = server.verdict(RIGHT, f"{TASK}\n{misdeed}\n").json()
    assert verdict["verdict"] == "unusable_task" and told in verdict["reason"]


def named(name):
    """The processes of a candidate that gave itself this name."""
    found = []
    for pid in processes.descendants(os.getpid()):
        try:
            found += [pid] * (Path(f"/proc/{pid}/comm").read_text().strip() == name)
        except OSError:
            continue
    return found


def test_a_full_queue_refuses_and_cancelling_ends_the_work(server):
    sleeper = candidate("time.sleep(3600)", "import ctypes, time; ctypes.CDLL(None).prctl(15, b'sleeper')")
    with ThreadPoolExecutor(4) as pool:
        waiting = []
        for number, status in enumerate(["processing", "processing", "pending", "pending"]):
            waiting.append(pool.submit(server.http.post, "/evaluate", json=gym(f"slow{number}", sleeper)))
            server.await_status(f"slow{number}", status)
        until(lambda: len(named("sleeper")) == 2)
        refused = server.verdict(RIGHT)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2")
        assert server.http.get("/status/slow3").json()["queue_position"] == 2
        assert server.http.get("/results/slow3").status_code == 404
        assert server.http.get("/health").json()["queue_status"] == {"pending": 2, "processing": 2, "limit": 4}
        assert server.metric("kernelwright_jobs", state="running") == 2
        assert [server.http.delete(f"/tasks/slow{number}").status_code for number in (3, 2, 1, 0, 0)] == [200] * 4 + [
            404
        ]
        assert {each.result().json()["error_message"] for each in waiting} == {"It was cancelled."}
    until(lambda: not named("sleeper"))
    assert server.metric("kernelwright_verdicts_total", verdict="cancelled") == 4
    assert server.metric("kernelwright_refusals_total", status="429") == 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example:10907"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_what_a_web_page_can_send_is_refused(server, headers, status):
    assert server.http.post("/evaluate", json=gym("page", RIGHT), headers=headers).status_code == status
    assert server.http.get("/status/page").status_code == 404


def test_a_large_request_is_refused_before_it_is_read(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /verdict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5000000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    unannounced = (b" " * 65536 for _ in range(65))
    answer = server.http.post("/verdict", content=unannounced, headers={"Content-Type": "application/json"})
    assert answer.status_code == 413 and "4 MiB" in answer.json()["detail"]
    five = {"batch_id": "b", "tasks": [gym(f"too many {number}", RIGHT) for number in range(5)]}
    assert server.http.post("/evaluate/batch", json=five).status_code == 413


@pytest.mark.parametrize(
    ("route", "body", "named_in_it"),
    [
        ("/verdict", {"task": TASK}, "candidate"),
        ("/verdict", {"task": TASK, "candidate": "\ud800"}, "surrogate"),
        ("/verdict", {"task": TASK, "candidate": RIGHT, "id": "\ud800"}, "id"),
        ("/verdict", {"task": TASK, "candidate": RIGHT, "\ud800": 1}, "Bad value"),
        ("/verdict", {"task": TASK, "candidate": RIGHT, "device": "H100"}, "Its kind is cpu"),
        ("/verdict", {"task": TASK, "candidate": RIGHT, "options": {"timeout_s": float("nan")}}, "options.timeout_s"),
        ("/verdict", {"task": TASK, "candidate": RIGHT, "options": {"timming": False}}, "options.timming"),
        ("/verdict", [], "the body"),
        ("/evaluate", gym("x" * 101, RIGHT), "task_id"),
        ("/evaluate", gym("x", "#" * 100_001), "kernel_code"),
        ("/evaluate", gym("x", RIGHT + "\ud800"), "kernel_code"),
        ("/evaluate", gym("x", RIGHT, entry_point="Model; import os"), "entry_point"),
        ("/evaluate", gym("x", RIGHT, workflow="kernel_simple"), "kernelbench"),
        ("/evaluate/batch", {"batch_id": "b", "tasks": []}, "tasks"),
    ],
)
def test_a_bad_field_is_named_in_one_short_sentence(server, route, body, named_in_it):
    answer = server.http.post(route, content=json.dumps(body), headers={"Content-Type": "application/json"})
    assert answer.status_code == 422
    assert named_in_it in answer.json()["detail"] and len(answer.content) < 400


def test_the_openapi_page_lists_every_route(server):
    assert "swagger" in server.http.get("/docs").text
    assert set(server.http.get("/openapi.json").json()["paths"]) == {
        *("/verdict", "/evaluate", "/evaluate/batch", "/health", "/metrics"),
        *("/status/{task_id}", "/results/{task_id}", "/tasks/{task_id}", "/verdict/{task_id}"),
    }
