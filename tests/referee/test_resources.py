"""Registers, spills, shared memory and occupancy."""

import json
from types import SimpleNamespace

import pytest

import kernelwright
from kernelwright.referee.isolation.jobs import Launch
from kernelwright.referee.profiling.occupancy import resources
from kernelwright.referee.worker.trace import launches_in
from kernelwright.reports import wording

H100 = SimpleNamespace(
    major=9,
    minor=0,
    max_threads_per_multi_processor=2048,
    shared_memory_per_multiprocessor=233472,
    multi_processor_count=132,
)
TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.flip(1) + 1

def get_inputs():
    return [torch.randn(512, 256)]
"""
CUDA = '''
from kernelwright.languages.loaders.cuda import load_cuda

kernels = load_cuda("""
extern "C" __global__ void flip(const float* x, float* out, int width) {
    __shared__ float row[256];
    volatile float stack[64];
    row[threadIdx.x] = x[blockIdx.x * width + threadIdx.x];
    __syncthreads();
    stack[threadIdx.x % 64] = row[width - 1 - threadIdx.x];
    out[blockIdx.x * width + threadIdx.x] = stack[(threadIdx.x + width) % 64];
}
""")

class ModelNew(Model):
    def forward(self, x):
        kernels.flip(len(x), 256, x, out := torch.empty_like(x), 256)
        return out + 1
'''
TRITON = """
import triton, triton.language as tl

@triton.jit
def flip(x, out):
    at, row = tl.arange(0, 256), tl.program_id(0) * 256
    tl.store(out + row + at, tl.load(x + row + 255 - at))

class ModelNew(Model):
    def forward(self, x):
        flip[(len(x),)](x.contiguous(), out := x.new_empty(x.shape), num_warps=8)
        return out + 1
"""


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "occupancy", "limit"),
    [
        (256, 32, 0, 1.0, "threads"),
        (256, 33, 0, 0.75, "registers"),
        (128, 255, 0, 0.125, "registers"),
        (384, 168, 188_636, 0.1875, "registers"),
        (128, 64, 76_801, 0.125, "shared memory"),
        (32, 16, 0, 0.5, "blocks"),
    ],
)
def test_occupancy_and_what_limits_it(threads, registers, shared, occupancy, limit):
    found = resources(Launch(name="k", blocks=264, threads=threads, registers=registers, shared_bytes=shared), 0, H100)
    assert (found.occupancy, found.limited_by) == (occupancy, limit)
    assert found.waves == pytest.approx(2 * threads / (2048 * occupancy))


def test_a_kernels_longest_launch_is_read_from_kinetos_trace():
    args = {"registers per thread": 168, "shared memory": 188636, "block": [384, 1, 1], "est. achieved occupancy %": 0}
    events = [{"cat": "kernel", "name": "k", "dur": us, "args": args | {"grid": [2, us, 1]}} for us in (39, 5)]
    (launch,) = launches_in([{"ph": "M"}, {"cat": "cpu_op", "name": "aten::mm", "args": {}}, *events])
    assert wording.resources(resources(Launch(**launch), 16, H100)) == {
        "Grid": "78 x 384",
        "Registers": "168",
        "Spills": "16 B",
        "Shared memory": "188636 B",
        "Occupancy": "19% (registers)",
        "Waves": "0.59",
    }


def test_a_trace_is_not_written_over_a_source_file_or_a_folder(write, tmp_path):
    kernel = write("flip.py", TRITON)
    before = (tmp_path / "flip.py").read_text()
    for place in (kernel, tmp_path):
        with pytest.raises(kernelwright.KernelwrightError, match="Cannot write the trace"):
            kernelwright.profile(write("task.py", TASK), trace=place)
    assert (tmp_path / "flip.py").read_text() == before


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "shared", "local"), [(TRITON, 0, 0), (CUDA, 1024, 256)], ids=["triton", "cuda"])
def test_a_profile_has_each_kernels_resources_and_a_trace(write, tmp_path, source, shared, local):
    profile = kernelwright.profile(write("task.py", TASK), write("flip.py", source), trace=tmp_path / "trace.json")
    found = {kernel.name: kernel.resources for kernel in profile.kernels}
    ours, (theirs,) = found.pop("flip"), found.values()
    assert (ours.blocks, ours.threads, ours.shared_bytes, ours.local_bytes) == (512, 256, shared, local)
    assert 0 < ours.registers <= 32 and ours.occupancy == 1
    assert theirs.registers and theirs.local_bytes == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["registers"] for each in events if each["name"] == "flip"] == [ours.registers] * 3


@pytest.mark.gpu
def test_kernels_race_on_a_gpu(write):
    race = kernelwright.race(write("task.py", TASK), [write("a.py", TRITON), write("b.py", TRITON)])
    assert race.passed and [set(each.speedups) for each in race.heats[0].entries] == [{"eager", "b"}, {"eager", "a"}]
