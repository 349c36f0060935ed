import subprocess
import sys

import pytest

from kernelwright import tasks
from kernelwright.core.errors import TaskError, UsageError
from kernelwright.core.policy import Policy

TASK = """\
import torch
label = "é"; rows = 2 * 3  # a comment
height = width = 4
low, high = 1, 2
shape = (rows, width)
window = [3, 3]

class Model(torch.nn.Module):
    def forward(self, x):
        return x + 1

def get_inputs():
    return [torch.rand(shape)]

if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""


def load(path, sizes=None):
    return tasks.load(tasks.read_task(path, sizes), Policy())


@pytest.mark.parametrize(
    "data",
    [
        TASK.replace("\n", "\r\n").encode(),
        TASK.replace("\n", "\r").encode(),
        TASK.encode("utf-8-sig"),
        TASK.encode("utf-16"),
        TASK.encode("utf-16-be"),
        TASK.encode("utf-32"),
        TASK.encode("cp1252"),
        ("# -*- coding: cp437 -*-\n" + TASK).encode("cp437"),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "utf-16-no-bom", "utf-32", "undeclared", "declared"],
)
def test_a_task_loads_however_it_was_saved(write, data):
    loaded = load(write("task.py", data), {"rows": 5})
    assert loaded.namespace["label"] == "é"
    assert loaded.inputs(0)[0][0].shape == (5, 4)


@pytest.mark.parametrize("name", ["torch.py", "random.py", "1 my task (copy).py", "[red]é.PY", "no_suffix"])
def test_a_task_loads_however_it_was_named(write, name):
    write("math.py", TASK)
    task = tasks.read_task(write(name, "import random\nfrom math import pi\n" + TASK))
    assert task.siblings == {}
    assert tasks.load(task, Policy()).inputs(0)[0][0].shape == (6, 4)


def test_sizes_are_the_literals(write):
    task = tasks.read_task(write("task.py", TASK))
    assert tasks.sizes(task) == {"rows": 6, "height": 4, "width": 4, "low": 1, "high": 2, "window": (3, 3)}


def test_resizing_changes_only_the_names_given_and_what_derives_from_them(write):
    task = tasks.read_task(write("task.py", TASK), {"width": 9, "high": 7, "window": (5, 5)})
    values = tasks.load(task, Policy()).namespace
    assert [values[name] for name in ("height", "low", "high", "shape", "window")] == [4, 1, 7, (6, 9), [5, 5]]
    assert "# a comment" in task.source
    assert tasks.sizes(tasks.resized(task, {"width": 3}))["width"] == 3


def test_an_unknown_size_suggests_the_nearest(write):
    with pytest.raises(UsageError, match="Did you mean width"):
        tasks.read_task(write("task.py", TASK), {"widht": 1})


def test_settings_take_arithmetic_but_no_code():
    assert tasks.parse_setting("n = 2**10") == ("n", 1024)
    assert tasks.parse_setting("shape=8,-1") == ("shape", (8, -1))
    for text in ("n", "n=", "=3", "n=open('x')", "n=9**9**9", "n=1//0"):
        with pytest.raises(UsageError, match="NAME=VALUE"):
            tasks.parse_setting(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("x = (\n", "line 1: syntax error"),
        ("x = 1\n", "defines no Model"),
        ("class ModelNew: pass\n", "looks like a candidate"),
        ("class Model: pass\n", "no get_inputs"),
        (b"\x7fELF\x02\0\0\0", "not a text file"),
        ("x = " + "(" * 300 + ")" * 300, "limit of 200"),
        ("x = " + "+1" * 100_000, "nested past the limit"),
        (b"#" * (9 << 20), "limit of 8 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_cause(write, text, message):
    with pytest.raises(TaskError, match=message):
        tasks.read_task(write("task.py", text))


def test_a_candidate_with_a_syntax_error_is_still_read(write):
    assert tasks.read_candidate(write("new.py", "def (")).source == "def ("


def test_reading_imports_no_torch(write):
    code = "import sys, kernelwright.tasks as t; t.read_task(sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, write("task.py", TASK)]).returncode == 0


@pytest.fixture
def task_with_siblings(write):
    write("a/helpers.py", "from pkg.deep import (\n    TWO,\n)\nNOTE = '''a \\\\ b'''\ndef scale(x): return x * TWO\n")
    write("a/pkg/__init__.py", "")
    write("a/pkg/deep.py", "from .leaf import ONE\nTWO = ONE + 1\n")
    write("a/pkg/leaf.py", "ONE = 1\n")
    write("a/loose/late.py", "THREE = 3\n")
    write("a/statistics.py", "def shift(x): return x + 1\n")
    write("a/unused.py", "raise SystemExit\n")
    return write(
        "a/task.py",
        '''\
        #!/usr/bin/env python
        # coding: latin-1
        """Docstring."""
        from __future__ import annotations
        import torch, helpers, pkg.deep
        from statistics import shift

        class Model(torch.nn.Module):
            def forward(self: Model, x: Undefined) -> Undefined:
                from loose import late  # kept comment
                return shift(helpers.scale(x)) * pkg.deep.TWO * late.THREE

        def get_inputs():
            return [torch.ones(1)]

        if __name__ == "__main__":
            import unused
        ''',
    )


def test_files_beside_a_task_are_collected_and_stay_private(task_with_siblings):
    task = tasks.read_task(task_with_siblings)
    assert "unused.py" not in task.siblings
    assert tasks.load(task, Policy()).reference(0)(1) == 18
    assert "helpers" not in sys.modules


def test_standalone_source_runs_with_the_files_gone(task_with_siblings, write):
    text = tasks.standalone_source(tasks.read_task(task_with_siblings))
    assert "# kept comment" in text
    assert "__main__" not in text
    check = "assert Model()(1) == 18 and helpers.NOTE == 'a \\\\ b' and 'kernelwright' not in sys.modules"
    subprocess.run([sys.executable, write("b/pasted.py", f"import sys\n{text}\n{check}")], check=True)


def test_a_long_chain_of_elif_is_read():
    chain = "if 0: pass\n" + "elif 0: pass\n" * 1200 + "else: rows = 3\n"
    source = f"import torch\n{chain}class Model(torch.nn.Module): pass\ndef get_inputs(): return []\n"
    assert "rows" in tasks.settable_names(tasks.task_from_source(source, "task"))
