"""From a call of `generate` to the plan for the model's steps."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelwright.compiler.api import (
    Backend,
    Choices,
    NotCapturable,
    Plan,
    Region,
    Undecided,
    capture_with_one,
    describe_arguments,
    leaves_of,
    sizes_read_as_numbers,
    stays_on_device,
    with_greedy_tokens,
)
from kernelwright.core.record import Progress
from kernelwright.core.report import LeftOp
from kernelwright.generation.source import runtime

BATCH, PROMPT, CAPACITY = 16, 512, 1024
"""The sizes that schedules are chosen for. Any others run the same kernels."""
RECOMPUTE = 24
"""High, since a launch costs more than arithmetic on one token."""


@dataclass(frozen=True)
class Captured:
    plan: Plan
    layout: Any
    prefills: int
    """The plan's first regions take prompts."""
    left: tuple[LeftOp, ...]

    @property
    def replays(self) -> tuple[bool, bool]:
        """Whether a CUDA graph can replay a prompt, and a step."""
        pairs = zip(self.plan.regions, self.plan.programs, strict=True)
        each = [x.graph.device.type == "cuda" and not torch.version.hip and stays_on_device(y) for x, y in pairs]
        return all(each[: self.prefills]), all(each[self.prefills :])


class _FirstCall(BaseException):
    """Ends `generate` once the model has been called."""


def harmless(generate: Any) -> Any:
    """It, or a copy's if a call would change the model: compressed-tensors then unpacks every weight for good."""
    model = generate.__self__
    return copy.deepcopy(model).generate if "ct_decompress_hook" in vars(model) else generate


def repeatable(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Without the arguments that a call would change."""
    stateful = ("streamer", "logits_processor", "stopping_criteria", "cache", "past_key_values", "assistant_model")
    return {key: each for key, each in kwargs.items() if key not in stateful}


def first_call(generate: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What `generate` first gives the model together with a cache, which that call has filled."""
    model, kind = generate.__self__, type(generate.__self__)
    name = runtime()["_cache_name"](model)

    def call(self: Any, *given: Any, **inputs: Any) -> Any:
        outputs = model(*given, **inputs)
        if inputs.get(name) is None:
            return outputs
        raise _FirstCall(inputs)

    twin: Any = object.__new__(type(kind.__name__, (kind,), {"__module__": kind.__module__, "__call__": call}))
    twin.__dict__ = dict(vars(model))
    settings = repeatable(kwargs) | {"cache_implementation": None}
    try:
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            generate.__func__(twin, *args, **settings)
    except _FirstCall as stop:
        return dict(stop.args[0])
    raise NotCapturable("it is called with no cache")


def layout_of(model: Any, inputs: Mapping[str, Any]) -> Any:
    cache = inputs[runtime()["_cache_name"](model)]
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if model.config.is_encoder_decoder else [cache]
    tensors = [
        each
        for part in parts
        for layer in part.layers
        for each in (getattr(layer, x, None) for x in ("keys", "values"))
    ]
    if not all(map(runtime()["_is_dynamic"], parts)) or any(each is None or each.dim() != 4 for each in tensors):
        raise NotCapturable("its cache holds more than the keys and values of attention")
    if len({(each.dtype, each.device) for each in tensors if each is not None}) != 1:
        raise NotCapturable("its layers differ in dtype or in device")
    layers, crossed, *_ = [
        [(x.keys.shape[1], x.keys.shape[3], x.values.shape[3]) for x in part.layers] for part in parts
    ] + [[]]
    width = inputs["encoder_outputs"][0].shape[2] if crossed else 0
    return runtime()["_Layout"](parts[0].layers[0].keys.dtype, layers, crossed, width)


def capture_steps(model: Any, inputs: Mapping[str, Any], backend: Backend, progress: Progress) -> Captured:
    """Raises NotCapturable if a step of one token cannot be. An encoder-decoder's first step stays in PyTorch."""
    if model.training:
        raise NotCapturable("it is in train mode")
    layout = layout_of(model, inputs)
    choices = Choices(RECOMPUTE, generates=True, without=("mark constant",), shared_launches=backend.target.cuda_cpp)
    encoded = inputs["encoder_outputs"][0].shape[1] if layout.crossed else 0

    def planned(regions: list[Region]) -> Plan:
        try:
            (plan := Plan(regions, choices, backend)).render(plan.defaults())
        except Undecided as reason:
            raise NotCapturable(f"its kernels would need fixed sizes, since {reason}") from reason
        return plan

    progress("Capturing a step")
    steps = [_picking(each) for each in _regions(model, layout, 1, max(encoded, 2) * bool(encoded))]
    if layout.crossed:
        left = LeftOp(op="the encoder and the first step", reason="they run once in each call")
    else:
        progress("Capturing a prompt")
        try:
            prefills = _regions(model, layout, PROMPT, 0)
            return Captured(planned([*prefills, *steps]), layout, len(prefills), ())
        except NotCapturable as reason:
            left = LeftOp(op="prompts", reason=str(reason))
    return Captured(planned(steps), layout, 0, (left,))


def _picking(region: Region) -> Region:
    tokens = next(node for node, source in region.sources.items() if isinstance(source, str) and source == "args[0]")
    return replace(region, graph=with_greedy_tokens(region.graph, tokens))


def _regions(model: Any, layout: Any, count: int, encoded: int) -> list[Region]:
    """For a batch of one, and for any other."""
    names, meta = runtime(), torch.device("meta")
    sizes = names["_Sizes"](BATCH if count == 1 else 2, CAPACITY, encoded, encoded)
    space = names["_Workspace"](layout, sizes, meta)
    tokens, positions = (torch.empty(sizes.batch, count, dtype=torch.long, device=meta) for _ in range(2))
    dims = [(each, {1: "tokens"} if count > 1 else {}) for each in (tokens, positions)]
    dims += [(space.mask, {1: "capacity"}), *((each, {2: "capacity"}) for each in space.tensors)]
    if encoded:
        states, mask, crossed = space.encoded
        dims += [(states, {1: "encoded"}), (mask, {1: "encoder_mask"})]
        dims += [(each, {2: "encoded"}) for layer in crossed for each in layer]
    varying = {id(each): {0: "batch", **others} for each, others in dims}
    arguments = describe_arguments((tokens, positions, *space.arguments()[2:]), {}, varying)
    for leaf in leaves_of(arguments)[0].values():
        leaf.spec = replace(leaf.spec, device=model.device)
    step = names["_Substituted"](model, names["_Step"], count == 1).current()
    found = capture_with_one(step, arguments, model.device, "batch")
    for region in found:
        is_random = any(each.strides is not None and "attention" not in each.function for each in region.graph.effects)
        if region.guards.has_effects or region.changes or region.guards.keeps_objects or is_random:
            raise NotCapturable("a step has effects beyond its cache, as a hook that records does")
        if any(each.name == "n_capacity" for each in sizes_read_as_numbers(region.graph)):
            raise NotCapturable("it computes with the number of its keys, which a static cache would change")
        if len(region.graph.updates) != len(space.tensors):
            raise NotCapturable("a step writes to other tensors than its cache")
    return found
