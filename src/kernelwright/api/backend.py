"""`torch.compile(backend="kernelwright")`: each graph goes through `optimize`, and so before the referee."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from kernelwright.api.optimize import DEFAULT_BUDGET_S, optimize
from kernelwright.core.errors import KernelwrightError, UsageError

OPTIONS = ("budget", "language", "progress", "timing")


def backend(
    graph: fx.GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """With no `budget` among the options, it takes remembered winners or untuned kernels."""
    if unknown := set(options or ()) - set(OPTIONS):
        raise UsageError(f"The backend has no option {min(unknown)}", f"Its options are: {', '.join(OPTIONS)}.")
    return _Compiled(graph, {"budget": DEFAULT_BUDGET_S if "autotune" in (mode or "") else 0, **(options or {})})


def _untraced(graph: fx.GraphModule) -> torch.nn.Module:
    """A copy of a GraphModule is traced anew, which turns `arange` into a buffer that the original lacks."""
    getattr(graph, "real_recompile", lambda: None)()  # Dynamo's graphs put off writing their code
    plain = type("Traced", (torch.nn.Module,), {"forward": type(graph).forward})()
    for holder in ("_modules", "_parameters", "_buffers"):
        vars(plain)[holder] = dict(vars(graph)[holder])
    return plain


class _Graph(torch.nn.Module):
    """A graph that holds its weights, and reads its sizes off its tensors."""

    def __init__(self, graph: fx.GraphModule, weights: Mapping[int, torch.Tensor], sizes: Mapping[int, Any]) -> None:
        super().__init__()
        self.graph, self.sizes = _untraced(graph), dict(sizes)
        self.count = len(graph.graph.find_nodes(op="placeholder"))
        self.hold(weights)

    def hold(self, weights: Mapping[int, torch.Tensor]) -> None:
        for at, weight in weights.items():
            (self._parameters if isinstance(weight, torch.nn.Parameter) else self._buffers)[f"weight_{at}"] = weight  # type: ignore[assignment]

    def forward(self, *given: Any) -> Any:
        held, rest = {**self._parameters, **self._buffers}, iter(given)
        values: list[Any] = [None if at in self.sizes else held.get(f"weight_{at}") for at in range(self.count)]
        values = [next(rest) if each is None and at not in self.sizes else each for at, each in enumerate(values)]
        for at, (tensor, is_stride, dim) in self.sizes.items():
            values[at] = values[tensor].stride(dim) if is_stride else values[tensor].shape[dim]
        return self.graph(*values)


def _is_boxed_number(node: fx.Node) -> bool:
    """A Python float that may change arrives as a tensor, and is only ever read back."""
    value = node.meta.get("example_value")
    is_boxed = isinstance(value, torch.Tensor) and (value.dim(), value.dtype, value.is_cpu) == (0, torch.float64, True)
    return is_boxed and all(user.target == "item" for user in node.users)


class _Compiled:
    """Optimised on its first call, when the tensors are real."""

    def __init__(self, graph: fx.GraphModule, options: dict[str, Any]) -> None:
        self.graph, self.options, self.lock = graph, options, threading.Lock()
        nodes = graph.graph.find_nodes(op="placeholder")
        self.numbers = [at for at, node in enumerate(nodes) if _is_boxed_number(node)]
        for node in map(nodes.__getitem__, self.numbers):
            for item in list(node.users):
                item.replace_all_uses_with(node)
                graph.graph.erase_node(item)
            node.type = float
        graph.recompile()
        self.traced = [node.meta.get("example_value") for node in nodes]
        self.weights = [at for at, node in enumerate(nodes) if "_parameters_" in node.name or "_buffers_" in node.name]
        places = {
            str(size): (at, is_stride, dim)
            for is_stride in (True, False)
            for at, value in enumerate(self.traced)
            if isinstance(value, torch.Tensor)
            for dim, size in enumerate(value.stride() if is_stride else value.shape)
        }
        numbers = ((at, str(value)) for at, value in enumerate(self.traced) if isinstance(value, torch.SymInt))
        self.sizes = {at: places[name] for at, name in numbers if name in places}
        self.given = [at for at in range(len(nodes)) if at not in self.sizes and at not in self.weights]
        self.fast: Any = None

    def __call__(self, *values: Any) -> Any:
        if self.numbers:
            values = tuple(each.item() if at in self.numbers else each for at, each in enumerate(values))
        with self.lock:
            self.fast = self.fast or self.optimised(values)
        if self.fast is self.graph:
            return self.graph(*values)
        # Modules of one class share a graph, so each call brings its own weights.
        own = object.__new__(type(self.fast))
        own.__dict__ = {**vars(self.fast), "_parameters": {}, "_buffers": {}}
        own.hold({at: values[at] for at in self.weights})
        is_same = all(a is b for a, b in zip(own._parameters.values(), self.fast._parameters.values(), strict=True))
        is_same = is_same and all(
            a is b for a, b in zip(own._buffers.values(), self.fast._buffers.values(), strict=True)
        )
        return (self.fast if is_same else own).forward(*(values[at] for at in self.given))

    def optimised(self, values: Sequence[Any]) -> Any:
        module = _Graph(self.graph, {at: values[at] for at in self.weights}, self.sizes)
        tensors = {place: self.traced[at] for place, at in enumerate(self.given) if torch.is_tensor(self.traced[at])}
        dynamic = [
            f"{place}:{dim}={size}"
            for place, value in tensors.items()
            for dim, size in enumerate(value.shape)
            if str(size).isidentifier()
        ]
        backward = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in values)
        examples = [
            each.detach().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each
            for each in map(values.__getitem__, self.given)
        ]
        terms: dict[str, Any] = {"backward": backward, "dynamic": dynamic, "allow_tf32": _allows_tf32()}
        try:
            return optimize(module, examples, baselines=("eager",), **terms, **self.options)
        except KernelwrightError as error:
            warnings.warn(f"kernelwright left a graph to plain PyTorch: {error}", stacklevel=2)
            return self.graph


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
