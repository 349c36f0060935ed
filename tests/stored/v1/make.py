"""Usage: PYTHONPATH=CHECKOUT/src:CHECKOUT/tests python make.py OUT

Has the release in CHECKOUT write one file of each stored kind into the new folder OUT.
"""

import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch
from scripted_model import KERNEL, ScriptedModel, edit, fenced
from serving import RIGHT, TASK, WRONG, candidate, running_server

import kernelwright
from kernelwright import cli
from kernelwright.api.doctor import hardware_name
from kernelwright.core.version import source_digest
from kernelwright.suites.formats import open_suite
from kernelwright.tasks.libraries import libraries_digest
from kernelwright.toolchain import workers

CHECKOUT = Path(os.environ["PYTHONPATH"].split(os.pathsep)[0]).parent
PRAGMAS = ("application_id", "user_version")
CPU = "--device cpu --baselines eager"
KEPT = ("saved", "compiled", "searched", "bench", "dataset", "state", "cache/memory.sqlite", "cache/timings.sqlite")


def run(line):
    assert cli.run(line.split()) == 0, line


def write_all():
    probe = "def where(progress):\n    import kernelwright\n    return kernelwright.__file__\n"
    Path("probe.py").write_text(probe)
    assert Path(workers.call("probe:where")).is_relative_to(CHECKOUT), "the workers run another release"

    import perceptron

    fast = kernelwright.optimize(perceptron.Model().eval(), (torch.randn(128, 64),), budget=0, baselines=["eager"])
    fast.save("saved")
    run(f"optimize perceptron.py --out compiled --budget 2 {CPU}")
    plan = "vectorise\nTake the maximum of each row in one pass."
    script = [fenced(KERNEL.replace("at++", "at += 4")), edit("at += 4", "at++"), plan, fenced(KERNEL.replace("at++", "++at"))]
    with ScriptedModel(*script) as model:
        llm = f"--llm local --llm-url {model.url} --llm-parallel 1 --strategy plan --max-trials 3"
        run(f"optimize maxima.py --out searched {CPU} {llm}")
    run(f"bench suite --candidates candidates --out bench {CPU}")
    run("dataset compiled searched --out dataset --test-share 0")

    with ThreadPoolExecutor(2) as pool, running_server(Path()) as server:
        server.verdict(RIGHT, id="right"), server.verdict(WRONG, id="wrong")
        pool.submit(server.verdict, candidate("time.sleep(3600)", "import time"), id="cancelled")
        server.await_status("cancelled", "processing")
        server.http.delete("/tasks/cancelled")
        pool.submit(server.verdict, "import time\ntime.sleep(0.5)\n" + RIGHT, id="unfinished")
        server.await_status("unfinished", "pending", "processing")

    suite = open_suite("suite")
    files = [case.read() for case in suite.cases] + [each.read() for [each] in suite.samples(Path("candidates")).values()]
    return {
        "python": "{}.{}".format(*sys.version_info),
        "source_digest": source_digest(),
        "hardware": hardware_name("cpu"),
        "libraries_digest": libraries_digest([TASK, RIGHT]),
        "file_digests": {os.path.relpath(each.path): each.digest for each in files},
    }


def as_text(path):
    if path.suffix != ".sqlite":
        return path.read_text()
    with closing(sqlite3.connect(path)) as db:
        header = [f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};" for name in PRAGMAS]
        db.create_function("few_stamps", 1, few_stamps)
        if path.name == "trials.sqlite":
            db.execute("UPDATE imports SET record = few_stamps(record)")
        return "\n".join([*header, *db.iterdump(), ""])


def few_stamps(record):
    return json.dumps({"stamps": dict(list(json.loads(record)["stamps"].items())[:2])}, separators=(",", ":"))


def main(out):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(__file__).with_name("sources"), folder, dirs_exist_ok=True)
        os.chdir(folder)
        sys.path.append(folder)
        os.environ["KERNELWRIGHT_CACHE"] = f"{folder}/cache"
        origin = write_all()
        places = {folder: "/project", sys.prefix: "/venv", sys.base_prefix: "/python", str(CHECKOUT): "/checkout"}
        places[str(Path(__file__).parent)] = "/project"
        for path in (each for name in KEPT for each in (Path(name), *Path(name).rglob("*")) if each.is_file()):
            if path.suffix != ".html" and not path.name.startswith("."):
                text = re.sub("|".join(map(re.escape, places)), lambda found: places[found[0]], as_text(path))
                (out / path).parent.mkdir(parents=True, exist_ok=True)
                (out / path.with_suffix(path.suffix.replace("sqlite", "sql"))).write_text(text)
    (out / "origin.json").write_text(json.dumps(origin, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
