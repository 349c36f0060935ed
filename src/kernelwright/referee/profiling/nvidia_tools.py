"""Runs a candidate once more under compute-sanitizer or Nsight Compute, in a confined interpreter of its own."""

import csv
import json
import os
import pickle
import re
import shutil
import statistics
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.core.profile import Profile
from kernelwright.core.record import Progress
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Probe, Verdict
from kernelwright.referee.calls.execution import Call, Effects, weights_of
from kernelwright.referee.calls.inputs import Inputs
from kernelwright.referee.isolation import access
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.isolation.module_worker import confined_worker, memory_limit, triton_cache_folder
from kernelwright.toolchain import device, sandbox, unlisted_imports
from kernelwright.toolchain.channel import Channel
from kernelwright.toolchain.readable import Readable

COUNTERS = (
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "sm__inst_executed_pipe_tensor.avg.pct_of_peak_sustained_active",
    "lts__t_sector_hit_rate.pct",
    "launch__registers_per_thread",
)
START_S = 20
"""Allowed for starting Python and importing torch under a tool."""
FINISHED = "kernelwright: the call finished"
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import call_once; call_once(sys.argv[1])"


def sanitize(task: Task, candidate: Candidate, policy: Policy, verdict: Verdict, progress: Progress) -> Verdict:
    """The verdict, with compute-sanitizer's checks of memory accesses and of shared-memory races added."""
    program = _find("compute-sanitizer")
    if policy.device == "cpu" or program is None:
        reason = "it checks only GPU code" if policy.device == "cpu" else "it is not installed"
        return verdict.with_(warnings=(*verdict.warnings, f"compute-sanitizer was not run: {reason}."))
    reads = access.with_inputs(task, candidate, policy)
    for tool in ("memcheck", "racecheck"):
        name = f"compute-sanitizer's {tool}"
        progress(f"Running {name}")
        command = [program, "--tool", tool, "--print-limit", "3", "--report-api-errors", "no", "--show-backtrace", "no"]
        command += ["--kernel-name-exclude", "kns=_ZN2at", "--launch-timeout", "0"]  # torch imports slowly
        log = _run_under(command, reads, task, candidate, policy)
        if finding := re.search(r"^=+ ((?:Invalid|Misaligned|Error: Race).*(?:\n=+ {2,}.*){0,3})", log, re.MULTILINE):
            detail = " ".join(finding[1].replace("=", " ").split())[:600]
            return Verdict(
                verdict="rejected",
                reason=f"{name} found: {detail}",
                fault="runtime",
                seed=verdict.seed,
                probes=(*verdict.probes, Probe(name=name, outcome="failed", detail=detail)),
            )
        if FINISHED not in log or "Device not supported" in log:
            return verdict.with_(warnings=(*verdict.warnings, f"{name} did not work here: {_log_tail(log)}"))
        verdict = verdict.with_(probes=(*verdict.probes, Probe(name=name, outcome="passed")))
    return verdict


def with_counters(profile: Profile, task: Task, candidate: Candidate, policy: Policy, progress: Progress) -> Profile:
    if (program := _find("ncu")) is None:
        return profile
    progress("Reading hardware counters")
    options = "--csv --clock-control none --profile-from-start off --launch-count 64 --print-units base --metrics"
    reads = access.with_inputs(task, candidate, policy)
    log = _run_under([program, *options.split(), ",".join(COUNTERS)], reads, task, candidate, policy)
    if not (counters := parse_counters(log)):
        return profile.with_(warnings=(*profile.warnings, f"Nsight Compute did not work here: {_log_tail(log)}"))
    kernels = (kernel.with_(counters=counters.get(function_name(kernel.name), {})) for kernel in profile.kernels)
    return profile.with_(kernels=tuple(kernels))


def parse_counters(log: str) -> dict[str, dict[str, float]]:
    """From Nsight Compute's CSV: each function's counters, averaged over its launches."""
    values: dict[str, dict[str, list[float]]] = {}
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        with suppress(KeyError, ValueError, AttributeError):
            value = float(row["Metric Value"].replace(",", ""))
            values.setdefault(function_name(row["Kernel Name"]), {}).setdefault(row["Metric Name"], []).append(value)
    return {name: {key: statistics.fmean(seen) for key, seen in found.items()} for name, found in values.items()}


def function_name(signature: str) -> str:
    """Without namespaces, template arguments and parameters, which the two profilers spell differently."""
    plain = re.sub(r"\(anonymous namespace\)|<unnamed>", "", signature)
    return re.split(r"::| ", re.split(r"[<(]", plain)[0].strip())[-1]


def _find(program: str) -> str | None:
    return shutil.which(program) or shutil.which(program, path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin")


def _log_tail(log: str) -> str:
    return " ".join(log.split())[-300:] or "it did not finish in time."


def _run_under(command: list[str], reads: Readable, task: Task, candidate: Candidate, policy: Policy) -> str:
    with device.exclusive(policy.device):
        worker, scratch = confined_worker(f"{__name__}:launch")
        with worker, suppress(TimeoutError, EOFError, ValueError):
            worker.channel.send((command, scratch, reads, (task, candidate, policy, triton_cache_folder())))
            return str(json.loads(worker.channel.receive_bytes(START_S + policy.timeout_s + 5)))
    return ""


def launch(channel: Channel) -> None:
    command, scratch, reads, work = channel.receive()
    policy = work[2]
    reads = reads.with_(["/etc/passwd"])  # the tools look their user up
    limit_s = START_S + policy.timeout_s
    sandbox.confine(
        scratch, sandbox.ALL_DRIVER_FILES, memory_limit(policy), reads, keep_profiling_rights="--metrics" in command
    )
    Path("work").write_bytes(pickle.dumps(work))
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that no overrun lands in padding
    with open("log", "w+", errors="replace") as log:
        program = ["--target-processes", "application-only", sys.executable, "-c", _PROGRAM, "work", *sys.path]
        try:
            subprocess.run([*command, *program], env=environment, stdout=log, stderr=log, timeout=limit_s)
        except subprocess.TimeoutExpired:
            print(f"It did not finish in {limit_s:g} s. If it is only slow, raise --timeout.", file=log, flush=True)
        log.seek(max(0, os.fstat(log.fileno()).st_size - (1 << 19)))
        channel.send_bytes(json.dumps(log.read(1 << 19)).encode())


def call_once(path: str) -> None:
    unlisted_imports.install()
    task, candidate, policy, triton_cache = pickle.loads(Path(path).read_bytes())
    if triton_cache and "triton" in candidate.source:
        from kernelwright.toolchain.triton_cache import read_through

        read_through(triton_cache)
    machine, loaded = Machine(policy), tasks.load(task, policy)
    module = loaded.construct(tasks.load_candidate(candidate, loaded), policy.seed)
    weights = weights_of(module)
    effects = Effects(trained_weights=tuple(weights))
    call = Call(
        module, lambda: weights, Inputs.of(loaded.inputs(policy.seed)), effects, policy.backward, policy.seed, policy
    )
    call.prepare()
    call.run()
    call.prepare()
    with torch.cuda.profiler.profile():
        call.run()
        machine.wait()
    print(FINISHED, flush=True)
