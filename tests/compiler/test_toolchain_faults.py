"""Damaged cache files are built again, clang builds our kernels, and a failed build is called one."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_same, check, hopper, load, plan_for
from products import Net
from torch import nn

import kernelwright
from kernelwright import tasks
from kernelwright.compiler.codegen import triton as triton_codegen
from kernelwright.compiler.codegen.snippets import python_helpers
from kernelwright.compiler.codegen.triton.backend import TritonBackend
from kernelwright.core.errors import UsageError
from kernelwright.core.report import Trial
from kernelwright.reports import wording
from kernelwright.store import CacheStore

DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:200] + bytes(len(data) - 200),
    "noise": lambda data: bytes(each ^ 0x55 for each in data),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_is_built_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path))
    plan = plan_for(torch.neg, (x := torch.randn(99),), "cpp")
    load(plan, torch.neg)
    (path,) = tmp_path.glob("cpp/*.so")
    damaged = DAMAGES[damage](path.read_bytes())
    path.unlink()  # this process has it mapped
    path.write_bytes(damaged)
    loaded = load(plan, torch.neg)
    assert_same(loaded.fast(x), -x)
    assert loaded.runs == [1] and path.read_bytes() != damaged


TRITON_BUILDS = """
import pathlib, sys, offline_triton
from kernelwright.compiler.codegen.loader import run_source
names, cache = run_source(sys.stdin.read()), pathlib.Path(sys.argv[1])
names["_check_cached_files"]()
def build():
    return offline_triton.compile_for(names["kernel"], ["*fp32"] * 2, offline_triton.TARGETS["sm_90"]).kernel
binary = build()
(cubin,) = cache.glob("*/*.cubin")
made = cubin.stat().st_ino
assert build() == binary and cubin.stat().st_ino == made
for path in (cubin, *cache.glob("*/*.json"), cubin.with_suffix(".ptx"), cubin.with_suffix(".cubin.sha256")):
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert build() == binary and path.read_bytes() == whole, path
cubin.unlink()
assert build() == binary
"""


def test_damaged_files_in_tritons_cache_are_built_again(tmp_path):
    plan = plan_for(torch.neg, (torch.randn(99),), "cpp", backend=(backend := TritonBackend(hopper(4))))
    (kernel,) = plan.kernels.values()
    section = backend.section(backend.render(kernel, backend.seeds(kernel)[0], "kernel").functions)
    source = python_helpers(triton_codegen.__name__, "library_runtime.py", "_check_cached_files") + "\n" + section
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", TRITON_BUILDS, tmp_path]
    done = subprocess.run(command, input=source, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_damaged_pickle_is_written_again(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path))
    layer, x = nn.Linear(4, 4), torch.ones(4)
    path = Path(tasks.pickle_task(layer, (x,)).pickle_path)
    path.write_bytes(DAMAGES["cut"](whole := path.read_bytes()))
    assert tasks.pickle_task(layer, (x,)).pickle_path == str(path)
    assert path.read_bytes() == whole


def filled_store(path):
    store = CacheStore(path)
    store.append(Trial(key="old", task="", kind="plan", subject="x" * 50_000))
    return store


@pytest.mark.parametrize("is_open", [True, False])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_store_in_the_cache_is_begun_again(damage, is_open, tmp_path):
    store = filled_store(path := tmp_path / "timings.sqlite")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    store = store if is_open else CacheStore(path)
    assert store.find("old") is None and store.precedents("cpp", "any", 5) == []
    store.append(trial := Trial(key="new", task="", kind="plan", subject=""))
    assert store.find("new") == trial


def test_a_garbled_record_is_damage_and_a_later_format_is_not(tmp_path):
    store = filled_store(path := tmp_path / "timings.sqlite")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE trials SET record = substr(record, 9)")
    assert store.find("old") is None and len(list(tmp_path.glob("*.damaged"))) == 1
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(UsageError, match="has format 99"):
        CacheStore(path)


@pytest.mark.needs("clang", "libomp-dev")
def test_clang_builds_each_kind_of_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path))

    def network(x, dense, depthwise, linear):
        x = depthwise(F.gelu(dense(x))).flatten(2).mT
        x = linear(F.layer_norm(x, [32]))
        return (x @ x.mT).softmax(-1) @ x

    torch.manual_seed(0)
    model = Net(network, nn.Conv2d(16, 32, 3), nn.Conv2d(32, 32, 3, groups=32), nn.Linear(32, 32)).eval()
    x = torch.randn(2, 16, 14, 14)
    plan = plan_for(model, (x,), "cpp")
    assert "clang" in plan.backend.identity()
    for family in ("prepacked winograd wide", "nchw"):
        check(model, x, language="cpp", plan=plan.with_choices(family=family), slack=8)


def test_a_failed_build_is_not_called_a_lost_race(tmp_path, monkeypatch):
    (compiler := tmp_path / "c++").write_text("#!/bin/sh\necho 'omp.h not found' >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path / "cache"))
    report = kernelwright.optimize(nn.Softmax(-1), (torch.randn(8, 64),), budget=1, baselines=["eager"]).report
    assert "omp.h not found" in report.build_failure and "Nothing beat PyTorch." not in report.notes
    assert "could not be built" in wording.outcome(report)
