"""Curation. So that it does not hang on this machine's clock, the stores hold verdicts with stated speeds."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from scripted_model import edit, fenced

from kernelwright import languages, tasks
from kernelwright.compiler.emit.module import plain_source
from kernelwright.core.attempts import Attempt, Exchange
from kernelwright.core.verdict import Verdict
from kernelwright.dataset.sections import task_in, without_task
from kernelwright.dataset.splits import family_of
from kernelwright.llm.replies import candidate_in
from kernelwright.search.llm.assembly import assemble
from kernelwright.search.llm.facts import Facts
from kernelwright.store import STORE_FILE, Store

FACTS = Facts(**dict.fromkeys(Facts.model_fields, "") | {"ops": (), "call": "[]", "set_up": "()"})
CPP = languages.find("cpp")
EXPORT = "dataset runs --test-share 0"


def task(expression="torch.relu(x) * 2", rows=8):
    return (
        f"import torch\n\nclass Model(torch.nn.Module):\n    def forward(self, x):\n        return {expression}\n\n"
        f"def get_inputs():\n    return [torch.randn({rows}, 4)]\n"
    )


def code(label):
    return f"LABEL = {label!r}\nclass ModelNew(Model): ...\n"


def label(turn):
    return turn[0]["content"].partition("LABEL = '")[2].partition("'")[0]


def timed(speed, spread=0.01, **fields):
    if not speed:
        return Verdict(verdict="rejected", fault="numerical", reason="It gave a wrong answer")
    times = {"time_ms": 1 / speed, "baselines_ms": {"eager": 1}, "kernel_share": 1}
    interval = {"eager": (speed * (1 - spread), speed * (1 + spread))}
    return Verdict(verdict="accepted", reason="Right", speedup_intervals=interval, **times | fields)


class Run:
    """A search's store, as `optimize --llm` fills it."""

    def __init__(self, name, source=None):
        Path("runs", name).mkdir(parents=True)
        self.store, self.count = Store(Path("runs", name, STORE_FILE)), 0
        self.task = tasks.task_from_source(source or task(), name)

    def add(self, text, verdict, parent=None, reasoning="", reply=None, origin="model", **fields):
        self.count += 1
        source = assemble(text, self.task, FACTS, CPP).source
        known = {"search": "s", "number": self.count, "task": self.task.name, "language": "cpp", "origin": origin}
        parents = (parent,) if parent else ()
        self.store.append_attempt(Attempt(code=text, source=source, verdict=verdict, parents=parents, **known | fields))
        if origin == "model":
            asked = {"purpose": "improve" if parent else "write", "model": "m", "system": "", "prompt": "OTHER TASKS"}
            answer = {"reply": reply or fenced(text), "reasoning": reasoning}
            self.store.append_exchange(Exchange(search="s", attempt=self.count, **asked, **answer))
        return self.count


def test_the_example_is_the_least_reasoned_of_the_fastest(kernelwright):
    run = Run("a")
    run.add(code("long"), timed(3), reasoning="hm " * 100)
    run.add(code("brief"), timed(2.9), reasoning="Fuse it.")
    run.add(code("slow"), timed(2))
    run.add(code("lazy"), timed(9, kernel_share=0))
    run.add(code("heir"), timed(3), parent=1)  # its parent's reasoning counts
    Run("b", task("x.exp()")).add(code("slower than PyTorch"), timed(0.8))
    (row,) = kernelwright(EXPORT).rows("supervised")
    assert row["completion"] == [
        {"role": "assistant", "content": f"<think>\nFuse it.\n</think>\n\n{fenced(code('brief')).strip()}"}
    ]
    assert (row["task"], row["task_source"], row["author"], row["speedup"]) == ("a", task(), "m", 2.9)
    assert task().strip() in row["prompt"][1]["content"] and "OTHER TASKS" not in str(row)
    assert len(kernelwright(f"{EXPORT} --min-speedup 0.5").rows("supervised")) == 2


def test_steps_are_repairs_and_clear_gains(kernelwright):
    run = Run("a")
    wrong = run.add(code("wrong"), timed(0))
    right = run.add(code("right"), timed(2), wrong, "An edit will do.", edit("wrong", "right"), plan="Mend the tail.")
    run.add(code("slower"), timed(1.5), right)
    run.add(code("noise"), timed(2.2, spread=0.2), right)
    run.add(code("still wrong"), timed(0), wrong)
    faster = run.add(code("faster"), timed(4), right, reasoning="Of the current file")
    run.add(code("tuned"), timed(8), faster, origin="tuner")
    done = kernelwright(EXPORT)
    repair, gain = sorted(done.rows("steps"), key=lambda row: row["speedup"])
    assert [(row["parent_speedup"], row["speedup"]) for row in (repair, gain)] == [(0, 2), (2, 4)]
    assert all(part in repair["prompt"][1]["content"] for part in (code("wrong"), "wrong answer", "Mend the tail."))
    assert candidate_in(repair["completion"][0]["content"], code("wrong")) == code("right")
    assert "2.00x over eager" in gain["prompt"][1]["content"] and label(gain["completion"]) == "faster"
    (best,) = done.rows("supervised")
    assert (label(best["completion"]), best["author"]) == ("tuned", "m") and "current file" not in str(best)


def test_each_beaten_candidate_is_in_one_pair(kernelwright):
    run = Run("a")
    for name, verdict in [("best", timed(4)), ("tie", timed(3.99)), ("slow", timed(2)), ("wrong", timed(0))]:
        run.add(code(name), verdict, reasoning="Some thought")
    run.add(code("lazy"), timed(9, kernel_share=0))
    run.add(code("unjudged"), Verdict(verdict="error", reason="The device was lost"))
    rows = kernelwright(EXPORT).rows("preferences")
    flaws = {label(row["rejected"]): row["rejected_for"] for row in rows}
    assert flaws == {"slow": "slower", "wrong": "numerical", "lazy": "no_kernel"} and len(rows) == 3
    assert {label(row["chosen"]) for row in rows} >= {"best", "tie"} and "Some thought" not in str(rows)


def test_duplicates_and_degenerate_tasks_are_dropped_across_runs(kernelwright):
    first, copy = Run("a"), Run("copy", f"# A comment.\n{task()}")
    first.add(code("same"), timed(2))
    first.add(code("same"), None, duplicate_of=1)
    first.add(code("lucky"), timed(9))
    first.add("", timed(0))
    copy.add(f"# Mine.\n{code('same')}", timed(3))
    copy.add(code("lucky"), timed(0))
    Run("zero", task("x * 0")).add(code("zeros"), timed(50, degenerate=True))
    Run("zero again", task("x * 0")).add(code("other"), timed(5))
    done = kernelwright(f"{EXPORT} runs/a runs/a/{STORE_FILE}")
    assert (done.json["candidates"], done.json["dropped"]) == (8, {"degenerate": 2, "duplicate": 3, "no_code": 1})
    assert [(label(row["completion"]), row["speedup"]) for row in done.rows("supervised")] == [("same", 2)]


def test_no_task_is_in_both_splits_whatever_its_sizes_and_names(kernelwright):
    ops = ["exp", "sin", "cos", "abs", "tanh", "relu", "sqrt", "erf", "log", "neg"]
    for op in ops:
        variant = task(f"-0.5 * x.{op}()", rows=64).replace("(self, x)", "(self, y)").replace(" x.", " y.")
        for run in (Run(op, task(f"torch.{op}(x) * 2")), Run(f"{op} at another size", variant)):
            run.add(code("fast"), timed(2), run.add(code("wrong"), timed(0)))

    def ops_in(split):
        done = kernelwright("dataset runs --test-share 0.5")
        return {row["task"].split()[0] for kind in done.json["rows"] for row in done.rows(kind, split)}

    train, test = ops_in("train"), ops_in("test")
    assert train and test and sorted([*train, *test]) == sorted(ops)
    Run("later", task("x.cumsum(0)")).add(code("fast"), timed(2))
    assert ops_in("test") - {"later"} == test
    assert kernelwright(EXPORT).json["tasks"] == {"train": 21, "test": 0} and not list(Path("dataset").glob("*/test*"))


def test_a_family_never_changes():
    """Or a later release would move tasks from one split to the other."""
    assert family_of(task()) == family_of(task("torch.nn.ReLU()(x).mul(3)")) == "a4c082749d19"


def test_users_text_stays_text(kernelwright):
    odd = '"""{{ 7 * 7 }} größe \u2028 \\n\n# ---- Kernels ----\n```\n"""\n'
    Run("naïve [b]", odd + task()).add(odd + code("x"), timed(2), origin="agent")
    (row,) = kernelwright(EXPORT).rows("supervised")
    assert (row["task"], row["task_source"]) == ("naïve [b]", odd + task()) and odd in row["prompt"][1]["content"]
    assert candidate_in(row["completion"][0]["content"]) == odd + code("x")


@pytest.mark.parametrize("top", ["", "functools = '''\\\\'''\n"], ids=["pasted", "quoted"])
def test_the_task_is_found_in_the_compilers_file(top):
    source = plain_source(top + task(), compiled=True)
    assert task_in(source) == top + task() and task_in(plain_source("")) is None
    assert ("def get_inputs" in without_task(source, top + task())) == bool(top)


def newer(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")


def damaged(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE attempts SET record = '{'")


@pytest.mark.parametrize(
    ("line", "harm", "complaint"),
    [
        ("dataset", None, "No run is named"),
        ("dataset runs nowhere", None, "no run at nowhere"),
        ("dataset dataset", None, "holds no trials.sqlite"),
        ("dataset runs --test-share 10", None, "from 0 to 1"),
        ("dataset runs --min-speedup nan", None, "--min-speedup"),
        ("dataset runs --min-speedup 50", None, "No row comes of the 1 candidates"),
        ("dataset runs --device cpu", None, "Add --compose"),
        ("dataset runs --out dataset/dataset.json", None, "it is a file"),
        ("dataset runs", lambda path: path.write_text("Some notes. " * 20), "Cannot read the store"),
        ("dataset runs", newer, "format 99"),
        ("dataset runs", damaged, "damaged"),
        ("dataset runs", lambda path: Path("dataset/dataset.json").unlink(), "would be replaced"),
        ("dataset runs", lambda path: Path("dataset/dataset.json").write_text("[]"), "would be replaced"),
    ],
)
def test_bad_input_is_explained_and_loses_nothing(kernelwright, line, harm, complaint):
    run = Run("a")
    run.add(code("fast"), timed(2))
    stored, before = run.store.path.read_bytes(), kernelwright(EXPORT).rows("supervised")
    assert run.store.path.read_bytes() == stored
    if harm:
        harm(run.store.path)
    done = kernelwright(line)
    assert done.code == 2 and complaint in done.json["reason"]
    assert done.rows("supervised") == before != []
