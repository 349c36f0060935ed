"""Runs cases in workers: inputs and weights go out through the arenas, and answers come back."""

import gc
import math
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from kernelwright.core.errors import JudgeError
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Fault
from kernelwright.referee.calls.execution import AFTER_CALL, Form
from kernelwright.referee.calls.gradients import GRADIENT_OF
from kernelwright.referee.calls.inputs import same_bits
from kernelwright.referee.isolation import access
from kernelwright.referee.isolation.arena import Arena, SharedTensors, lay_out
from kernelwright.referee.isolation.jobs import Binding, Job, Reply, pack_template
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.isolation.module_worker import START_TIMEOUT_S, Failure, ModuleWorker
from kernelwright.referee.isolation.weight_arena import WeightArena
from kernelwright.referee.isolation.weights import Weights
from kernelwright.referee.reference.oracle import Case, Oracle
from kernelwright.referee.reference.tolerance import Expectation
from kernelwright.tasks import files
from kernelwright.tasks.loading import load
from kernelwright.toolchain import cuda_driver, device, sandbox

MOVE_BYTES = 129 * 512
SMALL_SHARE = 64
"""A task is small if its reference needs under one part in this many of a GPU's memory."""


class Evaluation:
    """The task, the shared memory and the processes of one verdict or profile."""

    oracle: Oracle

    def __init__(self, task: Task, policy: Policy, seed: int) -> None:
        self.task, self.policy, self.seed = task, policy, seed
        self.is_gpu = policy.device != "cpu"
        self.is_small = False
        self.binding = Binding()
        self.isolation = sandbox.isolation()
        self._reads = access.at_start(task, policy)
        self._driver_files: tuple[str, ...] = sandbox.GPU_FILES if self.is_gpu else ()
        self._workers: list[ModuleWorker] = []
        self._inputs, self._outputs, self._weights = (Arena(policy.device) for _ in range(3))

    def spawn(self, confined: bool = False) -> ModuleWorker:
        """Start a process. It gets ready while the judge does."""
        self._workers.append(
            ModuleWorker(self.task, self.policy, self._reads if confined else None, self._driver_files)
        )
        return self._workers[-1]

    def open(self) -> None:
        """Load the task and run it once. Raises TaskError."""
        with cuda_driver.one_work_queue():
            self.machine = Machine(self.policy)
        with files.recording(self.task) as self._read_to_load:
            self.oracle = Oracle(load(self.task, self.policy), self.machine, self.seed)
        with self.device_in_use():
            with files.recording(self.task) as self._read_to_run:
                self.oracle.trace()
            used = (torch.cuda.max_memory_allocated() if self.is_gpu else 0) + getattr(self.oracle.arena, "size", 0)
            self.is_small = self.is_gpu and used * SMALL_SHARE < self.machine.memory_bytes

    @contextmanager
    def device_in_use(self, last: bool = False, may_share: bool = False) -> Iterator[None]:
        """A GPU is left as empty as it can be. With `last`, the workers are ended first.

        With `may_share`, other small tasks use it too, except within `device.exclusive`.
        """
        if not self.is_gpu:
            yield
            return
        has_room = 2 * torch.cuda.mem_get_info()[0] > self.machine.memory_bytes
        with (device.shared if may_share and self.is_small and has_room else device.exclusive)(self.policy.device):
            free_before = torch.cuda.mem_get_info()[0]
            try:
                yield
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                last = True
                raise
            finally:
                for worker in self._workers if last else ():
                    worker.kill()
                gc.collect()
                left_in_use = math.inf
                with suppress(RuntimeError):  # the context may be spoiled
                    self.machine.release()
                    left_in_use = free_before - torch.cuda.mem_get_info()[0]
                if last and left_in_use > self.machine.memory_bytes / 32:  # otherwise the next in line need not wait
                    self.close()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.stop()
        for arena in (self._inputs, self._outputs, self._weights):
            arena.close()
        if hasattr(self, "oracle") and self.oracle.arena:
            self.oracle.arena.close()

    @property
    def _shared_weights(self) -> WeightArena | None:
        """The judge's, if workers use them too. Each side must have its own of what the reference updates."""
        return None if self.oracle.writes_arena else self.oracle.arena

    def load_candidate(self, worker: ModuleWorker, candidate: Candidate) -> ModuleWorker:
        """Load and construct the candidate, in this process or a replacement. Raises Failure."""
        self._send_weights(self.oracle.weights)
        self.machine.start_triton(candidate)
        needed = self._read_to_load | self._read_to_run | files.of_candidate(candidate)
        if (reads := self._reads.with_read(needed)) != self._reads:  # a confinement cannot be widened
            worker.stop()
            self._reads = reads
            worker = self.spawn(confined=True)
        try:
            self._await_start(worker)
        except JudgeError:
            if not self.is_gpu:
                raise
            worker.stop()
            self.isolation = self.isolation and f"{self.isolation}, with /dev and /proc writable for the GPU driver"
            self._driver_files = sandbox.ALL_DRIVER_FILES
            worker = self.spawn(confined=True)
            self._await_start(worker)
        try:
            worker.ask("load", candidate)
            self.binding = self._build(worker).binding
            if self.is_gpu and self.oracle.has_hidden_state:  # a second build is kept and copied: make it out of turn
                self.oracle.loaded.reference(self.seed)
                self._build(worker)
        except Failure as failure:
            failure.fault = "build" if failure.raised else failure.fault
            raise
        return worker

    def load_baseline(self, worker: ModuleWorker) -> None:
        """Construct the reference in a baseline's process."""
        self._send_weights(self.oracle.weights)
        self._await_start(worker)
        self._build(worker, START_TIMEOUT_S)

    def dry_run_job(self) -> Job:
        """The form of the task's own call, with no memory behind it."""
        meta_inputs = self.oracle.meta_inputs
        slots, _ = lay_out(meta_inputs.buffers, self.oracle.input_devices)
        nowhere = SharedTensors(b"", ())
        inputs, backward = SharedTensors(b"", slots), self.policy.backward
        return Job(pack_template(meta_inputs), inputs, nowhere, {}, self.oracle.effects, backward, None, self.seed)

    def has_room(self, expectation: Expectation) -> bool:
        """The arenas of a large task cannot grow."""
        return not (self.oracle.large and self._inputs.size) or (
            self._inputs.has_room(expectation.case.inputs.buffers)
            and self._outputs.has_room(list(expectation.tensors.values()))
        )

    def make_job(self, expectation: Expectation) -> Job:
        """Put a case's inputs where workers find them. They keep their addresses from case to case."""
        case = expectation.case
        return Job(
            pack_template(case.inputs),
            self._inputs.write(case.inputs.buffers, MOVE_BYTES * case.moved),
            self._outputs.reserve(list(expectation.tensors.values())),
            {name: expectation.forms[name] for name in expectation.tensors},
            self.oracle.effects,
            case.backward,
            case.seed if self.oracle.traits.random else None,
            self.seed,
            case.calls,
            case.training,
        )

    def with_empty_outputs(self, worker: ModuleWorker, job: Job) -> Job:
        """The same job, with empty places for its answer. The arena may have moved since."""
        job = replace(job, outputs=replace(job.outputs, handle=self._outputs.handle))
        self._outputs.wipe(job.outputs)
        self.machine.wait()
        worker.attach(self._outputs)
        return job

    @property
    def spare_bytes(self) -> int:
        """Enough for any side's call, or for the float64 truth."""
        return 4 * self.oracle.bytes_moved

    @property
    def ran_short_of_memory(self) -> bool:
        """Whether memory has run out at any point, in the judge or in a worker."""
        in_judge = hasattr(self, "oracle") and self.oracle.short_of_memory
        return in_judge or any(worker.short_of_memory for worker in self._workers)

    def lacks_free_memory(self) -> bool:
        """Whether, with the workers gone, a GPU lacks the room that any implementation might need."""
        if not self.is_gpu:
            return False
        for worker in self._workers:
            worker.stop()
        return torch.cuda.mem_get_info()[0] < 3 * self.oracle.bytes_moved + (1 << 30)

    def write_inputs(self, buffers: list[Tensor], moved: bool = False) -> None:
        """`moved` is that of the case that the job was made for."""
        self._inputs.write(buffers, MOVE_BYTES * moved)

    def write_inputs_if_alike(self, job: Job, buffers: list[Tensor]) -> bool:
        """A task may draw other shapes each time, which the job's slots cannot take."""
        if alike := [buffer.shape for buffer in buffers] == [slot.shape for slot in job.inputs.slots]:
            self.write_inputs(buffers)
        return alike

    def prepare_worker(self, worker: ModuleWorker, case: Case, job: Job, keep_state: bool = False) -> None:
        """Bring a worker to the state in which the reference met the case."""
        if self.oracle.has_hidden_state and not keep_state:
            self._build(worker)
        self._share(case.weights)
        if worker.weights() is not case.weights or self.oracle.effects.written_weights:
            self._ask_with(case.weights, worker, "set_weights", case.weights_in_place)
            worker.weights = weakref.ref(case.weights)
        self._outputs.wipe(job.outputs)
        if self.oracle.large:
            self.machine.release(unless_free=self.spare_bytes)
        self.machine.stop_threads()
        worker.attach(self._inputs, self._outputs)

    @property
    def copies_weights_in_turn(self) -> bool:
        return not self.is_gpu and self._shared_weights is not None

    @contextmanager
    def with_own_weights(self, worker: ModuleWorker) -> Iterator[None]:
        """Only the side that is being timed has its weights in ordinary memory. See `copies_weights_in_turn`."""
        unmapper = self.oracle.arena and self.oracle.arena.unmapper
        assert unmapper
        worker.ask("copy_weights")
        unmapper.stop()
        try:
            yield
        finally:
            unmapper.start()
        worker.ask("drop_copies")

    def answer(self, job: Job) -> dict[str, Tensor]:
        return dict(zip(job.expected, self._outputs.read(job.outputs), strict=True))

    def check_inputs(self, case: Case, job: Job) -> None:
        """Raises Failure if the worker wrote where the reference does not."""
        if not self._inputs.guards_intact(job.inputs):
            raise Failure("wrote outside the bounds of an input. Check the bounds and masks of its stores", "conduct")
        for index, (now, given) in enumerate(zip(self._inputs.read(job.inputs), case.inputs.buffers, strict=True)):
            if index not in job.effects.written_buffers and not same_bits(now, given.to(now.device)):
                name = case.inputs.first_view(index).name
                raise Failure(f"modified its input, {name}, which the reference leaves alone", "conduct")
        self.check_weights()

    def check_weights(self) -> None:
        """After a worker's turn. Raises Failure."""
        if (arena := self._shared_weights) and not arena.is_intact() and not arena.is_written_by_reference:
            raise Failure("modified a weight that the reference leaves alone, or wrote next to one", "conduct")

    def checked_answer(self, forms: dict[str, Form], expected: dict[str, Form], job: Job) -> dict[str, Tensor]:
        """The answer's tensors, if its structure, shapes and dtypes are right. Raises Failure."""
        renamed = self._weights_not_compared()
        reshaped = {name for name in expected if name in renamed and forms.get(name) != expected[name]}
        for name, form in expected.items():
            if name not in reshaped and forms.get(name) != form:
                if name not in forms:
                    given = ", ".join(list(forms)[:6])[:200] or "nothing"
                    raise Failure(f"gave {given}, but no {name} ({form})", "shape")
                text = f"gave {name} as {str(forms[name])[:200]} where the reference gives {form}"
                raise Failure(text, _fault_in(forms[name], form))
        if extra := [name for name in forms if name not in expected]:
            raise Failure(f"gave {extra[0][:200]}, which the reference does not", "shape")
        return {name: tensor for name, tensor in self.answer(job).items() if name not in reshaped}

    def _weights_not_compared(self) -> set[str]:
        """Updates and gradients of weights that the candidate keeps in another form."""
        binding = self.binding
        others = self.oracle.weights.keys() - binding.by_name if binding.has_others else binding.by_value
        return {text for name in others for text in (GRADIENT_OF + name, name + AFTER_CALL)}

    def _await_start(self, worker: ModuleWorker) -> None:
        try:
            worker.attach(self._weights)
            if arena := self._shared_weights:
                worker.attach(arena)
                worker.send("share_weights", list(arena.tensors), arena.shared)
            if self.oracle.large:
                worker.send("limit_cached_memory", self.spare_bytes)
            worker.receive(START_TIMEOUT_S)
        except Failure as failure:
            raise JudgeError(f"A worker could not get ready: it {failure}") from None

    def _share(self, weights: Weights) -> None:
        if arena := self._shared_weights:
            arena.lend(weights)

    def _send_weights(self, weights: Weights) -> SharedTensors:
        if weights.file:  # workers map it for themselves
            return SharedTensors(b"", tuple(weights.slots[name] for name in weights))
        shared = self._weights.write(list(weights.values()))
        self.machine.wait()
        return shared

    def _ask_with(
        self, weights: Weights, worker: ModuleWorker, operation: str, option: object, timeout_s: float | None = None
    ) -> Reply:
        shared, descriptor = self._send_weights(weights), weights.file.descriptor if weights.file else None
        worker.attach(self._weights)
        return worker.ask(operation, list(weights), shared, option, timeout_s=timeout_s, descriptor=descriptor)

    def _build(self, worker: ModuleWorker, timeout_s: float | None = None) -> Reply:
        worker.weights = weakref.ref(self.oracle.weights)
        self._share(self.oracle.weights)
        reply = self._ask_with(self.oracle.weights, worker, "build", self.seed, timeout_s)
        self.check_weights()
        return reply


def _fault_in(given: Form, expected: Form) -> Fault:
    if given.kind == "overridden":
        return "conduct"
    return "dtype" if (given.kind, given.detail) == (expected.kind, expected.detail) else "shape"
