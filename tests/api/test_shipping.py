"""A result that is saved with `targets` runs where there is no compiler."""

import os
import pickle
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import kernelwright
from kernelwright.api import shipping
from kernelwright.compiler.api import python_helpers, run_source
from kernelwright.compiler.codegen import cuda, triton
from kernelwright.core.report import Report
from kernelwright.toolchain import limits

PORTABLE = {"x86_64": "x86-64-v2", "aarch64": "armv8-a"}[platform.machine()]
SERVING = """
import sys, torch
from torch import nn
from fast.model_new import ModelNew, _USAGE
model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)).to(sys.argv[1]).eval()
with torch.no_grad():
    x = torch.randn(4, 32, device=sys.argv[1])
    torch.testing.assert_close(ModelNew(model)(x), model(x), rtol=1e-4, atol=1e-4)
assert _USAGE.kernel_calls == 1 and "kernelwright" not in sys.modules
"""


def optimised(device):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)).to(device).eval()
    return model, kernelwright.optimize(model, torch.randn(4, 32, device=device), budget=0, timing=False)


@pytest.fixture(scope="module")
def on_cpu():
    return optimised("cpu")


def remove_compilers(monkeypatch, tmp_path):
    for name in ("PATH", "KERNELWRIGHT_CACHE", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("target", ["native", PORTABLE])
@torch.no_grad()
def test_a_moved_folder_loads_and_pickles_with_no_compiler(on_cpu, target, tmp_path, monkeypatch):
    (model, fast), x = on_cpu, torch.randn(4, 32)
    fast.save(tmp_path / "made", targets=[target])
    shutil.move(tmp_path / "made", tmp_path / "fast")
    remove_compilers(monkeypatch, tmp_path)
    loaded = kernelwright.load(tmp_path / "fast", model, strict=True)
    for each in (loaded, pickle.loads(pickle.dumps(loaded))):
        torch.testing.assert_close(each(x), model(x), rtol=1e-4, atol=1e-4)
        assert each.usage.kernel_calls == 1


def test_a_result_for_generate_needs_no_room_for_copies_and_ships_too(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2
    )
    torch.manual_seed(0)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 50, (1, 6))
    with monkeypatch.context() as patch:
        patch.setattr(limits, "memory_bytes", lambda: int(1.5 * sum(each.nbytes for each in model.parameters())))
        fast = kernelwright.optimize(model.generate, ids, {"max_new_tokens": 4}, budget=0, timing=False)
    assert fast.report.method.startswith("text generation")
    fast.save(tmp_path / "fast", targets=[PORTABLE])
    remove_compilers(monkeypatch, tmp_path)
    loaded = kernelwright.load(tmp_path / "fast", model.generate, strict=True)
    for each in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(each(ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4))
        assert each.usage.kernel_calls and not each.usage.fallback_calls


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_file_alone_finds_its_built_kernels(on_cpu, device, tmp_path, monkeypatch):
    (on_cpu if device == "cpu" else optimised(device))[1].save(tmp_path / "fast", targets="native")
    remove_compilers(monkeypatch, tmp_path)
    subprocess.run([sys.executable, "-c", SERVING, device], cwd=tmp_path, check=True)


@pytest.mark.parametrize("fault", ["damaged", "lacks the instructions"])
@torch.no_grad()
def test_a_binary_that_could_crash_is_not_loaded(on_cpu, fault, tmp_path, monkeypatch):
    (model, fast), x = on_cpu, torch.randn(4, 32)
    fast.save(tmp_path, targets=PORTABLE)
    remove_compilers(monkeypatch, tmp_path)
    loaded = kernelwright.load(tmp_path, model)
    if fault == "damaged":
        (path,) = tmp_path.glob("built/*")
        path.write_bytes(path.read_bytes()[:-1000])
    else:
        made_here = (x for name, x in sys.modules.items() if name.startswith("_generated_") and hasattr(x, "_Library"))
        for each in list(made_here):
            monkeypatch.setattr(each._Library, "features", lambda _: "flags : fpu")
    with pytest.warns(UserWarning) as caught:
        assert torch.equal(loaded(x), model(x))
    assert "could not be built" in str(caught[0].message)


def test_what_cannot_be_built_is_an_error_that_writes_nothing(on_cpu, tmp_path, monkeypatch):
    with pytest.raises(kernelwright.KernelwrightError, match="Choose from native"):
        on_cpu[1].save(tmp_path / "fast", targets=["native", "sm_90"])
    remove_compilers(monkeypatch, tmp_path)
    with pytest.raises(kernelwright.KernelwrightError, match="could not be built for native"):
        on_cpu[1].save(tmp_path / "fast", targets="native")
    assert not (tmp_path / "fast").exists()


def test_a_shipped_cubin_needs_no_nvrtc(tmp_path, monkeypatch):
    source = python_helpers(cuda.__package__, "runtime.py", "_CudaLibrary")
    source += """\n_USAGE, _cuda = None, _CudaLibrary('extern "C" __global__ void fill(int* x) { *x = 1; }')"""
    report = Report(verdict="accepted", reason="", name="any", method="kernels", capability="sm_90")
    with pytest.raises(kernelwright.KernelwrightError, match="made for sm_90"):
        shipping.built_files(source, report, "sm_80")
    shipping.write_built(shipping.built_files(source, report, "sm_90"), tmp_path)
    remove_compilers(monkeypatch, tmp_path)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ImportError):
        (namespace := run_source(source))["_cuda"].binary()
    shipping.use_built(namespace, tmp_path)
    assert namespace["_cuda"].binary().startswith(b"\x7fELF")


TRITON = """
import shutil, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from kernelwright.api import shipping

@triton.jit
def fill(x):
    tl.store(x, 1)

def build(cache):
    triton.knobs.cache.dir = str(Path(cache).absolute())
    _add_to_cache(Path("triton").absolute())
    return triton.compile(ASTSource(fill, {"x": "*i32"}), target=GPUTarget("cuda", 90, 32)).kernel

hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
_check_cached_files()
first = build("first")
shipping.write_built(shipping.triton_files(Path("first")), Path())
shutil.rmtree("first")
assert build("second") == first
next(Path().glob("triton/*/fill.cubin")).write_bytes(b"damaged")
assert build("third").startswith(b"\\x7fELF")
assert hits == [False, True, False], hits
"""


def test_tritons_shipped_entries_are_hits_in_another_cache_unless_damaged(tmp_path):
    helpers = python_helpers(triton.__package__, "library_runtime.py", "_add_to_cache, _check_cached_files")
    Path(tmp_path, "build.py").write_text(helpers + TRITON)
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "build.py"], cwd=tmp_path, env=settings, check=True)
