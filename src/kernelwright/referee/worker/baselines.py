"""PyTorch's own ways to run the reference faster: torch.compile and CUDA graphs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelwright.referee.worker.overhead import Compiled
from kernelwright.tasks.objects import has_objects, opened

Forward = Callable[..., Any]
OPTIONS: dict[str, dict[str, Any]] = {"compile": {}, "max-autotune": {"max_autotune": True, "freezing": True}}


class _BuiltOnly(Exception):
    """Ends a call once its graph is compiled, before any kernel runs."""


@dataclass(frozen=True)
class Graphed:
    call: Forward
    """Held to a candidate's rules: it takes inputs at any address, and its outputs outlive the next call."""
    replay: Callable[[], None]
    """What remains of it in a model's graph, where nothing is copied in or out."""


def compiled(module: torch.nn.Module, name: str, dry_run: Callable[[Forward], object] | None, small: bool) -> Compiled:
    """`dry_run` calls its argument on tensors that have no memory. That builds the kernels with the device idle."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    for option, value in OPTIONS[name].items():
        setattr(config, option, value)
    if hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):
        torch._functorch.config.force_non_lazy_backward_lowering = True  # or it is built while the device is held
    if small:
        config.compile_threads = 1  # a pool takes longer to start than a few kernels take to build
    is_dry_run = True

    def backend(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Forward:
        built: Any = compile_fx(graph, examples)

        def run(*args: Any) -> Any:
            if is_dry_run:
                raise _BuiltOnly
            return built(*args)

        return run

    if dry_run is not None and not OPTIONS[name]:  # autotuning runs kernels as it builds them
        whole = torch.compile(module, backend=backend, fullgraph=True, dynamic=False)
        with suppress(Exception):
            try:
                dry_run(whole)
            except _BuiltOnly:
                is_dry_run = False
                return Compiled(whole)
        torch._dynamo.reset()
    return Compiled(torch.compile(module, dynamic=False))


def graphed(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graphed:
    found, structure = pytree.tree_flatten_with_path(opened((args, kwargs)))
    leaves = [leaf for _, leaf in found]
    static = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def run() -> Any:
        static_args, static_kwargs = pytree.tree_unflatten(static, structure)  # a cache among them is made anew
        return forward(*static_args, **static_kwargs), (static_args, static_kwargs)

    places = [(place, leaf) for place, leaf in enumerate(static) if isinstance(leaf, Tensor)]
    versions = [leaf._version for _, leaf in places]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            run()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            result, left = run()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    written = [pair for pair, version in zip(places, versions, strict=True) if pair[1]._version != version]
    is_flat = not kwargs and len(args) == len(leaves) and all(map(pytree.tree_is_leaf, args))
    objects = [at for at, each in enumerate((*args, *kwargs.values())) if has_objects(each)]
    kept = [(*left[0], *left[1].values())[at] for at in objects]
    targets = [leaf for _, leaf in places]
    made, form = pytree.tree_flatten(opened((result, kept)))
    outputs = list({id(leaf): leaf for leaf in made if isinstance(leaf, Tensor)}.values())

    def fetch(value: Any, path: Any) -> Any:
        for key in path:
            value = key.get(value)
        return value

    def replay(*args: Any, **kwargs: Any) -> Any:
        given = args if is_flat and not objects else [fetch((args, kwargs), path) for path, _ in found]
        _copy_all(targets, [given[place] for place, _ in places])
        graph.replay()
        for place, leaf in written:
            given[place].copy_(leaf)
        if isinstance(result, Tensor) and not objects:
            return result.clone()
        _copy_all(clones := [torch.empty_like(leaf) for leaf in outputs], outputs)
        by_id = dict(zip(map(id, outputs), clones, strict=True))
        answer, changed = pytree.tree_unflatten([by_id.get(id(leaf), leaf) for leaf in made], form)
        for at, each in zip(objects, changed, strict=True):
            vars((*args, *kwargs.values())[at]).update(vars(each))
        return answer

    return Graphed(replay, graph.replay)


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Many of one type take one launch."""
    if len(targets) < 4:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return
    for dtype in {each.dtype for each in targets}:
        alike = [at for at, each in enumerate(targets) if each.dtype == dtype]
        torch._foreach_copy_([targets[at] for at in alike], [sources[at] for at in alike])
