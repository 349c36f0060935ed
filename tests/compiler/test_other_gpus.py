"""Results on a second GPU and on another kind of GPU, against stand-ins for the driver; and waits between blocks."""

import contextlib
import ctypes
import re
import types
from dataclasses import replace

import pytest
import torch
from compiling import assert_builds, assert_same, device_for, load, moved, plan_for

from kernelwright import referee, tasks
from kernelwright.compiler.codegen import triton as triton_codegen
from kernelwright.compiler.codegen.base import TensorMap
from kernelwright.compiler.codegen.cuda import backend as cuda
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.codegen.snippets import python_helpers
from kernelwright.compiler.codegen.triton.schedule import Schedule
from kernelwright.compiler.emit.runtime import replay
from kernelwright.compiler.templates.gemm.triton_config import Tile
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate
from kernelwright.languages.loaders.cuda import load_cuda

KERNEL = 'extern "C" __global__ void fill(float* x) { *x = 1; }'


class Gpus:
    """Stands in for torch.cuda's devices and for libcuda. GPUs 0 and 1 are Hoppers, 2 an L4 and 3 a T4."""

    KINDS = ((9, 0, 132, 227), (9, 0, 132, 227), (8, 9, 58, 99), (7, 5, 40, 64))

    def __init__(self, monkeypatch):
        self.current, self.launches, library = 0, [], ctypes.CDLL
        self.cuLaunchKernel = lambda function, *_: self.launches.append((function.value - 1, self.current))
        self.cuLaunchKernelEx = lambda config, function, *_: self.cuLaunchKernel(function)
        monkeypatch.setattr(
            ctypes, "CDLL", lambda *args, **how: self if "libcuda.so.1" in args else library(*args, **how)
        )
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
        for name in ("device", "set_device", "current_device", "get_device_properties", "get_device_capability"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "another")
        monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def set_device(self, index):
        self.current = index

    def current_device(self):
        return self.current

    def get_device_capability(self, index=None):
        return self.KINDS[self.current if index is None else index][:2]

    def get_device_properties(self, index):
        return types.SimpleNamespace(major=self.KINDS[index][0], multi_processor_count=self.KINDS[index][2])

    def cuModuleLoadData(self, module, binary):
        assert binary.startswith(b"\x7fELF")
        module._obj.value = self.current + 1

    def cuModuleGetFunction(self, function, module, name):
        function._obj.value = module.value

    def cuFuncSetAttribute(self, *_):
        pass

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, *_):
        blocks._obj.value = 2


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr("triton.knobs.cache.manager_class", None)
    return Gpus(monkeypatch)


def cuda_library():
    return run_source(python_helpers(cuda.__package__, "runtime.py", "_CudaLibrary"))["_CudaLibrary"](KERNEL)


def test_cuda_kernels_load_on_the_gpu_of_the_tensors(gpus):
    fill = (library := cuda_library()).function("fill", 1, 1, 0, ctypes.c_void_p)
    for index in (1, 0):
        assert library.ready(index) and gpus.current == 0
        with gpus.device(index):
            fill(0)
    assert gpus.launches == [(1, 1), (0, 0)]
    with pytest.warns(UserWarning, match="for Hopper"):
        assert not library.ready(2)


@pytest.mark.parametrize(("itemsize", "kind"), [(2, "UINT16"), (4, "TFLOAT32")])
def test_a_tensor_map_counts_in_its_own_elements(gpus, itemsize, kind):
    from cuda.bindings.driver import CUtensorMapDataType

    calls, x = [], torch.empty(1024)
    gpus.cuTensorMapEncodeTiled = lambda *args: calls.append(args)
    helpers = run_source(python_helpers(cuda.__package__, "runtime.py", "_tensor_map, _with_tensor_maps"))
    form = TensorMap(0, 8, (32, 4, 1), (1, 40, 160), (128 // itemsize, 4, 1), (), itemsize)
    helpers["_with_tensor_maps"](lambda form, _: helpers["_tensor_map"](form), lambda: [tuple(form)])(x)
    ((_, given, _, address, _, strides, *_),) = calls
    assert given == getattr(CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")
    assert (address.value - x.data_ptr(), *strides[:2]) == (8 * itemsize, 40 * itemsize, 160 * itemsize)


def test_a_damaged_cubin_is_built_again(gpus, tmp_path):
    binary = cuda_library().binary()
    (path,) = tmp_path.glob("cuda/*")
    whole = path.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole[:200] + bytes(100) + whole[300:]):
        path.write_bytes(damaged)
        assert cuda_library().binary() == binary
        assert path.read_bytes() == whole


def test_a_written_kernel_runs_on_the_gpu_of_its_tensors(gpus):
    class OnSecondGpu(torch.Tensor):
        is_cuda, is_cpu, device = True, False, torch.device("cuda", 1)

        def get_device(self):
            return 1

    load_cuda(KERNEL).fill(1, 1, torch.ones(1).as_subclass(OnSecondGpu))
    assert (gpus.launches, gpus.current) == ([(1, 1)], 0)


def test_a_guard_asks_about_the_gpu_of_its_tensors():
    plan = plan_for(torch.neg, (torch.ones(4, device=device_for("triton")),), "triton")
    plan.backend.target, (region,) = replace(plan.backend.target, device="cuda:0"), plan.regions
    region.specs.update({node: replace(spec, device=torch.device("cuda", 0)) for node, spec in region.specs.items()})
    assert "_triton.ready(tensors[0].device.index)" in plan.source("", plan.render(plan.defaults()))


class Compiled:
    """Stands in for a Triton kernel, and for what it builds."""

    hash, asm, function = "", {}, 1

    def __init__(self, gpus, shared_kb):
        self.gpus, self.metadata = gpus, types.SimpleNamespace(num_warps=4, shared=shared_kb << 10)

    def warmup(self, *args, **options):
        return self

    def __getitem__(self, grid):
        if self.metadata.shared > Gpus.KINDS[self.gpus.current][3] << 10:
            raise Exception("out of resource: shared memory")


def triton_runtime():
    files = ("runtime.py", "library_runtime.py")
    return run_source(python_helpers(triton_codegen.__name__, files, "_Launch, _TritonLibrary"))


@pytest.mark.parametrize(
    ("shared_kb", "together", "unfit", "reason"),
    [(147, 1, 2, "shared memory"), (1, 96, 2, "96 multiprocessors"), (1, 1, 3, "Ampere")],
)
def test_triton_kernels_run_only_on_gpus_that_they_fit(gpus, shared_kb, together, unfit, reason):
    names = triton_runtime()
    launch = names["_Launch"](1000, together)(Compiled(gpus, shared_kb))
    library = names["_TritonLibrary"]((launch, torch.float32), tensor_cores=True)
    with pytest.warns(UserWarning, match=reason):
        assert [library.ready(index) for index in (unfit, 1, unfit)] == [False, True, False]
    assert gpus.current == 0


def test_a_cooperative_grid_is_whole_rows_that_fit_at_once(gpus):
    launch = triton_runtime()["_Launch"](4800, 48, launch_cooperative_grid=True)(Compiled(gpus, 1))
    assert launch.build()[1] == 240
    with gpus.device(2):
        assert launch.build()[1] == 96


def chained(x, lag, chunk):
    plan = plan_for(softmax, (x,), "triton")
    return plan, dict.fromkeys(plan.kernels, Schedule(sweep=chunk, chunk=chunk, warps=2, lag=lag))


def softmax(x):
    return x.softmax(-1)


def test_every_wait_is_in_a_cooperative_launch():
    x = torch.empty(4, 1000, device=device_for("triton"))
    jobs = [chained(x, lag, 128) for lag in (0, 9)]
    for plan, schedules in jobs:
        (built,) = plan.render(schedules).values()
        assert "while " in built.rendered.source and "launch_cooperative_grid=True" in built.rendered.source
    assert_builds(jobs, "sm_90")


def test_one_block_can_take_every_program_in_turn():
    (x,) = moved((torch.randn(3, 500),), device_for("triton"))
    plan, schedules = chained(x, 5, 128)
    source = plan.source
    object.__setattr__(plan, "source", lambda *args: re.sub(r"programs=\d+", "programs=1", source(*args)))
    loaded = load(plan, softmax, schedules)
    assert_same(loaded.fast(x), softmax(x))
    assert loaded.runs == [1] and "programs=1," in loaded.source


@pytest.mark.gpu
@pytest.mark.parametrize("lag", [0, 400])
def test_waiting_blocks_finish_beside_other_work_and_in_a_graph(lag):
    x, other = torch.randn(300, 100_000, device="cuda"), torch.randn(4096, 4096, device="cuda")
    plan, schedules = chained(x, lag, 2048)
    loaded = load(plan, softmax, schedules)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            other @ other
    assert_same(loaded.fast(x), softmax(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = loaded.fast(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_same(result, softmax(x))
    shifted = torch.randn(x.numel() + 1, device="cuda")[1:].view_as(x)
    assert_same(loaded.fast(shifted), softmax(shifted))
    assert loaded.runs == [1] * 3


@pytest.mark.gpu
def test_a_result_whose_tile_is_too_large_runs_the_original():
    a, b = (torch.randn(1024, 1024, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    plan = plan_for(torch.mm, (a, b), "triton").with_choices(family="plain")
    schedules = plan.defaults() | {key: Tile(128, 256, 64, 8, 8) for key, each in plan.kernels.items() if each.dot}
    loaded = load(plan, torch.mm, schedules)
    with pytest.warns(UserWarning, match="shared memory"):
        assert torch.equal(loaded.fast(a, b), a @ b)
    assert not loaded.runs


def test_torch_compile_takes_readiness_as_a_constant(gpus):
    names = triton_runtime()
    library = names["_TritonLibrary"]((names["_Launch"](1)(Compiled(gpus, 1)), torch.float32))
    function = torch.compile(lambda x: x + 1 if library.ready(x.dim()) else x, backend="eager", fullgraph=True)
    assert function(torch.zeros(1)) == 1
    assert library.fits == {1: True}


def test_the_referee_shows_why_triton_kernels_did_not_build():
    model = "import torch\nclass Model(torch.nn.Module):\n    def forward(self, x): return -x\n"
    task = tasks.task_from_source(f"{model}def get_inputs(): return [torch.randn(8)]\n", "negate")
    source = python_helpers(triton_codegen.__name__, "library_runtime.py", "_TritonLibrary") + f"\n{model}"
    source += "class ModelNew(Model):\n    def forward(self, x): return _TritonLibrary().ready(99) or -x\n"
    verdict = referee.judge(task, Candidate(name="edited", source=source), Policy(device="cpu", timing=False))
    assert not verdict.accepted and "Triton could not build" in verdict.reason


def test_a_graph_is_found_for_operands_in_a_list(monkeypatch):
    """They come in one where the module also sets an attribute."""
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    monkeypatch.setattr(replay._Recordings, "add", lambda self, sizes, *_: self.by_sizes.update({sizes: "a graph"}))
    model, played = torch.nn.Linear(2, 2), replay._Replay(None, (0,))
    found = [played.recording_for(model, [torch.ones(2), model.weight], 0) for _ in range(3)]
    assert found == [None, "a graph", "a graph"]
