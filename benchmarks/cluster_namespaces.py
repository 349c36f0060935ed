"""Runs `bench` on a head and two nodes, each in a network namespace of its own, and pulls one node's cable mid-run.

That node lives on and finishes its work, but nobody hears it. It needs bubblewrap and iproute2. The three are joined by
a bridge inside bubblewrap's empty network, which has no route out.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from loopback_ray import is_sealed, loopback_cluster, run_sealed
from serving import RIGHT, TASK, WRONG, until

from kernelwright.toolchain import locks, processes

NETWORK = "192.0.2"
HELD = """import ctypes, os, time
ctypes.CDLL(None).prctl(15, b"held")
while not os.path.exists({go!r}):
    time.sleep(0.05)
"""


def ip(line, inside=None):
    subprocess.run([*(["nsenter", "-t", str(inside), "-n"] if inside else []), "ip", *line.split()], check=True)


def be_node(head, address):
    """`ray start --address` refuses the setting that keeps Ray from looking for a route out, so this is its core."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    subprocess.run(["mount", "-t", "tmpfs", "none", locks.folder()], check=True)  # as another machine's would be
    print(flush=True)
    sys.stdin.readline()  # until it has its cable
    settings = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 150 << 20, "include_log_monitor": False}
    Node(RayParams(gcs_address=head, node_ip_address=address, node_manager_port=0, **settings), head=False)
    print(flush=True)
    sys.stdin.read()


def add_node(head, number):
    command = ["unshare", "--net", "--mount", sys.executable, __file__, head, f"{NETWORK}.{number}"]
    node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    node.stdout.readline()
    ip(f"link add cable{number} type veth peer name eth0 netns {node.pid}")
    ip(f"link set cable{number} master switch up")
    for line in (f"address add {NETWORK}.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
        ip(line, inside=node.pid)
    print(file=node.stdin, flush=True)
    node.stdout.readline()  # two that start at once would take the same socket's name
    return node


def is_held(node):
    names = (Path(f"/proc/{pid}/comm") for pid in processes.descendants(node.pid))
    return any(subprocess.run(["grep", "-qs", "^held", name]).returncode == 0 for name in names)


def cut_one_off(folder):
    import ray

    for number, source in enumerate([RIGHT, WRONG] * 2):
        for kind, text in {"suite": TASK, "candidates": HELD.format(go=str(folder / "go")) + source}.items():
            (folder / kind).mkdir(exist_ok=True)
            (folder / kind / f"t{number}.py").write_text(text)
    with loopback_cluster() as cluster:
        for line in ("link add switch type bridge", f"address add {NETWORK}.1/24 dev switch", "link set switch up"):
            ip(line)
        cluster.add_node(num_cpus=0, node_ip_address=f"{NETWORK}.1")
        nodes = [add_node(cluster.address, number) for number in (2, 3)]
        ray.init(cluster.address, logging_level="ERROR", log_to_driver=False)

        def alive():
            return sorted(each["NodeManagerAddress"] for each in ray.nodes() if each["Alive"])

        until(lambda: len(alive()) == 3)
        print(f"Nodes: {', '.join(alive())}", flush=True)
        line = f"bench suite --candidates candidates --out out --device cpu --no-timing --json --ray {cluster.address}"
        run = subprocess.Popen(
            [sys.executable, "-m", "kernelwright", *line.split()], cwd=folder, stdout=subprocess.PIPE
        )
        until(lambda: run.poll() is not None or all(map(is_held, nodes)))
        ip("link set cable3 down")
        cut = time.monotonic()
        (folder / "go").touch()
        while len(alive()) == 3 and run.poll() is None:
            time.sleep(1)
        print(f"{time.monotonic() - cut:.0f} s after the cut, the head gave the node up", flush=True)
        verdicts = [(each["name"], each["verdict"]) for each in json.loads(run.communicate()[0])["tasks"]]
        print(f"{time.monotonic() - cut:.0f} s after the cut: {verdicts}. Nodes: {', '.join(alive())}")
        assert verdicts == [("t0", "accepted"), ("t1", "rejected"), ("t2", "accepted"), ("t3", "rejected")]
        assert len((folder / "out" / "journal.jsonl").read_text().splitlines()) == 4 and len(alive()) == 2
        print("Each task was judged rightly, and counted once.")


if __name__ == "__main__":
    if sys.argv[1:] and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0":
        be_node(*sys.argv[1:])
    elif is_sealed():
        with tempfile.TemporaryDirectory() as scratch:
            cut_one_off(Path(scratch))
    else:
        sys.exit(run_sealed([sys.executable, __file__], as_root=True).returncode)
