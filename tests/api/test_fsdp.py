"""Results inside FSDP2, on two processes."""

import os
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn

import kernelwright

STEPS = 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for unit in (*model[1:], model) if isinstance(model, nn.Sequential) else (model,):
        fully_shard(unit)
    return model


def stack():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Block(), Block())


def trained(model):
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    torch.manual_seed(distributed.get_rank())
    for _ in range(STEPS):
        optimiser.zero_grad()
        model(torch.randn(4, 8, requires_grad=True)).sin().sum().backward()
        optimiser.step()
    return {name: each.detach().full_tensor() for name, each in model.named_parameters()}


def run_rank(folder, rank):
    def with_kernels(model):
        for at in (1, 2):
            model[at] = kernelwright.load(folder, model[at], strict=True)
        return model

    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    expected = trained(sharded(stack()))
    assert not torch.allclose(expected["1.up.weight"], stack()[1].up.weight)
    for model in (sharded(with_kernels(stack())), with_kernels(sharded(stack()))):
        torch.testing.assert_close(trained(model), expected, rtol=1e-4, atol=1e-5)
        assert [(model[at].usage.kernel_calls, model[at].usage.fallback_calls) for at in (1, 2)] == [(STEPS, 0)] * 2

    root = sharded(kernelwright.load(folder, stack()[1], strict=True))
    torch.testing.assert_close(trained(root), trained(sharded(stack()[1])), rtol=1e-4, atol=1e-5)
    assert root.usage.kernel_calls == STEPS

    split, plain = kernelwright.load(folder, stack()[1]), stack()[1]
    for each in (split.up, split, plain.up, plain):
        sharded(each)
    with pytest.warns(UserWarning, match=r"model\.up\..* has changed"):  # the kernels would skip its all-gather
        torch.testing.assert_close(trained(split), trained(plain), rtol=0, atol=0)

    with pytest.raises(kernelwright.KernelwrightError, match="before fully_shard"):
        kernelwright.optimize(plain, torch.randn(4, 8))
    distributed.destroy_process_group()


def test_each_unit_runs_its_kernels_on_every_step_and_trains_as_eager_does(tmp_path):
    x = torch.randn(4, 8, requires_grad=True)
    kernelwright.optimize(Block(), x, backward=True, budget=0, timing=False).save(tmp_path)
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    code = "import sys, test_fsdp; test_fsdp.run_rank(sys.argv[1], int(sys.argv[2]))"
    command, here = [sys.executable, "-c", code, tmp_path], os.path.dirname(__file__)
    ranks = [subprocess.Popen([*command, rank], env=settings, cwd=here) for rank in "01"]
    try:
        assert [each.wait(timeout=200) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
