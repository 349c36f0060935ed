"""Reports, trial stores, journals, the search's memory and data sets in format version 1 open whole."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from scripted_model import KERNEL, ScriptedModel, fenced

from kernelwright import reports
from kernelwright.core.task import Candidate, Task
from kernelwright.store import Store
from kernelwright.suites import runner

CPU = "--device cpu --baselines eager"
OPAQUE_MAXIMA = """\
import torch

@torch.library.custom_op("opaque::last_after_sort", mutates_args=())
def last(x: torch.Tensor) -> torch.Tensor:
    return x.sort(1).values[:, -1].clone()

last.register_fake(lambda x: x.new_empty(len(x)))

class Model(torch.nn.Module):
    def forward(self, x):
        return last(x)

def get_inputs():
    return [torch.randn(20, 1000)]
"""
"""The compiler writes no kernel for it, so a model's first request is for a whole one."""
BENCH = f"bench suite --candidates candidates --out bench {CPU}"


def assert_holds(new, old):
    """All that was stored is there. Records may have gained fields."""
    if isinstance(old, dict):
        for name in old:
            assert_holds(new[name], old[name])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def as_json(records):
    return [json.loads(each.model_dump_json()) for each in records]


def rows(path, table, columns="key, record"):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(f"SELECT {columns} FROM {table} ORDER BY id").fetchall()


def lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("run", "shown"),
    [
        ("saved", ["linear_relu_abs_kernel", "pack_kernel"]),
        ("compiled", ["perceptron", "linear_relu_abs_kernel"]),
        ("searched", ["cpp written by local", "kernels.maxima"]),
        ("bench", ["right", "gave a wrong answer"]),
    ],
)
def test_a_report_is_read_whole_and_rendered(kernelwright, run, shown):
    path = Path(run, "report.json")
    text = path.read_text()
    assert_holds(as_json([reports.read_run(path)]), [json.loads(text)])
    kernelwright(f"report {run}")
    page = Path(run, "report.html").read_text()
    assert [each for each in shown if each not in page] == []
    [first, *_] = json.loads(text).get("tasks") or [json.loads(text)]
    assert f"{first['speedup']:.2f}" in page and path.read_text() == text


@pytest.mark.parametrize("path", ["compiled/trials.sqlite", "searched/trials.sqlite", "cache/timings.sqlite"])
def test_every_trial_and_result_of_a_store_is_read_whole(path):
    trials, results = dict(rows(path, "trials")), rows(path, "results", "key, source, report")
    imports, store = dict(rows(path, "imports")), Store(Path(path))
    assert trials and bool(results) == bool(imports) == ("trials" in path)
    assert_holds(as_json(map(store.find, trials)), list(map(json.loads, trials.values())))
    assert_holds(as_json(map(store.imports, imports)), list(map(json.loads, imports.values())))
    for key, source, report in results:
        assert store.find_result(key)[0] == source
        assert_holds(as_json(store.find_result(key)[1:]), [json.loads(report)])


def test_a_models_attempts_and_exchanges_are_read_whole():
    path = Path("searched/trials.sqlite")
    attempts, exchanges = rows(path, "attempts"), rows(path, "exchanges")
    [search], store = {key for key, _ in attempts}, Store(path)
    latest = {each["number"]: each for each in (json.loads(record) for _, record in attempts)}
    assert (len(latest), len(exchanges)) == (3, 4)
    assert_holds(as_json(store.attempts(search)), list(latest.values()))
    assert_holds(as_json(store.exchanges(search)), [json.loads(record) for _, record in exchanges])


def test_a_new_search_adds_to_the_store_and_shows_the_model_what_the_memory_holds(kernelwright, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(Path("cache").absolute()))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    Path("other.py").write_text(OPAQUE_MAXIMA)
    files = {
        "searched/trials.sqlite": "attempts",
        "cache/memory.sqlite": "precedents",
        "cache/timings.sqlite": "trials",
    }
    before = {path: rows(path, table) for path, table in files.items()}
    with ScriptedModel(fenced(KERNEL.replace("most", "peak")), "tile\nIn blocks.", "No code.") as model:
        llm = f"--llm local --llm-url {model.url} --llm-parallel 1 --strategy plan --max-trials 2"
        assert kernelwright(f"optimize other.py --out searched {CPU} {llm}")["llm"]["accepted"] == 1
    assert "float most = x[0];" in model.prompts[0]
    assert "(paid 1 of 1 times)" in model.prompts[1]
    for path, table in files.items():
        after = rows(path, table)
        assert len(after) > len(before[path]) and after[: len(before[path])] == before[path]


def test_the_memory_is_read_whole():
    path = Path("cache/memory.sqlite")
    for table in ("precedents", "payoffs"):
        [(_, record)] = rows(path, table)
        assert_holds(as_json(getattr(Store(path), table)("cpp", "indexing", 10)), [json.loads(record)])


def test_bench_resumes_from_the_journal(kernelwright, monkeypatch, origin):
    """A verdict is kept only for the code, hardware, libraries and paths that gave it, so those are as they were."""
    monkeypatch.setattr(runner, "source_digest", lambda: origin["source_digest"])
    monkeypatch.setattr(runner, "hardware_name", lambda device: origin["hardware"])
    monkeypatch.setattr(runner, "libraries_digest", lambda sources: origin["libraries_digest"])
    for kind in (Task, Candidate):
        monkeypatch.setattr(kind, "digest", property(lambda each: origin["file_digests"][os.path.relpath(each.path)]))
    before = lines("bench/journal.jsonl")
    assert_holds(kernelwright(BENCH)["tasks"], [each["outcome"] for each in before])
    assert lines("bench/journal.jsonl") == before


def test_a_later_release_judges_again_and_keeps_the_journals_lines(kernelwright):
    before = lines("bench/journal.jsonl")
    assert [each["verdict"] for each in kernelwright(BENCH)["tasks"]] == ["accepted", "rejected"]
    after = lines("bench/journal.jsonl")
    assert len(after) == 4 and after[:2] == before


def test_the_runs_give_the_same_data_set_in_its_own_folder(kernelwright):
    summary = json.loads(Path("dataset/dataset.json").read_text())
    before = {path: lines(path) for path in Path("dataset").glob("*/*.jsonl")}
    assert_holds(kernelwright("dataset compiled searched --out dataset --test-share 0"), summary)
    assert len(before) == 3 and set(Path("dataset").glob("*/*.jsonl")) == set(before)
    for path, old in before.items():
        for new_row, old_row in zip(lines(path), old, strict=True):
            del old_row["prompt"]  # it follows the release's templates
            assert_holds(new_row, old_row)
            assert new_row["in_model"] is False and "class Model" in new_row["prompt"][-1]["content"]
