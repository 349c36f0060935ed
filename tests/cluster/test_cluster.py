"""Kinds and addresses, which need no cluster; and the scenarios, on a real one."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from loopback_ray import can_seal, run_sealed
from serving import RIGHT, TASK
from system_packages import lacks

from kernelwright import cli
from kernelwright.cluster import connection
from kernelwright.cluster.kinds import ACCELERATOR_LABEL, KIND_LABEL, choose, kinds_among
from kernelwright.core.errors import UsageError


@pytest.mark.needs("bubblewrap")
def test_the_scenarios_on_a_real_cluster():
    if not can_seal():
        lacks("bubblewrap, with the right to make namespaces")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("scenarios.py")]
    run = run_sealed(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1200)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout[-20_000:]


def node(cores, gpus=0, alive=True, **labels):
    names = {"kind": KIND_LABEL, "accelerator": ACCELERATOR_LABEL}
    labels = {names[name]: value for name, value in labels.items()}
    return {"Alive": alive, "Resources": {"CPU": cores, "GPU": gpus}, "Labels": labels}


def test_a_node_with_amd_gpus_is_a_cpu():
    kinds = kinds_among([node(64, 8, accelerator="AMD-Instinct-MI300X-OAM"), node(16, 1, accelerator="A100")])
    assert [(kind.name, kind.count) for kind in kinds] == [("A100", 1), ("cpu", 1)]
    assert choose(kinds, "cpu").selector == {ACCELERATOR_LABEL: "!in(A100)"}


def test_kinds_come_from_labels_and_the_most_numerous_gpu_is_the_default():
    kinds = kinds_among(
        [
            node(0),
            node(8),
            node(16, 1, accelerator="A100"),
            node(16, 1, accelerator="A100", kind="A100-40G"),
            node(64, 8, accelerator="H100"),
            node(24, 8, accelerator="H100"),
            node(64, 8, alive=False, accelerator="B200"),
        ]
    )
    assert [(kind.name, kind.count) for kind in kinds] == [("H100", 16), ("A100", 1), ("A100-40G", 1), ("cpu", 1)]
    assert [choose(kinds, asked).name for asked in (None, "cuda", "a100", "cpu")] == ["H100", "H100", "A100", "cpu"]
    assert choose(kinds, "A100").selector == {ACCELERATOR_LABEL: "A100", KIND_LABEL: "!in(A100-40G)"}
    assert [kind.usual_jobs for kind in kinds] == [1, 4, 4, 1]
    with pytest.raises(UsageError, match="H100, A100, A100-40G, cpu"):
        choose(kinds, "B200")


def test_hosts_of_gpus_stand_in_where_there_is_no_cpu_node():
    assert choose(kinds_among([node(8, 1)]), "cpu").share(1) == {"num_gpus": 0, "num_cpus": 8}


@pytest.mark.parametrize("address", ["local", "", "ray://localhost:10001", "localhost", "localhost:99999", "auto"])
def test_no_address_can_start_a_head(address, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(UsageError, match="not the address of a running Ray cluster"):
        connection.connect(address)


def test_a_silent_address_and_a_missing_extra_are_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(UsageError, match="No Ray cluster answers"):
            connection.connect(address)
        ours.listen()
        with pytest.raises(UsageError, match="Install the `ray` extra"):
            connection.connect(address)


def test_compare_needs_no_ray(write, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    files = [str(write("task.py", TASK)), str(write("right.py", RIGHT))]
    assert cli.run(["compare", *files, "--device", "cpu", "--no-timing"]) == 0
    assert capsys.readouterr().out.split()[-5:-3] == ["cpu", "accepted"]
