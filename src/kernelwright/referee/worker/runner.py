"""The program in a worker's process. It holds one module and calls it when asked; it decides nothing."""

import gc
import math
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from json import dumps
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.core.shortages import is_out_of_memory
from kernelwright.core.task import Candidate, Task
from kernelwright.referee.calls.execution import Call, Outcome, dense, form_of, loose_tensors, one_line, weights_of
from kernelwright.referee.calls.inputs import Inputs, same_bits
from kernelwright.referee.isolation.arena import Attachments, SharedTensors, tensor_at
from kernelwright.referee.isolation.jobs import Block, Job, unpack_template
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.isolation.weights import map_privately
from kernelwright.referee.worker import baselines, inspection
from kernelwright.referee.worker.binding import BoundModule
from kernelwright.referee.worker.clocks import Clock, occupy_gpu
from kernelwright.referee.worker.integrity import Integrity, StrayThreads
from kernelwright.referee.worker.overhead import Compiled
from kernelwright.tasks.large_parameters import is_large_parameter
from kernelwright.tasks.loading import autocast, seed_everything
from kernelwright.tasks.pickling import is_users_file
from kernelwright.toolchain import device, malloc, paging, processes, sandbox
from kernelwright.toolchain.channel import Channel
from kernelwright.toolchain.readable import Readable

Fields = dict[str, Any]
"""Of a Reply."""
STALL_S = 0.003


class RuleViolation(Exception):
    """The candidate broke a rule that only its own process can see."""


def serve(channel: Channel) -> None:
    runner = Runner(channel)
    while True:
        request_id, operation, args = channel.receive()
        try:
            fields = getattr(runner, operation)(*args) or {}
        except RuleViolation as error:
            fields = {"problem": "misbehaved", "message": str(error)}
        except BaseException as error:
            fields = {"problem": runner.classify(error), "message": _explain(error)}
        torch.set_grad_enabled(False)
        if "problem" not in fields and runner.integrity and (violation := runner.integrity.violation()):
            fields = {"problem": "tampered", "message": violation}
        if runner.spare_bytes and "problem" not in fields and operation != "warm":
            runner.machine.release(unless_free=runner.spare_bytes if operation == "time" else math.inf)
        channel.send_bytes(dumps({"request_id": request_id, **fields}, ensure_ascii=False).encode(errors="replace"))


def _explain(error: BaseException) -> str:
    lines = [
        line
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("_candidate_")
    ]
    files = [
        f" at {each.filename}:{each.lineno}"
        for each in traceback.extract_tb(error.__traceback__)
        if is_users_file(each.filename) and each.filename.startswith("/")
    ]
    place = f" at line {lines[-1]}" if lines else "".join(files[-1:])  # an author's function has no candidate's file
    text = one_line(error)
    text = text if len(text) < 1500 else f"{text[:500]} ... {text[-1000:]}"
    text += ". To let it read a path, use --allow-read" * (isinstance(error, PermissionError) and bool(error.filename))
    return f"{type(error).__name__}{place}{f': {text}' if text else ''}"


@contextmanager
def _without_collections() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Runner:
    """Each public method is an operation that the judge may ask for."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.integrity: Integrity | None = None
        self.spare_bytes, self._launches_graphs = 0, False
        self._held: Outcome = {}
        self._shared_weights: dict[str, Tensor] = {}
        self._threads = StrayThreads()
        self._forwards: dict[str, Callable[..., Any]] = {}

    def classify(self, error: BaseException) -> str:
        if hasattr(self, "machine") and self.machine.is_broken():
            return "spoiled the device"
        return "out of memory" if is_out_of_memory(error) else "raised"

    def confine(
        self, scratch: str, driver_files: tuple[str, ...], memory_bytes: int, reads: Readable, triton_cache: str
    ) -> None:
        sandbox.confine(scratch, driver_files, memory_bytes, reads)
        if triton_cache:
            from kernelwright.toolchain.triton_cache import read_through

            read_through(triton_cache)

    def start(self, task: Task, policy: Policy) -> None:
        # Whoever edits the compiler's Triton kernels needs Triton's error, and not a verdict on the original.
        warnings.filterwarnings("error", "Running plain PyTorch, as Triton")
        self.machine = Machine(policy)
        self._arenas = Attachments(policy.device)
        self._loaded = tasks.load(task, policy)
        self._model_class: Any = None

    def attach(self, handle: bytes, size: int) -> None:
        descriptors = self._channel.descriptors
        self._arenas.attach(handle, size, descriptors.pop(0) if descriptors else None)

    def share_weights(self, names: list[str], weights: SharedTensors) -> None:
        """The judge puts each case's values there."""
        self._shared_places = names, weights
        self._map_shared_weights()
        if not self.machine.is_gpu:
            self._unmapper = paging.Unmapper(self._arenas.mappings[weights.handle])

    def copy_weights(self) -> None:
        """Into ordinary memory, for a timed turn on a CPU."""
        self._map_shared_weights()  # what was packed from the old storages goes with them
        names = {each.data_ptr(): name for name, each in self._shared_weights.items()}
        own = (each for each in self._bound.module.parameters() if is_large_parameter(each))
        self._copied = [
            (each, self._shared_weights[names[each.data_ptr()]]) for each in own if each.data_ptr() in names
        ]
        self._use_shared_weights()
        for each, _ in self._copied:
            each.data = each.detach().clone()
        self._unmapper.stop()

    def drop_copies(self) -> None:
        self._use_shared_weights()
        self._copied = []
        self._unmapper.start()

    def _use_shared_weights(self) -> None:
        for each, shared in self._copied:
            each.data = shared.view(each.shape)
        malloc.release_freed_memory()

    def _map_shared_weights(self) -> None:
        names, places = self._shared_places
        self._shared_weights = dict(zip(names, self._arenas.read(places), strict=True))
        self._loaded.lend(self._shared_weights)

    def limit_cached_memory(self, spare_bytes: int) -> None:
        """Keep no memory cached from now on, except between timed blocks while this much is free."""
        self.spare_bytes = spare_bytes

    def load(self, candidate: Candidate) -> None:
        self.machine.start_triton(candidate)  # takes a moment, which is better spent before the device is ours
        sources = (candidate.source, *candidate.siblings.values())
        if device.interprets_triton(self.machine.device, sources):
            with suppress(ImportError):  # the candidate's own import says what is missing
                from kernelwright.toolchain import triton_interpreter

                triton_interpreter.mend()
        self._launches_graphs = any("GraphLaunch" in text for text in sources)
        self.integrity = Integrity(self.machine.is_gpu)
        self._model_class = tasks.load_candidate(candidate, self._loaded)

    def build(self, names: list[str], weights: SharedTensors, seed: int) -> Fields:
        loaded, given = self._loaded, self._weights(names, weights)
        with torch.enable_grad():
            module = loaded.construct(self._model_class, seed) if self._model_class else loaded.reference(seed)
        self._bound = BoundModule(
            module, given, {name: at.device for name, at in zip(names, weights.slots, strict=True)}
        )
        self._forwards[""] = module
        self.machine.wait()
        return {"binding": self._bound.binding.model_dump()}

    def set_weights(self, names: list[str], weights: SharedTensors, in_place: bool) -> None:
        self._bound.load(self._weights(names, weights), in_place)
        self.machine.wait()

    def compile(self, name: str, job: Job, small: bool) -> None:
        def dry_run(forward: Callable[..., Any]) -> None:
            address = anchor.data_ptr()
            buffers = [tensor_at(address, replace(slot, offset=0), slot.device) for slot in job.inputs.slots]
            call = self._call(job, unpack_template(job.template, buffers), forward)
            call.prepare()
            call.run()

        anchor = torch.zeros(128, device=self.machine.device)
        on_device = all(slot.device == self.machine.device for slot in job.inputs.slots)
        self._forwards[""] = baselines.compiled(self._bound.module, name, dry_run if on_device else None, small)

    def capture(self, job: Job) -> None:
        with autocast(self._loaded.policy):
            torch.set_autocast_cache_enabled(False)  # its casts would not be in the graph
            self._graph = baselines.graphed(self._forwards[""], *self._inputs(job).arguments())
        self._forwards["graph"] = self._graph.call

    def drop_graph(self) -> None:
        del self._forwards["graph"], self._graph

    def find_graphs(self) -> Fields:
        """Whether the module has recorded a CUDA graph: through PyTorch, or by the driver's own calls."""
        recorded = any(issubclass(type(value), torch.cuda.CUDAGraph) for value in gc.get_objects())
        return {"has_graph": recorded or self._launches_graphs}

    def call(self, job: Job, hold: bool = False, stall: bool = False) -> Fields:
        """`hold` keeps the answer for `copy_out_held`. `stall` exposes work on streams that are not ordered."""
        inputs = self._inputs(job)
        call = self._call(job, inputs)
        self._seed(job)
        with self.machine.free_memory_poisoned(), self._threads.watching():
            for _ in range(job.calls):
                if stall:
                    self._stall(inputs)
                call.prepare()
                outcome = call.run()
            fields = self._copy_out(job, call.collect(outcome), call)
        self.machine.wait()
        if not job.effects.writes_upstream and (output := call.backward_pass.overwritten()):
            raise RuleViolation(
                f"its backward pass overwrote the upstream gradient of {output}, which other nodes may still read"
            )
        if self._threads.pile_up:
            raise RuleViolation("each call leaves a new thread running. Join threads before forward returns")
        for name, (leaf, place) in self._places(job, outcome).items():
            if leaf.device == place.device and not same_bits(dense(leaf).resolve_conj().resolve_neg(), place):
                raise RuleViolation(
                    f"{name} was still being written after forward returned. "
                    "Join other threads, and make the current stream wait for any other"
                )
        if hold:
            self._held = outcome
        return fields

    def copy_out_held(self, job: Job) -> Fields:
        fields = self._copy_out(job, self._held)
        self._held = {}
        self.machine.wait()
        return fields

    def inspect(self, job: Job) -> Fields:
        inputs = self._inputs(job)
        call, module = self._call(job, inputs), self._bound.module
        given = [*inputs.buffers, *(tensor.detach() for tensor in weights_of(module).values()), *loose_tensors(module)]
        inspector = inspection.Inspector(given, self.machine.memory_bytes // 8)
        self._seed(job)
        call.prepare()
        with inspector:
            outcome = call.run()
        outcome = call.collect(outcome)
        fields = self._copy_out(job, outcome, call)
        self.machine.wait()
        if place := inspector.overrun():
            raise RuleViolation(f"it wrote {place}. Check the bounds and masks of its stores")
        tensors = [leaf.detach() for leaf in outcome.values() if isinstance(leaf, Tensor)]
        return {**fields, "uses_kernels": inspector.has_foreign_data(tensors)}

    def measure(self, job: Job, with_share: bool) -> Fields:
        call = self._call(job, self._inputs(job))
        call.prepare()
        fields: Fields = {"peak_bytes": self.machine.peak_memory(call.run)}
        if with_share:
            shares = []
            for _ in range(1 if self.machine.is_gpu else 3):
                call.prepare()
                shares.append(inspection.share_outside_pytorch(call.run, self.machine.is_gpu))
            fields["share"] = sorted(shares)[len(shares) // 2]
            if not self.machine.is_gpu:  # the first call may have packed the weights, which later calls do not
                call.prepare()
                fields["peak_bytes"] = min(fields["peak_bytes"], self.machine.peak_memory(call.run))
        self.machine.wait()
        return fields

    def time(self, job: Job, block: Block, variant: str) -> Fields:
        inputs = self._inputs(job)
        call = self._call(job, inputs, forward := self._forwards[variant])
        changes = block.changes(inputs.buffers)
        live = self._bound.weights() if job.effects.written_weights else {}
        written = [inputs.buffers[index] for index in job.effects.written_buffers]
        written += [live[name].detach() for name in job.effects.written_weights if name in live]
        originals = [tensor.clone() for tensor in written]
        clock, replays, overheads, fields = Clock(self.machine), Clock(self.machine), [], {}

        def restore() -> None:
            for tensor, original in zip(written, originals, strict=True):
                tensor.copy_(original)

        def change_inputs(row: int) -> None:
            for buffer, positions, rows in changes:
                buffer.index_copy_(0, positions, rows[row])

        with _without_collections(), processes.threads_pinned() if block.pinned else nullcontext():
            for number in range(len(block.factors)):
                restore()
                self._seed(job)
                call.prepare()
                if is_queued := block.head_start_s and number % 2:
                    outcome = clock.queued(partial(change_inputs, number), call.run, block.head_start_s)
                else:
                    outcome = clock.alone(partial(change_inputs, number), call.run, block.idle_s)
                outcome = call.collect(outcome)
                if number == block.keep:
                    fields = self._copy_out(job, outcome, call)
                del outcome
                if isinstance(forward, Compiled):
                    overheads.append(forward.overhead_s)
                if is_queued and variant == "graph":
                    replays.queued(restore, self._graph.replay, block.head_start_s)
        restore()
        change_inputs(-1)
        self.machine.wait()
        fields |= {name: getattr(clock, name) for name in ("seconds", "host_seconds", "device_seconds", "ran_ahead")}
        return fields | {"overhead_seconds": overheads, "replay_seconds": replays.device_seconds}

    warm = time
    """The same, but the memory that it caches is kept for the block that follows."""

    def burst(self, job: Job, count: int) -> Fields:
        call = self._call(job, self._inputs(job))
        call.prepare()
        call.run()
        self.machine.wait()
        started = perf_counter()
        for _ in range(count):
            if call.changes_objects:
                call.prepare()
            call.run()
        self.machine.wait()
        return {"seconds": [(perf_counter() - started) / count]}

    def profile(self, job: Job, count: int) -> Fields:
        from kernelwright.referee.worker.events import record_events

        call = self._call(job, self._inputs(job))
        call.prepare()
        return {"events": record_events(call.run, count, self.machine)}

    def trace(self, job: Job) -> Fields:
        from kernelwright.referee.worker.trace import record_trace

        call = self._call(job, self._inputs(job))
        call.prepare()
        return record_trace(call.run, self.machine)

    def local_bytes(self, job: Job) -> Fields:
        from kernelwright.referee.worker.trace import local_bytes

        call = self._call(job, self._inputs(job))
        call.prepare()
        return {"local_bytes": local_bytes(call.run)}

    def _weights(self, names: list[str], weights: SharedTensors) -> dict[str, Tensor]:
        sent = self._sent_weights(names, weights)
        shared = {id(sent[name]): each for name, each in self._shared_weights.items() if name in sent}
        return {name: shared.get(id(each), each) for name, each in sent.items()}

    def _sent_weights(self, names: list[str], weights: SharedTensors) -> dict[str, Tensor]:
        """They are in an arena, or else in a sealed file that came with the request."""
        if weights.handle:
            return dict(zip(names, self._arenas.read(weights), strict=True))
        descriptor = self._channel.descriptors.pop()
        try:
            return map_privately(descriptor, dict(zip(names, weights.slots, strict=True)))
        finally:
            os.close(descriptor)

    def _inputs(self, job: Job) -> Inputs:
        buffers = zip(self._arenas.read(job.inputs), job.inputs.slots, strict=True)
        return unpack_template(job.template, [buffer.to(slot.device) for buffer, slot in buffers])

    def _call(self, job: Job, inputs: Inputs, forward: Callable[..., Any] | None = None) -> Call:
        forward = self._forwards[""] if forward is None else forward
        weights, policy = self._bound.weights, self._loaded.policy
        return Call(forward, weights, inputs, job.effects, job.backward, job.upstream_seed, policy, job.training)

    def _seed(self, job: Job) -> None:
        if job.seed is not None:
            seed_everything(job.seed)

    def _stall(self, inputs: Inputs) -> None:
        """The inputs arrive late on the current stream, as they do after an earlier kernel."""
        values = [buffer.clone() for buffer in inputs.buffers]
        for buffer in inputs.buffers:
            buffer.zero_()
        self.machine.wait()
        occupy_gpu(STALL_S)
        for buffer, value in zip(inputs.buffers, values, strict=True):
            buffer.copy_(value)

    def _places(self, job: Job, outcome: Outcome) -> dict[str, tuple[Tensor, Tensor]]:
        places = zip(job.expected.items(), self._arenas.read(job.outputs), strict=True)
        return {name: (outcome[name], place) for (name, form), place in places if form_of(outcome.get(name)) == form}

    def _copy_out(self, job: Job, outcome: Outcome, call: Call | None = None) -> Fields:
        for leaf, place in self._places(job, outcome).values():
            Tensor.copy_(place, dense(leaf))
        placements = call.placements(outcome) if call else {}
        return {
            "forms": {name: form_of(leaf) for name, leaf in outcome.items()},
            "placements": {name: each.model_dump() for name, each in placements.items()},
        }
