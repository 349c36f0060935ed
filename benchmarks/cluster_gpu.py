"""Runs `compare` and `optimize` on a Ray cluster whose one worker has this machine's GPU. It needs bubblewrap.

With the argument `cpu`, the worker has none.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from loopback_ray import is_sealed, loopback_cluster, run_sealed
from serving import RIGHT, TASK, WRONG


def on_cluster(folder, device):
    for name, source in {"task": TASK, "right": RIGHT, "wrong": WRONG}.items():
        (folder / f"{name}.py").write_text(source)
    with loopback_cluster() as cluster:
        cluster.add_node(num_cpus=0)
        cluster.add_node(num_cpus=os.cpu_count(), num_gpus=int(device == "cuda"))

        def run(line):
            options = f"--device {device} --baselines eager --json --ray {cluster.address}"
            command = [sys.executable, "-m", "kernelwright", *f"{line} {options}".split()]
            return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)

        for name, wanted in {"right": "accepted", "wrong": "rejected"}.items():
            [found] = run(f"compare task.py {name}.py")["kinds"]
            print(f"{name}.py on the kind {found['kind']}: {found['verdict']}. {found['reason'][:100]}", flush=True)
            assert found["verdict"] == wanted
        report = run("optimize task.py --out fast --set rows=65536 --budget 5")
        print(f"optimize on {report['hardware']}: {report['method']}, at {report['speedup']:.2f}x")
        assert report["verdict"] == "accepted" and report["target"]["device"].startswith(device)
        assert report["plan"]["steps"] and (folder / "fast" / "model_new.py").exists()


if __name__ == "__main__":
    if not is_sealed():
        sys.exit(run_sealed([sys.executable, __file__, *sys.argv[1:]]).returncode)
    with tempfile.TemporaryDirectory() as scratch:
        on_cluster(Path(scratch), "cpu" if sys.argv[1:] == ["cpu"] else "cuda")
