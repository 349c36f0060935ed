"""What the reference's first call shows: its ops, what it changes, and the memory that it moves."""

import pickle
import random
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from kernelwright.referee.calls.execution import Call, dense, loose_tensors, weights_of
from kernelwright.referee.calls.inputs import Inputs, as_real, same_bits
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.isolation.weights import Weights
from kernelwright.referee.reference import modes
from kernelwright.referee.reference.traits import Tracer, Traits
from kernelwright.tasks.loading import seed_everything


@dataclass(frozen=True)
class FirstCall:
    traits: Traits
    output_types: dict[str, torch.dtype]
    fresh_outputs: list[str]
    """Those that share no memory with inputs or weights, so that later calls must leave them alone."""
    written_buffers: tuple[int, ...]
    written_weights: tuple[str, ...]
    resized_weights: set[str]
    has_hidden_state: bool
    """It changes something that loading its weights would not put back."""
    has_float64_inputs: bool
    bytes_moved: int
    """The least that any implementation must read and write."""
    bytes_held: int
    """Its inputs, and what it writes."""


def first_call(
    module: torch.nn.Module, call: Call, inputs: Inputs, own: Inputs, weights: Weights, machine: Machine, seed: int
) -> FirstCall:
    """`call` runs the module on `inputs`. `own` and `weights` keep the values from before it."""
    versions = [buffer._version for buffer in inputs.buffers]
    weight_versions = {name: tensor._version for name, tensor in weights_of(module).items()}
    attributes, tracer = _attributes(module), Tracer(modes.tf32_operands(machine.device))
    call.prepare()
    seed_everything(seed)
    generators = _generator_states(machine)
    with tracer:
        outcome = call.run()
        machine.wait()
    torch.set_grad_enabled(False)
    tracer.traits.random = generators != _generator_states(machine)
    after = weights_of(module)
    resized = {name for name, old in weights.items() if after[name].shape != old.shape}
    written_buffers = tuple(
        at for at, x in enumerate(inputs.buffers) if x._version != versions[at] or not same_bits(x, own.buffers[at])
    )
    written_weights = tuple(
        name
        for name, old in weights.items()
        if after[name]._version != weight_versions[name]
        or not same_bits(after[name].detach(), old.to(after[name].device))
    )
    operands = (*inputs.buffers, *after.values())
    given = {_address(tensor): tensor.untyped_storage().nbytes() for tensor in operands}
    given |= {_address(tensor): tensor.nbytes for tensor in loose_tensors(module)}
    outputs = {name: leaf for name, leaf in outcome.items() if isinstance(leaf, Tensor)}
    fresh = {name: x.nbytes for name, leaf in outputs.items() if _address(x := dense(leaf)) not in given}
    written = sum(fresh.values()) + sum(inputs.buffers[at].nbytes for at in written_buffers)
    return FirstCall(
        traits=tracer.traits,
        output_types={name: leaf.dtype for name, leaf in outputs.items()},
        fresh_outputs=list(fresh),
        written_buffers=written_buffers,
        written_weights=() if resized else written_weights,
        resized_weights=resized,
        has_hidden_state=bool(resized) or attributes != _attributes(module),
        has_float64_inputs=any(as_real(tensor).dtype == torch.float64 for tensor in operands),
        bytes_moved=written + sum(min(size, tracer.traits.bytes_read.get(key, 0)) for key, size in given.items()),
        bytes_held=inputs.nbytes + written,
    )


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _generator_states(machine: Machine) -> object:
    on_gpu = torch.cuda.get_rng_state().tolist() if machine.is_gpu else None
    return torch.get_rng_state().tolist(), on_gpu, random.getstate(), pickle.dumps(numpy.random.get_state())


def _attributes(module: torch.nn.Module) -> list[object]:
    """A fingerprint of the state that a state dict leaves out."""

    def mark(value: object, depth: int = 0) -> object:
        if isinstance(value, Tensor):
            return id(value), value._version
        if isinstance(value, list | tuple | dict) and depth < 3:
            return [mark(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        return repr(value) if isinstance(value, int | float | str) else None

    found: list[object] = []
    for part in module.modules():
        found += [mark(value) for name, value in vars(part).items() if name not in ("_parameters", "_buffers")]
        found += [mark(part._buffers.get(name)) for name in sorted(part._non_persistent_buffers_set)]
    return found
