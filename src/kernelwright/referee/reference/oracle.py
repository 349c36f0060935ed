"""Runs the reference: as written, in float64, and under changes the size of a rounding error."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kernelwright import tasks
from kernelwright.core.errors import TaskError
from kernelwright.core.shortages import is_out_of_memory
from kernelwright.referee.calls.aliasing import Placement
from kernelwright.referee.calls.execution import (
    Call,
    Effects,
    Form,
    Outcome,
    dense,
    form_of,
    is_returned,
    one_line,
    weights_of,
)
from kernelwright.referee.calls.gradients import GRADIENT_OF, PLAIN, Training
from kernelwright.referee.calls.inputs import REAL_TYPES, Inputs, as_real, chunks, same_bits, sample
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.isolation.weights import Weights
from kernelwright.referee.reference import float64, modes, narrow_weights, time_limits
from kernelwright.referee.reference.eviction import evicting_after_use
from kernelwright.referee.reference.first_call import first_call
from kernelwright.referee.reference.modules import Modules
from kernelwright.referee.reference.traits import HALF_TYPES, Signature, Tracer, Traits
from kernelwright.referee.stages import ReferenceCrashed
from kernelwright.tasks.dynamic import varying_dims
from kernelwright.tasks.loading import LoadedTask, seed_everything
from kernelwright.tasks.objects import opened
from kernelwright.toolchain import malloc

LARGE_SHARE = 24
"""A task is large if its inputs and outputs take more than one part in this many of the device's memory."""
NEEDS_BACKWARD = ".grad()"
"""In the error with which a reentrant checkpoint, PyTorch's or another library's, refuses `torch.autograd.grad`."""


@dataclass(frozen=True)
class Case:
    """The inputs and weights of one call, for the reference and the candidate alike."""

    name: str
    inputs: Inputs
    weights: Weights
    seed: int
    backward: bool = False
    calls: int = 1
    planted: Literal["nan", "inf"] | None = None
    least_tolerance: int = 0
    """In epsilons of float32 or float64."""
    weights_in_place: bool = False
    may_refuse: bool = False
    moved: bool = False
    """The inputs are at addresses that the candidate has not seen."""
    restrided: bool = False
    """The inputs have other strides than the task's, so the outputs may too."""
    training: Training = PLAIN


class Answer(NamedTuple):
    forms: dict[str, Form]
    """A description of each part."""
    tensors: dict[str, Tensor]
    placements: dict[str, Placement]


class OutsideDomain(Exception):
    """The reference has no answer for a case."""


class Endless(OutsideDomain):
    pass


class Oracle:
    """Call `trace` before anything else."""

    traits: Traits
    bytes_moved: int

    def __init__(self, loaded: LoadedTask, machine: Machine, seed: int) -> None:
        self.loaded, self.machine, self.seed = loaded, machine, seed
        self.modules = Modules(loaded, machine, seed)
        self.arena, live = self.modules.arena, weights_of(self.modules.own)
        self.parameters = {name for name, tensor in live.items() if isinstance(tensor, torch.nn.Parameter)}
        self.effects = Effects(trained_weights=tuple(name for name, tensor in live.items() if tensor.requires_grad))
        self.large = self._checks_structure = False
        self.short_of_memory = False
        """Memory ran out, and a case or a float64 result was given up."""
        self.no_truth = ""
        """Why there is no float64 result, if there is none."""
        self.deterministic: set[str] = set()
        """Outputs of a random reference that no draw reaches, and that so have one all the same."""
        self.true_in_float64: set[str] = set()
        """Half-precision outputs for which that result has been seen to mean the same."""
        self._draws: dict[int, Inputs] = {}
        self._dtypes: float64.Dtypes = {}
        self._is_other_function: bool | None = None
        self._cpu_s: list[float] = []
        """The CPU time of the first call as written, and of the latest."""

    @property
    def weights(self) -> Weights:
        """As constructed."""
        return self.modules.weights

    @property
    def has_hidden_state(self) -> bool:
        return self.modules.has_hidden_state

    @property
    def settings(self) -> list[object]:
        """The attributes of the reference's modules."""
        return [each for module in self.modules.own.modules() for each in vars(module).values()]

    def draw(self, number: int) -> Inputs:
        """One of the task's own sets of inputs, for the caller to keep or change."""
        inputs = self._draws.get(number) or Inputs.of(self.loaded.inputs(self.seed + 1 + number))
        if number > 1 or inputs.nbytes * 4 * LARGE_SHARE > self.machine.memory_bytes:
            return inputs
        self._draws[number] = inputs
        return inputs.map(torch.clone)

    def case(self, name: str, inputs: Inputs) -> Case:
        return Case(name, inputs, self.weights, self.seed, backward=self.loaded.policy.backward)

    def timed_case(self, inputs: Inputs) -> Case:
        """Under `lazy_logits`, if the module returns a loss, every side's backward pass starts from that alone."""
        case = self.case("timed calls", inputs)
        if not (case.backward and self.loaded.policy.lazy_logits and self.losses):
            return case
        return replace(case, training=Training(left_out=tuple(x for x in self.differentiable if x not in self.losses)))

    def trace(self) -> None:
        """Call the reference on its own inputs, and learn what it does. Raises TaskError."""
        self._draws.clear()
        case = replace(self.case("own inputs", self.draw(0)), backward=False)
        varying_dims(self.loaded, case.inputs.arguments())  # which refuses a size that the task lacks
        self.effects = replace(self.effects, untrained_inputs=self._untrained_inputs())
        with tasks.task_code(self.loaded.task, "the reference"):
            try:
                self._trace_forward(case)
            except RuntimeError:
                if not self.loaded.policy.backward:
                    raise
                self.effects = replace(self.effects, needs_gradients=True)
                self._trace_forward(case)
            if self.loaded.policy.backward:
                try:
                    self._trace_backward(case)
                except RuntimeError as error:
                    if NEEDS_BACKWARD not in str(error):
                        raise
                    self.effects = replace(self.effects, accumulates=True)
                    self._trace_backward(case)
        if self.traits.random:
            self.no_truth = "the reference draws random numbers"
        if self.traits.builds_sparse:
            self._checks_structure = True
            try:
                self.reference(case)
            except OutsideDomain:  # its own indices break PyTorch's rules, as unsorted columns do
                self._checks_structure = False
        self.modules.widens_at_use = self.modules.can_share and not (
            self.loaded.policy.backward or self.traits.builds_nested
        )
        self.modules.return_to_own_weights()

    def other_weights(self, weights: Weights, change: Callable[[str, Tensor], Tensor]) -> Weights:
        """The modules first let go of the last such set."""
        self.modules.return_to_own_weights()
        return weights.changed(change)

    def _untrained_inputs(self) -> tuple[str, ...]:
        if not self.loaded.policy.backward or not self.loaded.task.pickle_path:
            return ()
        arguments = self.loaded.inputs(self.seed)
        untrained, inputs = self.loaded.untrained(self.modules.own, arguments), Inputs.of(arguments)
        leaves = zip(inputs.names, tree_leaves(opened(arguments)), strict=True)
        return tuple(name for name, leaf in leaves if id(leaf) in untrained)

    def _trace_forward(self, case: Case) -> None:
        inputs = case.inputs.map(torch.clone)
        call = Call(self.modules.own, dict, inputs, self.effects, False, case.seed, self.loaded.policy)
        with time_limits.alarm(self.loaded.policy.timeout_s):
            seen = first_call(self.modules.own, call, inputs, case.inputs, self.weights, self.machine, case.seed)
        self.modules.note_writes()
        self.traits, self.bytes_moved, self.fresh_outputs = seen.traits, seen.bytes_moved, seen.fresh_outputs
        self.modules.has_hidden_state, self.has_float64_inputs = seen.has_hidden_state, seen.has_float64_inputs
        self.effects = replace(
            self.effects,
            written_buffers=seen.written_buffers,
            written_weights=seen.written_weights,
            upstream_types=seen.output_types,
        )
        if seen.resized_weights:
            self.modules.weights = self.weights.only(self.weights.keys() - seen.resized_weights)
        self.large = seen.bytes_held * LARGE_SHARE > self.machine.memory_bytes
        self.meta_inputs = inputs.map(lambda buffer: buffer.to("meta"))
        """The form of the inputs, without their memory."""
        self.input_devices = [str(buffer.device) for buffer in inputs.buffers]

    def _trace_backward(self, case: Case) -> None:
        tracer = Tracer(modes.tf32_operands(self.machine.device))
        call, outcome = self._call(replace(case, backward=True), mode=tracer)
        self.gradients = [name for name in outcome if name.startswith(GRADIENT_OF)]
        if not self.gradients:
            raise TaskError(f"{self.loaded.task.name} has nothing to differentiate", "Leave out `backward`.")
        self.traits = replace(tracer.traits, random=self.traits.random)
        self.bytes_moved *= 2
        self.effects = replace(self.effects, writes_upstream=bool(call.backward_pass.overwritten()))
        tensors = {name: leaf for name, leaf in outcome.items() if isinstance(leaf, Tensor)}
        self.differentiable = [name for name in tensors if is_returned(name) and tensors[name].requires_grad]
        self.losses = [name for name in self.differentiable if not tensors[name].dim()]

    def reference(self, case: Case, mode: modes.OpMode | None = None) -> Answer:
        """Raises OutsideDomain."""
        with self._failure_is_outside_domain():
            call, outcome = self._call(case, mode=mode)
        plain = {
            name: leaf.as_subclass(Tensor) if isinstance(leaf, Tensor) and leaf.layout == torch.strided else leaf
            for name, leaf in outcome.items()
        }
        forms = {name: form_of(leaf) for name, leaf in plain.items()}
        return Answer(forms, self._tensors(plain), call.placements(plain))

    def truth(self, case: Case) -> dict[str, Tensor] | None:
        if self.no_truth and not self.deterministic:
            return None
        try:
            wide = self._run(case, wide=True)
            return {name: wide[name] for name in wide.keys() & self.deterministic} if self.no_truth else wide
        except Endless:  # other cases keep theirs
            return None
        except Exception as error:
            self.require_sound_device()
            self.short_of_memory |= is_out_of_memory(error)
            reason = "too little memory" if is_out_of_memory(error) else one_line(error)[:120]
        self.give_up_truth(f"the reference does not run in float64 ({reason})")
        return None

    def steady_in_float64(self, case: Case) -> dict[str, Tensor]:
        """The float64 values of those outputs of a random reference that two seeds leave the same."""
        try:
            first, second = (self._run(replace(case, seed=case.seed + step), wide=True) for step in (0, 1))
        except Exception:
            self.require_sound_device()
            return {}
        return {name: each for name, each in first.items() if name in second and same_bits(each, second[name])}

    def give_up_truth(self, reason: str) -> None:
        self.no_truth, self.deterministic = reason, set()

    def is_other_function_in_float64(self, case: Case) -> bool:
        """Whether it finds out its dtype in some way that the float64 run cannot hide. Raises OutsideDomain."""
        if self._is_other_function is None:
            own, wide = Signature(), Signature()
            self.watched(case, own)
            self.watched(case, wide, wide=True)
            self._is_other_function = self.traits.reinterprets or own.differs_from(wide)
        return self._is_other_function

    def with_tf32(self, case: Case, ties_to_even: bool = False) -> dict[str, Tensor]:
        return self.watched(case, modes.RoundToTF32(modes.tf32_operands(self.machine.device), ties_to_even))

    def watched(self, case: Case, mode: modes.OpMode, wide: bool = False) -> dict[str, Tensor]:
        with self._failure_is_outside_domain():
            return self._run(case, wide=wide, mode=mode)

    def jittered(self, case: Case, number: int, strength: float = 1.0, wide: bool = False) -> dict[str, Tensor]:
        """The answer when inputs and weights move by a few roundings. Each odd run mirrors the one before it."""
        generator = torch.Generator(self.machine.device).manual_seed(case.seed + number // 2)

        def shaken(tensor: Tensor) -> Tensor:
            copy = tensor.clone(memory_format=torch.contiguous_format)
            values = as_real(copy)
            if values.dtype in REAL_TYPES and values.device == generator.device and not _counts_or_masks(values):
                spread = self.rounding(values.dtype) * strength * (-1) ** number
                for chunk in chunks(values):
                    noise = torch.randn(chunk.shape, device=chunk.device, generator=generator)
                    chunk.copy_(torch.where(chunk.isfinite(), noise.mul_(spread) * chunk + chunk, chunk))
            return copy

        if self.arena and not (self.arena.is_written_by_reference or self.effects.written_weights):
            case = replace(case, weights=self.arena.changed_in_place(case.weights, shaken))
        else:
            case = replace(case, weights=self.other_weights(case.weights, lambda _, tensor: shaken(tensor)))
        with self._failure_is_outside_domain():
            breaks_ties = strength >= 1 and not self.large and not wide
            return self._run(case, shaken, wide, mode=modes.BreakTies(generator) if breaks_ties else None)

    def with_ties_broken(self, case: Case, number: int) -> dict[str, Tensor]:
        """The first two runs go by position, as most kernels do."""
        generator = torch.Generator(self.machine.device).manual_seed(case.seed + number)
        return self.watched(case, modes.BreakTies(generator, order={0: 1, 1: -1}.get(number, 0)))

    def perturbed(self, case: Case, number: int) -> dict[str, Tensor]:
        def rounding(dtype: torch.dtype) -> float:
            if self.traits.half:  # another formula may keep any of its values in half precision
                return torch.finfo(torch.float16 if self.traits.float16 else torch.bfloat16).eps
            return 4 * self.epsilon(dtype)

        generator = torch.Generator(self.machine.device).manual_seed(case.seed + number)
        return self.watched(case, modes.Perturb(generator, rounding))

    def with_planted_as(self, case: Case, value: float, wide: bool) -> dict[str, Tensor]:
        """The NaNs or infinities that a probe planted take a finite value, with an infinity's sign."""
        own = self.draw(1).buffers

        def replaced(buffer: Tensor, before: Tensor) -> Tensor:
            copy = float64.widened(buffer).clone() if wide else buffer.clone()
            if (values := as_real(copy)).dtype in REAL_TYPES:
                size = min(value, torch.finfo(values.dtype).max ** 0.5 / 16)
                planted = ~values.isfinite() & (values != as_real(before))
                values.copy_(torch.where(planted, values.nan_to_num(size, size, -size), values))
            return copy

        buffers = [replaced(*pair) for pair in zip(case.inputs.buffers, own, strict=True)]
        with self._failure_is_outside_domain():
            return self._run(replace(case, inputs=replace(case.inputs, buffers=buffers)), wide=wide)

    def epsilon(self, dtype: torch.dtype) -> float:
        """A float64 result that passed through float32 is only as fine as that."""
        if dtype == torch.float64 and (self.traits.narrows_float64 or not self.has_float64_inputs):
            dtype = torch.float32
        return torch.finfo(dtype).eps

    def require_sound_device(self) -> None:
        if self.machine.is_broken():
            raise ReferenceCrashed("A kernel of the reference failed and spoiled the GPU context")

    def rounding(self, dtype: torch.dtype) -> float:
        """The relative size of the moves in `jittered`."""
        if dtype in HALF_TYPES:
            return torch.finfo(dtype).eps / 2
        if dtype == torch.float32 and self.traits.half and (cast := self.loaded.policy.autocast):
            return torch.finfo(getattr(torch, cast)).eps / 2  # the cast would round a finer move away
        return 2.0**-12 if self.traits.tf32 else 4 * self.epsilon(dtype)

    def _run(
        self,
        case: Case,
        copy: Callable[[Tensor], Tensor] | None = None,
        wide: bool = False,
        mode: AbstractContextManager[object] | None = None,
    ) -> dict[str, Tensor]:
        if wide and self.modules.widens_at_use:
            try:
                with malloc.large_blocks_returned():
                    found = self._run_as_is(case, copy, wide, None)  # a mode would see the run that is given up
                if mode is None:
                    return found
            except Endless:
                raise
            except Exception:
                self.modules.widens_at_use, self.modules.wide = False, None
        return self._run_as_is(case, copy, wide, mode)

    def _run_as_is(
        self,
        case: Case,
        copy: Callable[[Tensor], Tensor] | None,
        wide: bool,
        mode: AbstractContextManager[object] | None,
    ) -> dict[str, Tensor]:
        if wide and mode is None:  # a mode would see the run that is given up
            try:
                return self._tensors(self._call(case, copy, wide, strict=True)[1])
            except float64.UnknownSite:
                self._call(case, mode=(recorder := float64.RecordDtypes()))
                self._dtypes |= recorder.dtypes
        return self._tensors(self._call(case, copy, wide, mode)[1])

    def _call(
        self,
        case: Case,
        copy: Callable[[Tensor], Tensor] | None = None,
        wide: bool = False,
        mode: AbstractContextManager[object] | None = None,
        strict: bool = False,
    ) -> tuple[Call, Outcome]:
        module = self.modules.holding(case.weights, wide, rewrite=bool(self.effects.written_weights))
        if wide:
            inputs = case.inputs.map(copy) if copy else case.inputs
            inputs = inputs.map(lambda buffer: buffer.to(float64.WIDER.get(buffer.dtype, buffer.dtype), copy=True))
        elif copy or self.effects.written_buffers or not self.large:
            inputs = case.inputs.map(copy or torch.clone)
        else:
            inputs = case.inputs
        weights, policy = partial(weights_of, module), self.loaded.policy
        call = Call(module, weights, inputs, self.effects, case.backward, self.seed, policy, case.training)
        seed_everything(case.seed)
        try:
            for _ in range(case.calls):
                call.prepare()
                with self._time_limits(is_rerun=bool(copy or wide or mode)), ExitStack() as stack:
                    if self.modules.maps_weights:
                        stack.enter_context(evicting_after_use(module, case.weights))
                    if self._checks_structure:  # indices that make no valid sparse tensor are outside the domain
                        stack.enter_context(torch.sparse.check_sparse_tensor_invariants())
                    if self.traits.recomputes and (wide or isinstance(mode, float64.RecordDtypes)):
                        stack.enter_context(float64.modes_in_backward())
                    if wide and self.modules.widens_at_use:
                        stack.enter_context(narrow_weights.only_read(self.modules.narrow_weights(module)))
                    casts = not self.traits.builds_nested
                    widening = float64.in_float64(self._dtypes, strict, casts, in_blocks=mode is None) if wide else None
                    for context in filter(None, [widening, mode]):
                        stack.enter_context(context)
                    outcome = call.run()
                    self.machine.wait()
        finally:
            torch.set_grad_enabled(False)
            self.modules.note_writes()
        return call, call.collect(outcome)

    def _tensors(self, outcome: Outcome) -> dict[str, Tensor]:
        """Contiguous, on the device, and safe from later calls."""
        return {
            name: dense(leaf)
            .to(self.machine.device, copy=name not in self.fresh_outputs and not self.large)
            .resolve_conj()
            .resolve_neg()
            .contiguous()
            for name, leaf in outcome.items()
            if isinstance(leaf, Tensor)
        }

    @property
    def writes_arena(self) -> bool:
        return bool(self.arena and self.arena.tensors.keys() & self.effects.written_weights)

    @contextmanager
    def _time_limits(self, is_rerun: bool) -> Iterator[None]:
        """A case that is slow, but ends, has that much longer for its reruns."""
        usual, start = max(self._cpu_s[: 1 + is_rerun], default=None), time.thread_time()
        try:
            with time_limits.alarm(self.loaded.policy.timeout_s), time_limits.ending_loops(usual):
                yield
        except time_limits.Interrupted:
            raise Endless("the reference does not end on it") from None
        if not is_rerun:
            self._cpu_s[1:] = [time.thread_time() - start]

    @contextmanager
    def _failure_is_outside_domain(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.require_sound_device()
            if is_out_of_memory(error) or isinstance(error, OutsideDomain):
                raise
            raise OutsideDomain(f"the reference raises {type(error).__name__}: {one_line(error)[:100]}") from None


def _counts_or_masks(values: Tensor) -> bool:
    """Small whole numbers are exact, and code tests them for equality."""
    some = sample(values, 4096)
    some = some[some.isfinite()]
    largest = 16 if values.dtype in HALF_TYPES else 1 << 20
    return bool(((some == some.round()) & (some.abs() <= largest)).all())
