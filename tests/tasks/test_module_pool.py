import pytest
import torch

from kernelwright.tasks import module_pool


def constructed(monkeypatch, change):
    """Five modules, each used once, and how many of them were constructed."""
    monkeypatch.setattr(module_pool, "SLOW_S", -1)
    store, built, modules = module_pool.ModulePool(), [], []

    def construct():
        built.append(module := torch.nn.Sequential(torch.nn.Linear(2, 2)))
        module.hidden, module.steps = torch.zeros(2), []
        change(module)
        return module

    for _ in range(5):
        modules.append(module := store.new("key", construct))
        module.hidden += 1
        module.steps.append(1)
    assert all(each.hidden.tolist() == [1, 1] and each.steps == [1] for each in modules)
    return len(built)


def test_a_slow_module_is_constructed_twice_and_then_copied(monkeypatch):
    assert constructed(monkeypatch, lambda module: None) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "step", lambda: module.hidden),
        lambda module: module[0].register_forward_hook(print),
        lambda module: setattr(module, "address", module.hidden.data_ptr() | 1 << 40),
        lambda module: setattr(module, "derived", module[0].weight * 2),
    ],
)
def test_one_that_a_copy_would_not_equal_is_always_constructed(monkeypatch, change):
    assert constructed(monkeypatch, change) == 5
