"""What is left of a search whose process dies."""

import torch

import kernelwright
from kernelwright.toolchain import workers


def test_a_search_that_dies_still_gives_untuned_kernels(monkeypatch):
    def call(function, *args, real=workers.call, **kwargs):
        if function.endswith("run:search"):
            raise workers.WorkerDied("A trial spoiled the device")
        return real(function, *args, **kwargs)

    monkeypatch.setattr(workers, "call", call)
    x = torch.randn(64, 64)
    fast = kernelwright.optimize(lambda x: (x.sin() * 2).softmax(1), (x,), budget=5, timing=False)
    torch.testing.assert_close(fast(x), (x.sin() * 2).softmax(1))
    assert fast.usage.kernel_calls == 1 and "Nothing was tuned. A trial spoiled the device" in fast.report.notes
