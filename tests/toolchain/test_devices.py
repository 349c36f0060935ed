"""Machines unlike the usual one: other GPUs and modes, other allocators, containers."""

import os
import subprocess
import sys

import pytest
import torch
from referee.judged import candidate, expect, judge, task

from kernelwright.core.errors import UsageError
from kernelwright.toolchain import cuda_driver, device, limits, sandbox, workers

DRIVER = """
    #include <cstdlib>
    #include <cstring>
    static int physical(int index) {  // the second GPU is number 1 or GPU-b, and in exclusive-process mode
        const char* visible = getenv("CUDA_VISIBLE_DEVICES");
        return visible ? !strcmp(visible, "1") || !strcmp(visible, "GPU-b") : index;
    }
    extern "C" {
    int cuInit(int) { return 0; }
    int cuDeviceGet(int* device, int index) { *device = physical(index); return 0; }
    int cuDeviceGetUuid_v2(char* uuid, int device) { memset(uuid, 1 + device, 16); return 0; }
    int cuDeviceGetAttribute(int* value, int name, int device) { *value = name == 20 ? 3 * device : 0; return 0; }
    }
"""


@pytest.fixture
def two_gpus(write, tmp_path, monkeypatch):
    subprocess.run(["g++", "-shared", "-fPIC", write("driver.cpp", DRIVER), "-o", tmp_path / "driver.so"], check=True)
    monkeypatch.setattr(cuda_driver, "_driver", lambda: cuda_driver.ctypes.CDLL(str(tmp_path / "driver.so")))
    monkeypatch.setattr(device, "DRIVER_FILES", [tmp_path])
    monkeypatch.setattr(device, "_gpus", lambda visible: device._ask_driver(print))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1 if "CUDA_VISIBLE_DEVICES" in os.environ else 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.needs("g++")
def test_a_gpu_has_one_lock_however_it_is_named(two_gpus, monkeypatch):
    first, second = map(device.lock_name, ("cuda:0", "cuda:1"))
    for visible, name in {"0": first, "1": second, "GPU-b": second}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert device.lock_name("cuda:0") == name
    assert first != second


@pytest.mark.needs("g++")
def test_exclusive_process_mode_is_no_candidates_fault(two_gpus):
    assert device.shareable_gpus() == [device.resolve_device(None)] == ["cuda:0"]
    with pytest.raises(UsageError, match=r"exclusive-process mode.*MPS"):
        judge(task("x: x", "torch.ones(1)"), device="cuda:1")


@pytest.mark.needs("g++")
def test_an_amd_gpu_is_not_the_default(two_gpus, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(device, "AMD_DRIVER_FILE", tmp_path)
    assert device.resolve_device(None) == "cpu"
    with pytest.raises(UsageError, match="AMD GPUs are not supported"):
        device.resolve_device("cuda")


@pytest.mark.gpu
def test_a_real_gpu_has_one_lock_by_uuid_and_by_index():
    script = "from kernelwright.toolchain import device; print(device.lock_name('cuda:0'))"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": f"GPU-{torch.cuda.get_device_properties(0).uuid}"}
    by_uuid = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert by_uuid.strip() == device.lock_name("cuda:0")


def test_workers_use_the_native_allocator(write, monkeypatch):
    source = """
        import os
        def read(progress):
            return os.environ["PYTORCH_CUDA_ALLOC_CONF"], open("/proc/self/environ").read()
    """
    monkeypatch.syspath_prepend(write("allocator_job.py", source).parent)
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync,max_split_size_mb:64"}
    now, at_import = workers.call("allocator_job:read", env=settings)
    assert now == "backend:native,max_split_size_mb:64" and now in at_import


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_verdicts_hold_under_other_allocators(monkeypatch, setting):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    double = task("x: x * 2", "torch.randn(1024, 1024)")
    expect(judge(double, candidate("x: x + x"), device="cuda", timing=True), "accepted")
    assert judge(double, candidate("x: torch.empty_like(x)"), device="cuda").verdict == "rejected"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", {"pod/memory.max": 1 << 30, "pod/job/memory.max": "max", "pod/job/cpu.max": "50000 100000"}),
        ("0::/", {"memory.max": 1 << 30, "cpu.max": "100000 100000"}),
        (
            "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n0::/",
            {"memory/memory.limit_in_bytes": 1 << 30, "cpu/cpu.cfs_quota_us": 1000, "cpu/cpu.cfs_period_us": 1000},
        ),
    ],
)
def test_a_containers_limits_count(write, tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr(limits, "MEMBERSHIP", write("membership", membership))
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    assert limits.memory_bytes() > 1 << 30 and limits.cores() == len(os.sched_getaffinity(0))
    for name, value in files.items():
        write(name, f"{value}\n")
    assert (limits.memory_bytes(), limits.cores(), sandbox.default_memory_limit()) == (1 << 30, 1, 768 << 20)
