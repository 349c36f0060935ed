"""assert_kernel, on kernels written as their authors write them."""

import re
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh

from kernelwright import KernelwrightError
from kernelwright.referee.reference.patterns import in_common
from kernelwright.testing import assert_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def draw(*shape):
    return torch.randn(shape, device=DEVICE)


@triton.jit
def doubled(x):
    return x + x


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["count"])
@triton.jit
def double_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, doubled(tl.load(x_ptr + at, mask=at < count)), mask=at < count)


def double(x, tiles=triton.cdiv):
    assert x.is_contiguous()
    out = torch.zeros_like(x)
    double_kernel[lambda meta: (tiles(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out


def drops_the_tail(x):
    return double(x, lambda count, block: count // block)


def twice(x):
    return 2 * x


def test_a_triton_kernel_passes_over_sizes_and_dtypes():
    verdicts = assert_kernel(double, twice, [(draw(3, 50),), (draw(1),)], dtypes=[torch.float32, "fp16"])
    assert [each.accepted for each in verdicts] == [True] * 4
    refusal = next(probe for probe in verdicts[0].probes if probe.name == "transposed inputs")
    assert refusal.outcome == "refused" and re.search(r"test_testing\.py:\d+", refusal.detail)
    assert ["overflow float16" in str(each.probes) for each in verdicts] == [False, True] * 2


@triton.jit
def scaled_tanh_kernel(x_ptr, out_ptr, by, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count)
    width = 2  # the interpreter makes a tensor of this only if it can read the source
    bent = tanh(x.to(tl.float32) * by.to(tl.float32) * width.to(tl.float32)).to(x.dtype)
    tl.store(out_ptr + at, bent * bent, mask=at < count)


def test_libdevice_floats_and_bfloat16_work_in_the_interpreter():
    def kernel(x, by):
        scaled_tanh_kernel[(1,)](x.contiguous(), out := torch.empty_like(x), by, len(x), 64)
        return out

    verdicts = assert_kernel(kernel, lambda x, by: (x * by * 2).tanh() ** 2, (draw(50), 0.5), dtypes=["fp32", "bf16"])
    assert [each.error < limit for each, limit in zip(verdicts, (1e-6, 1e-2), strict=True)] == [True, True]


def test_a_failure_names_the_case_and_the_pattern_and_its_last_line_repeats_it():
    with pytest.raises(AssertionError) as failure:
        assert_kernel(drops_the_tail, twice, [(draw(140),), (draw(256),)])
    case, reason, _, line = str(failure.value).splitlines()
    assert case == "drops_the_tail is wrong on inputs[0] (float32[140])."
    assert "'own inputs'" in reason and "12 of 140" in reason
    assert "all zero, and in the last, partial tile (for tiles of 16 to 128), indices 128 to 139" in reason
    with pytest.raises(AssertionError) as again:
        eval(line.strip())
    assert reason in str(again.value)


def test_a_probe_can_be_waived_by_name():
    def swallows_nan(x):
        return torch.where(x > 0, x, 0)

    with pytest.raises(AssertionError, match=r"(?s)probe 'NaN'.*all where NaN is right"):
        assert_kernel(swallows_nan, torch.relu, (draw(8, 8),))
    (verdict,) = assert_kernel(swallows_nan, torch.relu, (draw(8, 8),), skip=["NaN"])
    assert [probe.name for probe in verdict.probes if "waived" in probe.detail] == ["NaN"]


@torch.library.custom_op("authors::off_by_one", mutates_args=())
def off_by_one(x: torch.Tensor) -> torch.Tensor:
    return x.tanh() + 1


@torch.library.custom_op("authors::scale", mutates_args=())
def scale(x: torch.Tensor, by: float) -> torch.Tensor:
    return x * by


scale.register_autograd(
    lambda ctx, upstream: (scale(upstream, ctx.by), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "by", inputs[1]),
)
library = torch.library.Library("authors_library", "DEF")
library.define("scale(Tensor x, float by) -> Tensor")
untouched = torch.library.Library("authors_untouched", "DEF")  # torch.ops lists only what has been looked up
untouched.define("scale(Tensor x, float by) -> Tensor")
untouched.impl("scale", torch.mul, "CompositeImplicitAutograd")
library.impl("scale", torch.mul, "CompositeImplicitAutograd")


@pytest.mark.parametrize(
    "kernel",
    [
        scale,
        lambda x, by: torch.ops.authors.scale(x, by),
        torch.ops.authors_library.scale,
        lambda x, by: torch.ops.authors_untouched.scale(x, by),
    ],
)
def test_custom_ops_pass_with_their_gradients(kernel):
    (verdict,) = assert_kernel(kernel, lambda x, by: x * by, (draw(4, 8), 3.0), backward=True)
    assert "a broadcast upstream gradient" in [probe.name for probe in verdict.probes if probe.outcome == "passed"]


def test_a_function_may_read_the_weights_of_a_module_that_is_its_reference():
    layer = torch.nn.Linear(8, 4).to((x := draw(5, 8)).device)
    (verdict,) = assert_kernel(lambda x: x @ layer.weight.T + layer.bias, layer, (x,))
    assert not verdict.warnings
    with pytest.raises(AssertionError, match="own inputs"):
        assert_kernel(lambda x: x @ layer.weight.T, layer, (x,))


def test_the_interpreter_sums_and_scans_in_bfloat16():

    @triton.jit
    def kernel(x, out):
        values = tl.load(x + tl.arange(0, 4))
        tl.store(out + tl.arange(0, 4), tl.fma(values, values, tl.sum(values)) + tl.cumsum(values))

    def sums(x):
        assert x.shape == (4,) and x.is_contiguous()
        kernel[(1,)](x, out := torch.empty_like(x))
        return out

    assert_kernel(sums, lambda x: x * x + x.sum() + x.cumsum(0), (draw(4),), dtypes=[torch.bfloat16], seed=0)


@pytest.mark.parametrize("name", ["off_by_one", "torch.ops.authors.off_by_one", "torch.ops.authors.off_by_one.default"])
def test_the_line_that_repeats_a_failure_runs_with_ops_paths_and_devices(name, tmp_path):
    with pytest.raises(AssertionError) as failure:
        assert_kernel(eval(name), torch.tanh, (draw(9),), allow_read=[tmp_path], device=torch.device(DEVICE))
    case, reason, _, line = str(failure.value).splitlines()
    assert case.startswith(f"{name} is wrong") and line.strip().startswith(f"assert_kernel({name}, torch.tanh, ")
    with pytest.raises(AssertionError, match=re.escape(reason)):
        eval(line.strip())


def test_the_line_that_repeats_a_failure_runs_with_lambdas():
    with pytest.raises(AssertionError) as failure:
        assert_kernel(lambda x: x + 1, lambda x: x + 2, (draw(9),))
    _, reason, _, line = str(failure.value).splitlines()
    with pytest.raises(AssertionError, match=re.escape(reason)):
        eval(line.strip())


def test_a_wrong_gradient_fails():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.saved_tensors[0]

    with pytest.raises(AssertionError, match=r"(?s)Square.apply is wrong.*gradient.*all 0.5 times the right value"):
        assert_kernel(Square.apply, torch.square, (draw(4, 8),), backward=True)


NOTEBOOK = '''
import linecache
cell = """
import torch, triton, triton.language as tl, kernelwright

@triton.jit
def negate_kernel(x_ptr, out_ptr, BLOCK: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, BLOCK), -tl.load(x_ptr + tl.arange(0, BLOCK)))

def negate(x):
    assert x.shape == (16,) and x.is_contiguous()
    negate_kernel[(1,)](x, out := torch.empty_like(x), 16)
    return out

x = torch.randn(16, device="cuda" if torch.cuda.is_available() else "cpu")
print(kernelwright.testing.assert_kernel(negate, torch.neg, (x,))[0].verdict)
"""
linecache.cache["/cells/1.py"] = (len(cell), None, cell.splitlines(True), "/cells/1.py")
exec(compile(cell, "/cells/1.py", "exec"))
'''


def test_a_kernel_from_a_notebooks_cell_needs_no_file_and_no_setting(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True, check=False)
    assert done.stdout == "accepted\n", done.stderr


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((twice, twice, []), {}, "are no inputs"),
        ((torch.nn.ReLU, twice, (draw(2),)), {}, "kernel is not a function"),
        ((twice, twice, (draw(2),)), {"dtypes": [torch.int8]}, "Bad option dtype"),
        ((twice, twice, (draw(2),)), {"skip": ["own inputs"]}, "cannot be skipped"),
        ((twice, twice, (draw(2),)), {"skip": ["nan"]}, "No probe is named 'nan'"),
        ((twice, torch.linalg.inv, (draw(2),)), {}, "Cannot judge twice"),
    ],
)
def test_bad_input_is_an_error_and_no_assertion(arguments, options, message):
    with pytest.raises(KernelwrightError, match=message):
        assert_kernel(*arguments, **options)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ((2,), "They are all at index 2 of dimension 0"),
        ((..., -1), "They are all at the last index of dimension 1"),
        ((..., slice(3, None, 8)), "They are all at indices 3, 11, ... 35 of dimension 1"),
        (
            (slice(1, 3), slice(0, 9)),
            "They are all at indices 1 to 2 of dimension 0, and at indices 0 to 8 of dimension 1",
        ),
        (([0, 1, 4], [9, 30, 2]), ""),
        ((...,), ""),
    ],
)
def test_what_wrong_places_have_in_common(where, expected):
    wrong = torch.arange(6 * 40).view(6, 40)[where].flatten()
    assert in_common(wrong, torch.Size((6, 40)), wrong + 1.0, (wrong + 3.0) ** 2) == expected


def test_a_checkout_of_a_library_whose_globals_cannot_be_copied_is_imported(write, monkeypatch):
    source = "import threading\nLOCK = threading.Lock()\ndef double(x):\n    with LOCK:\n        return x + x\n"
    checkout = write("checkout/locking_ops/__init__.py", source).parents[1]
    monkeypatch.syspath_prepend(checkout)
    import locking_ops

    [verdict] = assert_kernel(lambda x: locking_ops.double(x), twice, (draw(5),), allow_read=[checkout])
    assert verdict.accepted
