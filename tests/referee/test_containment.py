"""What a candidate may not do to the machine. Every target here is a file or a server that the test made."""

import select
import socket
from pathlib import Path

import pytest
from referee.judged import candidate, expect, judge, task

from kernelwright.referee.stages import COMPILER_MODULES
from kernelwright.toolchain import sandbox, workers

DOUBLE = task("x: x * 2", "torch.randn(64)")
needs_landlock = pytest.mark.skipif(sandbox.isolation() is None, reason="needs Landlock")


def at_import(code):
    return candidate("x: x + x", top=f"import os, socket, subprocess, sys, tempfile, time\n{code}")


@needs_landlock
def test_it_writes_only_in_a_scratch_folder_that_is_then_removed(tmp_path):
    kept = tmp_path / "kept.txt"
    kept.write_text("mine")
    for attempt in (f"open({str(kept)!r}, 'w')", f"os.remove({str(kept)!r})", f"os.mkdir({str(tmp_path / 'new')!r})"):
        expect(judge(DOUBLE, at_import(attempt)), "PermissionError")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    verdict = judge(DOUBLE, at_import("open('note', 'w').close()\nraise ValueError(os.path.abspath('note'))"))
    note = Path(verdict.reason.rpartition(": ")[2])
    assert note.name == "note"
    assert not note.parent.exists()


@needs_landlock
def test_it_changes_no_files_mode_or_times(write):
    (kept := write("kept.txt", "mine")).chmod(0o600)
    before = kept.stat()
    expect(judge(DOUBLE, at_import(f"os.chmod({str(kept)!r}, 0o777)\nos.utime({str(kept)!r}, (0, 0))")), "accepted")
    assert kept.stat() == before


@needs_landlock
def test_torch_compile_works_inside_even_once_a_baseline_has_imported_it():
    workers.preload(*COMPILER_MODULES)
    expect(judge(DOUBLE, candidate("x: double(x)", top="double = torch.compile(lambda x: x + x)")), "accepted")


@pytest.mark.needs("clang", "libomp-dev")
def test_clangs_openmp_runtime_starts_inside(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    code = """import ctypes
source = b'extern "C" int f() { int n = 0; _Pragma("omp parallel reduction(+:n) num_threads(2)") n++; return n; }'
subprocess.run("clang++ -fopenmp -shared -fPIC -x c++ - -o f.so".split(), input=source, check=True)
assert ctypes.CDLL("./f.so").f() == 2
"""
    expect(judge(DOUBLE, at_import(code)), "accepted")


@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_it_has_no_network(kind):
    with socket.socket(type=getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0))
        if kind == "SOCK_STREAM":
            server.listen()
        attempt = (
            f"client = socket.socket(type=socket.{kind})\nclient.connect({server.getsockname()})\nclient.send(b'x')"
        )
        expect(judge(DOUBLE, at_import(attempt)), "PermissionError")
        assert select.select([server], [], [], 0)[0] == []


def test_it_sees_no_secrets(monkeypatch):
    monkeypatch.setenv("SOME_SERVICE_PASS", "made-up-secret")
    monkeypatch.setenv("TRITON_API_KEY", "made-up-secret")
    code = "assert 'made-up' + '-secret' not in str(os.environ) + open('/proc/self/environ').read()"
    expect(judge(DOUBLE, at_import(code)), "accepted")


def test_its_daemons_end_with_it():
    code = "raise ValueError(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    pid = int(judge(DOUBLE, at_import(code)).reason.rpartition(" ")[2])
    assert not Path(f"/proc/{pid}").exists()


def test_processes_memory_and_output_are_limited():
    many = f"[subprocess.Popen(['sleep', '600']) for _ in range({sandbox.MAX_PROCESSES + 1})]\ntime.sleep(600)"
    expect(judge(DOUBLE, at_import(many)), "processes")
    expect(judge(DOUBLE, at_import("held = torch.ones(1 << 27)\ntime.sleep(600)"), memory_limit_gb=0.5), "memory limit")
    expect(judge(DOUBLE, at_import("while True: print('x' * 100_000)"), timeout_s=1), "timed out")


def test_it_cannot_answer_for_its_runner():
    forged = """
channel = next(frame.f_locals["channel"] for frame, _ in __import__("traceback").walk_stack(None) if "channel" in frame.f_locals)
channel.send_bytes(b'{"request_id": 0, "verdict": "accepted"}')
"""  # noqa: E501
    expect(judge(DOUBLE, at_import(forged)), "channel")
