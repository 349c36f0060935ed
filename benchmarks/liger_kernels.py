"""assert_kernel on real kernels, and the time of each case. Needs `pip install --no-deps liger-kernel`."""

import os
import time

import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))

from liger_kernel import ops  # noqa: E402

from kernelwright.testing import assert_kernel  # noqa: E402

x, y, weight, bias = (torch.randn(shape, device=DEVICE) for shape in ((4, 50), (4, 50), (50,), (50,)))
CASES = {
    "softmax": (ops.LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), (x,)),
    "RMSNorm": (
        lambda x, weight: ops.LigerRMSNormFunction.apply(x, weight, 1e-6, 0.0, "llama", False),
        lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6),
        (x, weight),
    ),
    "LayerNorm": (
        lambda x, weight, bias: ops.LigerLayerNormFunction.apply(x, weight, bias, 1e-5),
        lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias, 1e-5),
        (x, weight, bias),
    ),
    "SwiGLU, whose backward pass overwrites its inputs": (
        ops.LigerSiLUMulFunction.apply,
        lambda a, b: F.silu(a) * b,
        (x, y),
    ),
    "plain PyTorch": (lambda x: x + x, lambda x: 2 * x, (x,)),
}

for name, case in CASES.items():
    for dtype, backward in (("float32", False), ("bfloat16", False), ("float32", True)):
        started = time.perf_counter()
        try:
            outcome = assert_kernel(*case, backward, dtypes=[dtype])[0].reason
        except AssertionError as failure:
            outcome = str(failure).splitlines()[1]
        print(f"{time.perf_counter() - started:5.2f} s  {name}, {dtype}{', backward' * backward}: {outcome}")
