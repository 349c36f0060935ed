"""What the judge asks of a worker's process, and the only answers that it will read."""

import pickle
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy
import torch
from pydantic import Field
from torch import Tensor

from kernelwright.core.profile import Span
from kernelwright.core.record import Record
from kernelwright.referee.calls.aliasing import Placement
from kernelwright.referee.calls.execution import Effects, Form
from kernelwright.referee.calls.gradients import PLAIN, Training
from kernelwright.referee.calls.inputs import Inputs
from kernelwright.referee.isolation.arena import SharedTensors
from kernelwright.tasks.argument_classes import pickle_arguments

MAX_REPLY_BYTES = 4 << 20
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]


@dataclass(frozen=True)
class Job:
    """A call: where its inputs are, and where each tensor of the answer goes if it has the expected form."""

    template: bytes
    inputs: SharedTensors
    outputs: SharedTensors
    expected: dict[str, Form]
    """The form of each tensor in `outputs`, in order."""
    effects: Effects
    backward: bool
    seed: int | None
    """Set if the generators must be seeded before each call."""
    upstream_seed: int
    calls: int = 1
    training: Training = PLAIN


def pack_template(inputs: Inputs) -> bytes:
    return pickle_arguments((inputs.structure, inputs.leaves, inputs.names))


def unpack_template(template: bytes, buffers: list[Tensor]) -> Inputs:
    structure, leaves, names = pickle.loads(template)
    return Inputs(structure, leaves, names, buffers)


@dataclass(frozen=True)
class Block:
    """A run of timed calls. A few input elements change before each, so that no remembered answer fits."""

    positions: dict[int, list[int]]
    """By buffer."""
    factors: numpy.ndarray
    """A row for each call, with a column for each position."""
    keep: int | None = None
    """The call whose answer is copied out."""
    idle_s: float = 0.0
    head_start_s: float = 0.0
    """Every second call is queued behind this much other work on the GPU, which shows the device's time alone."""
    pinned: bool = False
    """Each thread gets a core of its own."""

    def changes(self, buffers: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each buffer: it, the positions, and a row of values for each call. A last row undoes them."""
        found = []
        for index, positions in self.positions.items():
            buffer = buffers[index]
            where = torch.tensor(positions, device=buffer.device)
            factors = torch.tensor(self.factors[:, : len(positions)], dtype=torch.float32, device=buffer.device)
            values = buffer[where]
            if values.is_floating_point() or values.is_complex():
                rows = (values * factors).to(buffer.dtype)
            else:  # integers trade places, which keeps them in range
                rows = values[factors.argsort(1)]
            found.append((buffer, where, torch.cat([rows, values[None]])))
        return found


class Binding(Record):
    """How a candidate's weights correspond to the reference's."""

    by_name: list[str] = []
    by_value: list[str] = []
    """Found through equal seeding."""
    converts: bool = False
    """Its load_state_dict takes the reference's state, under other names."""
    has_others: bool = False
    """It has tensors that match none of the reference's, and that may be derived from them."""


class Event(Record):
    name: str
    calls: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Launch(Record):
    name: str
    blocks: Count
    threads: Annotated[int, Field(ge=1, le=1024)]
    registers: Count
    shared_bytes: Count


class Reply(Record):
    """Anything here may be a lie. The tensors are in the arena, and the judge has a clock of its own."""

    request_id: int
    problem: Literal["raised", "spoiled the device", "out of memory", "tampered", "misbehaved"] | None = None
    message: str = ""
    forms: dict[str, Form] = {}
    placements: dict[str, Placement] = {}
    seconds: list[Seconds] = []
    host_seconds: list[Seconds] = []
    device_seconds: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]] = []
    ran_ahead: list[bool] = []
    """For each queued call, whether it returned before the device had reached it."""
    overhead_seconds: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]] = []
    """Of a compiled baseline, for each call: the host's time outside Inductor's code."""
    replay_seconds: list[Seconds] = []
    """Of a baseline's graph, for each queued call: the device's time without the copies."""
    binding: Binding = Binding()
    uses_kernels: bool = False
    has_graph: bool = False
    share: Annotated[float, Field(ge=0, le=1)] | None = None
    peak_bytes: Annotated[int, Field(ge=0)] | None = None
    events: list[Event] = []
    spans: list[Span] = []
    launches: list[Launch] = []
    local_bytes: dict[str, Count] = {}
