"""Each language's own example goes through the referee, as a model's answer would."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

from kernelwright import languages, referee, tasks, verify
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate
from kernelwright.languages import building
from kernelwright.search.llm.assembly import assemble
from kernelwright.search.llm.facts import facts_of

NEEDS_POCL = pytest.mark.needs("pocl-opencl-icd")
INPUTS = "\ndef get_inputs():\n    return [torch.randn(37, 129), torch.randn(37, 129)]\n"
TASK = tasks.task_from_source(f"import torch\n{languages.EXAMPLE_TASK}{INPUTS}", "example")
ROW_SUMS = '''
kernels = load_cuda("""
#include <cuda_bf16.h>
#include <stdint.h>
extern "C" __global__ void row_sums(const __nv_bfloat16* x, __nv_bfloat16* out, int64_t width, float scale) {
    extern __shared__ float parts[];
    float sum = 0;
    for (int64_t at = threadIdx.x; at < width; at += blockDim.x) sum += __bfloat162float(x[blockIdx.x * width + at]);
    parts[16384 + threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x) return;
    for (int at = 1; at < blockDim.x; at++) sum += parts[16384 + at];
    out[blockIdx.x] = __float2bfloat16(sum * scale);
}
""")

class ModelNew(Model):
    def forward(self, x):
        out = x.new_empty(len(x))
        kernels.row_sums((len(x), 1), 64, x, out, x.shape[1], 1 / x.shape[1], shared=4 * (16384 + 64))
        return out
'''


def verdict_on(name, device, code=None, task=TASK, **options):
    language, policy = languages.find(name), Policy(device=device, **{"timing": False, "seed": 1, **options})
    source = assemble(code or language.example, task, facts_of(task, policy), language).source
    assert building.build_error(name, source) is None
    return referee.judge(task, Candidate(name=name, source=source), policy)


@pytest.mark.parametrize("name", [pytest.param("opencl", marks=NEEDS_POCL), "pallas", "triton"])
def test_an_example_is_accepted_on_the_cpu(name):
    """Triton runs in its interpreter. tests/llm judges C++."""
    assert building.toolchain(name)
    assert languages.used_in(languages.find(name).example) == name
    verdict = verdict_on(name, "cpu")
    assert verdict.accepted and verdict.kernel_share, verdict.reason


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_an_example_is_accepted_on_the_gpu(name):
    verdict = verdict_on(name, "cuda:0", timing=True, baselines=("eager",))
    assert verdict.accepted and verdict.kernel_share and verdict.time_ms, verdict.reason


@pytest.mark.gpu
def test_cuda_takes_headers_numbers_and_large_shared_memory():
    source = "import torch\nclass Model(torch.nn.Module):\n    def forward(self, x): return x.mean(1)\n"
    task = tasks.task_from_source(f"{source}def get_inputs(): return [torch.randn(37, 999).bfloat16()]", "means")
    verdict = verdict_on("cuda", "cuda:0", ROW_SUMS, task)
    assert verdict.accepted and verdict.kernel_share, verdict.reason


def test_cuda_builds_without_a_gpu():
    assert building.toolchain("cuda").startswith("NVRTC")
    assert building.build_error("cuda", languages.find("cuda").example + ROW_SUMS) is None


def test_the_triton_example_builds_for_nvidia_and_amd(write):
    write("example.py", "class Model: ...\n" + languages.find("triton").example)
    script = """
        import triton, example
        from triton.backends.compiler import GPUTarget
        types = {"a": "*fp32", "b": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}
        for target in GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64):
            source = triton.compiler.ASTSource(example.fused, types, {"BLOCK": example.BLOCK})
            print(triton.compile(source, target=target).kernel[1:4].decode())
    """
    path = write("build.py", script)
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(path.parent / "cache")}
    built = subprocess.run([sys.executable, path], env=environment, capture_output=True, text=True)
    assert built.stdout.split() == ["ELF", "ELF"], built.stderr


@pytest.mark.parametrize(
    ("name", "right", "wrong", "complaint"),
    [
        ("cpp", "2 * b[i]", "2 * c[i]", "out[i] = a[i] + 2 * c[i]"),
        ("cuda", "2 * b[i]", "2 * c[i]", 'identifier "c" is undefined'),
        pytest.param("opencl", "scale * b[i]", "scale * c[i]", "undeclared identifier 'c'", marks=NEEDS_POCL),
        ("triton", "tl.arange", "tl.arrange", "It has: arange"),
        ("cpp", "def forward", "def forward(", "SyntaxError"),
    ],
)
def test_the_build_check_quotes_the_fault(name, right, wrong, complaint):
    assert complaint in building.build_error(name, languages.find(name).example.replace(right, wrong))


def test_verify_takes_a_file_that_calls_a_loader_and_counts_its_own_lines(write):
    example = languages.find("cpp").example.replace("out = torch", "a, b = a.contiguous(), b.contiguous(); out = torch")
    assert verify(TASK, write("right.py", example), device="cpu", timing=False).accepted
    broken = write("broken.py", example.replace("a.numel()", "a.size"))
    assert "TypeError at line 14" in verify(TASK, broken, device="cpu", timing=False).reason


def test_cpp_tells_which_loops_were_vectorised():
    example = languages.find("cpp").example
    assert "- for (long i = 0; i < n; i++)" in building.remarks("cpp", example)
    assert "no loop" in building.remarks("cpp", example.replace("const float* b", "volatile float* b"))


def test_a_call_that_does_not_fit_its_kernel_is_an_error_and_not_a_crash():
    cpp = languages.find("cpp")
    kernels = run_source(f"{cpp.helper}\nclass Model: ...\n{cpp.example}")["kernels"]
    x = torch.ones(4)
    for arguments, complaint in [
        ((x, x, x), "takes 4 arguments"),
        ((x, x, x.half(), 4), "float16"),
        ((x, x, x.data_ptr(), 4), "needs a tensor"),
    ]:
        with pytest.raises(TypeError, match=complaint):
            kernels.fused(*arguments)


def test_the_guard_sends_every_other_call_to_the_original():
    source = """
        import torch
        class Model(torch.nn.Module):
            def __init__(self, width=3, eps=0.1):
                super().__init__()
                self.norm = torch.nn.LayerNorm(width, eps)
            def forward(self, x, times):
                return "original"
        def get_inputs():
            return [torch.randn(3, 3), 2]
    """
    task = tasks.task_from_source(textwrap.dedent(source), "guarded")
    code = "class ModelNew(Model):\n    def forward(self, x, times):\n        return 'written'\n"
    make = run_source(assemble(code, task, facts_of(task, Policy()), languages.find("triton")).source)["ModelNew"]
    x, model, replaced = torch.ones(3, 3), make().eval(), make().eval()
    replaced.norm = torch.nn.RMSNorm(3)
    assert model(x, 2) == "original", "its weights need gradients"
    with torch.no_grad():
        assert model(x, 2) == "written"
        calls = [(x.T, 2), (x[:2], 2), (x.double(), 2), (x, 3), (x.to_sparse(), 2), (x.to("meta"), 2)]
        others = [make(), make(4).eval(), make(eps=0.2).eval(), make().eval().double(), replaced]
        assert {model(*call) for call in calls} | {other(x, 2) for other in others} == {"original"}
        with torch.autocast("cpu"):
            assert model(x, 2) == "original"
        model.norm.register_forward_hook(lambda *_: None)
        assert model(x, 2) == "original"


def test_a_class_with_weights_of_its_own_is_guarded_too():
    source = """
        import torch
        class Model(torch.nn.Module):
            def __init__(self, width=3):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.randn(width))
            def forward(self, x):
                return x * self.weight
        def get_inputs():
            return [torch.randn(3, 3)]
    """
    code = """
        class ModelNew(torch.nn.Module):
            def __init__(self, width=3):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.randn(width))
            def forward(self, x):
                return "written"
    """
    task = tasks.task_from_source(textwrap.dedent(source), "alone")
    assembled = assemble(textwrap.dedent(code), task, facts_of(task, Policy()), languages.find("triton"))
    x, model = torch.randn(3, 3), run_source(assembled.source)["ModelNew"](3).eval()
    model(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, x.sum(0))
    with torch.no_grad():
        assert model(x) == "written"
        assert all(torch.equal(model(each), each * model.weight) for each in (x.T, x[:2], x.double()))
        assert torch.equal(model.train()(x), x * model.weight)
        model.packed = model._parameters.pop("weight")
        with pytest.raises(RuntimeError, match="not verified for this call"):
            model(x)


def test_a_language_must_exist_and_suit_the_device():
    with pytest.raises(UsageError, match="Choose from: cpp, cuda, opencl, pallas, sycl, triton, wgsl"):
        languages.find("fortran")
    with pytest.raises(UsageError, match="do not run on cpu"):
        languages.find("cuda", "cpu")
