"""Suites from Parquet and JSONL files."""

import json

import pytest
import torch
from datasets import Dataset, DatasetDict

from kernelwright import cli, tasks
from kernelwright.core.errors import TaskError, UsageError
from kernelwright.core.policy import Policy
from kernelwright.rl.task_list import readers_of
from kernelwright.suites.formats import open_suite

TASK = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2

def get_inputs():
    return [torch.randn(4, 8)]
"""
BOOK = """\
import torch

class Scale(torch.nn.Module):
    def __init__(self, width, shift=1, by=1):
        super(Scale, self).__init__()
        self.numbers = width, shift, by

    def forward(self, x):
        return x * self.numbers[2]

def get_inputs():
    return [torch.rand([4, 4])]

def get_init_inputs():
    return [[], {'width': 4, 'by': 3}]
"""


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        Dataset.from_list(rows).to_parquet(path.open("wb"))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def problem(level, number, code=TASK):
    return {"code": code, "level": level, "name": f"{number}_Double", "problem_id": number}


def test_kernelbenchs_data_set_is_judged_as_its_folders_are(write, tmp_path, capsys):
    save(tmp_path / "hub/data/level_1-00000-of-00001.parquet", [problem(1, 10), problem(1, 9)])
    save(tmp_path / "hub/data/level_2-00000-of-00001.parquet", [problem(2, 9, "import torch")])
    save(tmp_path / "hub/notes.jsonl", [{"code": "200"}])
    cases = open_suite(str(tmp_path / "hub")).cases
    assert [case.name for case in cases] == ["level1/9_Double", "level1/10_Double", "level2/9_Double"]
    with pytest.raises(TaskError, match="defines no Model"):
        cases[2].read()
    write("run/level_1_problem_9_sample_0_kernel.py", "ModelNew = Model\n")
    line = f"bench {tmp_path}/hub --only level1/9 --candidates {tmp_path}/run --no-timing --out {tmp_path}/out --json"
    capsys.readouterr()
    assert cli.run(line.split()) == 0
    assert [each["verdict"] for each in json.loads(capsys.readouterr().out)["tasks"]] == ["accepted"]
    assert json.loads((tmp_path / "out/eval_results.json").read_text())["9"][0]["correctness"] is True


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_kernelbooks_classes_and_keywords(tmp_path, suffix):
    file = save(tmp_path / f"book [1]{suffix}", [{"python_code": BOOK, "entry_point": "Scale", "stars": 1}] * 2)
    readers = readers_of(file)
    assert list(readers) == ["1_Scale", "2_Scale"]
    assert tasks.load(readers["2_Scale"](), Policy()).reference(0).numbers == (4, 1, 3)


def test_splits_and_verls_nested_columns(tmp_path):
    row = {"reward_model": {"ground_truth": TASK.replace("Model", "Net")}, "extra_info": {"entry_point": "Net"}}
    named = [row | {"name": "../a"}] * 2
    save(tmp_path / "test.parquet", named), save(tmp_path / "train.jsonl", [row])
    readers = readers_of(tmp_path)
    assert list(readers) == ["test/.._a", "test/.._a-2", "train/3_Net"]
    assert tasks.load(readers["train/3_Net"](), Policy()).reference(0)(torch.ones(1)) == 2


def test_an_environment_takes_a_loaded_data_set():
    rows = Dataset.from_list([problem(1, 1), problem(1, 2)])
    assert readers_of(rows.select([1]))["level1/2_Double"]().source == TASK
    for bad, message in ((DatasetDict(a=rows), "several splits"), (rows.remove_columns("code"), "no tasks' sources")):
        with pytest.raises(UsageError, match=message):
            readers_of(bad)


@pytest.mark.parametrize(("suffix", "encode"), [(".parquet", json.dumps), (".jsonl", lambda value: value)])
def test_sol_execbenchs_rows(tmp_path, suffix, encode):
    def row(name, axis):
        tensor = {"shape": [axis], "dtype": "float32"}
        workloads = [{"uuid": str(size), "axes": {axis: size}, "inputs": {name: {"type": "random"}}} for size in (3, 5)]
        nested = {"axes": {axis: {"type": "var"}}, "inputs": {name: tensor}, "outputs": {"y": tensor}}
        fields = {key: encode(value) for key, value in (nested | {"workloads": workloads}).items()}
        return fields | {
            "name": name,
            "reference": f"def run({name}):\n    return -{name}",
            "custom_inputs_entrypoint": "",
        }

    cases = open_suite(
        save(tmp_path / f"L1{suffix}", [row("a", "M"), row("b", "N") | {"reference": "def ("}, row("c", "K")])
    ).cases
    assert [case.name for case in cases] == ["a/1", "a/2", "b", "c/1", "c/2"]
    assert tasks.load(cases[4].read(), Policy()).inputs(0)[0][0].shape == (5,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", '{"code": \n', "Cannot read the data set"),
        ("a.jsonl", "", "Cannot read the data set"),
        ("a.jsonl", '{"text": "hello"}\n', "Its columns are: text"),
    ],
)
def test_a_bad_file_is_explained(write, name, content, message):
    with pytest.raises(UsageError, match=message):
        open_suite(str(write(name, content)))
