"""Starting, stopping, being killed, and what lasts through it."""

import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from serving import RIGHT, TASK, WRONG, running_server

from kernelwright import cli
from kernelwright.core.policy import Policy
from kernelwright.service import jobs
from kernelwright.service.dispatcher import MOST_STARTS, Dispatcher
from kernelwright.service.jobs import JOBS_FILE, Jobs
from kernelwright.service.sandboxed_evaluation import Access
from kernelwright.service.submission import Finding, Submission

TOKEN = "a-token-for-these-tests"
SUBMISSION = Submission(task=TASK, candidate=RIGHT, policy=Policy())


def test_accepted_jobs_outlive_a_kill_and_a_stop_and_the_token_is_needed(tmp_path):
    go = tmp_path / "gate" / "go"
    go.parent.mkdir()
    held = f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.02)\n{RIGHT}"
    with ThreadPoolExecutor(2) as pool:
        with running_server(tmp_path) as server:
            running = pool.submit(server.verdict, held, id="running")
            server.await_status("running", "processing")
            pool.submit(server.verdict, WRONG, id="waiting")
            server.await_status("waiting", "pending")
            server.process.kill()
            assert isinstance(running.exception(), httpx.TransportError)
        with running_server(tmp_path, "--jobs", "2") as server:
            server.await_status("waiting", "completed")
            before = server.http.get("/results/waiting").json()
            other = pool.submit(server.verdict, held + "# other", id="other")
            server.await_status("other", "processing")
            assert server.stop() == 0 and other.result().status_code == 503
    go.touch()
    with running_server(tmp_path, "--jobs", "2", env={"KERNELWRIGHT_TOKEN": TOKEN}) as server:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic ???"}):
            assert server.http.get("/results/waiting", headers=headers).status_code == 401
        assert server.verdict(RIGHT).status_code == 401
        in_the_url = server.url.replace("//", f"//:{TOKEN}@")
        assert httpx.get(f"{in_the_url}/results/waiting", trust_env=False).json() == before
        server.http.headers["Authorization"] = f"Bearer {TOKEN}"
        assert server.verdict(held, id="running").json()["verdict"] == "accepted"
        server.await_status("other", "completed")
        assert server.metric("kernelwright_verdicts_total") == 2
    with closing(sqlite3.connect(tmp_path / "state" / JOBS_FILE)) as db:
        assert db.execute("SELECT id FROM jobs ORDER BY number").fetchall() == [("running",), ("waiting",), ("other",)]


def test_a_job_that_the_server_keeps_dying_under_is_given_up(tmp_path):
    class Unused:
        threads = 1

    with closing(Jobs(tmp_path)) as stored:
        [job] = stored.add([("poison", "", SUBMISSION)])
        stored.count_starts([job.number], MOST_STARTS)
        Dispatcher(stored, Unused(), Access(), 1, lambda job: None).resume()
        assert "died 3 times" in stored.latest("poison").finding.verdict.reason
        assert not stored.unfinished()


def test_old_findings_are_forgotten_but_no_unfinished_job_is(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "KEPT_JOBS", 2)
    with closing(Jobs(tmp_path)) as stored:
        for job in stored.add([(name, "", SUBMISSION) for name in "abcde"])[1:]:
            stored.finish(jobs.Job(**vars(job) | {"finding": Finding.unjudged("")}))
        assert [name for name in "abcde" if stored.latest(name)] == ["a", "d", "e"]


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    """What `serve` says as it refuses to start."""
    monkeypatch.delenv("KERNELWRIGHT_TOKEN", raising=False)

    def start(*arguments):
        assert cli.run(["serve", "--port", "0", "--state", str(tmp_path), *arguments]) == 2
        return capsys.readouterr().err

    return start


def test_another_address_needs_a_good_token(refusal, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *args, **kwargs: pytest.fail("it listened"))
    assert "needs a token" in refusal("--host", "0.0.0.0")
    assert "needs a token" in refusal("--host", "")
    monkeypatch.setenv("KERNELWRIGHT_TOKEN", "short")
    assert "16 or more" in refusal("--host", "0.0.0.0")


def test_a_port_or_a_folder_that_cannot_be_used_is_explained(refusal, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in refusal("--port", str(taken.getsockname()[1]))
    with closing(Jobs(tmp_path)):
        assert "Another server" in refusal()
    with closing(sqlite3.connect(tmp_path / JOBS_FILE)) as db:
        db.execute("PRAGMA user_version = 2")
    assert "Upgrade kernelwright" in refusal()
    (tmp_path / JOBS_FILE).write_text("Not a database, and not to be overwritten.")
    assert "Cannot use" in refusal()
    assert (tmp_path / JOBS_FILE).read_text().startswith("Not a database")
