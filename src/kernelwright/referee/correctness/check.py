"""The checks of correctness, in the order in which a candidate meets them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from kernelwright.core.errors import TaskError
from kernelwright.core.record import Progress
from kernelwright.core.shortages import is_out_of_memory
from kernelwright.core.verdict import Probe
from kernelwright.referee.calls import aliasing
from kernelwright.referee.calls.inputs import Inputs, as_real, as_words
from kernelwright.referee.correctness import distribution
from kernelwright.referee.correctness.layouts import Layouts
from kernelwright.referee.correctness.probes import MOST_SCALARS, Probes, Variation
from kernelwright.referee.correctness.ragged import Structure
from kernelwright.referee.evaluation import Evaluation
from kernelwright.referee.isolation.jobs import Job, Reply
from kernelwright.referee.isolation.module_worker import Failure, ModuleWorker
from kernelwright.referee.reference.oracle import Case, Oracle, OutsideDomain
from kernelwright.referee.reference.tolerance import Errors, Expectation
from kernelwright.referee.reference.traits import Tracer
from kernelwright.referee.stages import Probing

MOST_INPUTS_TRIED_ALONE = 12
GPU_REPEATS = 4
NO_MEMORY = "there is too little memory"
OWN_GENERATOR = "the candidate draws its own random numbers"
DONATED = "donated buffer"
"""In the error with which torch.compile refuses retain_graph."""


def own_expectation(oracle: Oracle) -> Expectation:
    """The reference's answer on its own inputs. Raises TaskError if that cannot serve to judge by."""
    _require_usable(expectation := _own_answer(oracle))
    return expectation


@contextmanager
def _called_again(oracle: Oracle) -> Iterator[None]:
    try:
        yield
    except OutsideDomain as error:
        raise TaskError(f"On a second call of {oracle.loaded.task.name}, {error}", "Make forward repeatable.") from None


def _own_answer(oracle: Oracle) -> Expectation:
    with _called_again(oracle):
        return Expectation(oracle, oracle.case("own inputs", oracle.draw(0)))


def _require_usable(expectation: Expectation) -> None:
    name = (oracle := expectation.oracle).loaded.task.name
    if not expectation.has_values():
        raise TaskError(
            f"The reference of {name} gives nothing to compare: no tensor, only empty ones, or only NaN",
            "Return its result from forward, and give it inputs in its domain.",
        )
    with _called_again(oracle):
        forms, again, _ = oracle.reference(expectation.case)
    if fault := "its form changes" if forms != expectation.forms else expectation.drift(again):
        raise TaskError(
            f"The reference of {name} does not agree with itself on equal inputs and seeds: {fault}",
            "Remove uninitialised memory, global state and unseeded generators from it.",
        )


class CorrectnessCheck:
    """Each method raises Failure at the first thing that the candidate gets wrong."""

    def __init__(
        self, evaluation: Evaluation, candidate: ModuleWorker, unsafe: frozenset[str], progress: Progress
    ) -> None:
        self.evaluation, self.candidate, self.oracle = evaluation, candidate, evaluation.oracle
        self.probes = Probes(evaluation.oracle)
        self.results: list[Probe] = []
        self.warnings: list[str] = []
        self.current = "own inputs"
        self.errors: Errors | None = None
        self.reference_errors: Errors | None = None
        self.degenerate = self.uses_kernels = self.own_random_numbers = False
        self.forgiven: dict[str, float] = {}
        self._unsafe, self._progress = unsafe, progress
        self._held: tuple[Job, dict[str, int]] | None = None
        self._would_pass: Callable[[dict[str, Tensor] | None], bool] | None = None
        self._output_varies = False
        self._deterministic: set[str] = set()

    def before_timing(self) -> None:
        self.own_inputs()
        self._try("new inputs at the same addresses", [lambda: self._case(self.probes.fresh(1))], shows_variation=True)
        self._try("new inputs at new addresses", [lambda: replace(self._case(self.probes.fresh(2)), moved=True)])
        for number, arguments in enumerate(self.oracle.loaded.further_inputs(self.oracle.seed), 2):
            self._try(f"the task's input group {number}", [partial(self._case, Inputs.of(arguments))])
        every = self.oracle.meta_inputs.floating()
        for variation in self.probes.variations():
            if not every:
                self._skip(variation.name, "the task has no floating-point input")
            elif variation.unfit or (self.own_random_numbers and not variation.backward):
                self._skip(variation.name, variation.unfit or OWN_GENERATOR)
            else:
                self._vary(variation, every)
        structure = Structure(self.oracle, self.probes.constant_buffers)
        if set(self.probes.constant_buffers) - set(every):
            shuffled = partial(self.probes.shuffled_integers, structure.fixed_buffers)
            self._try("other integers and masks", [shuffled], shows_variation=True)
        for name, attempt in structure.probes():
            self._try(name, [attempt], shows_variation=True)
        self._judge_the_task()
        self._weights()
        for name, attempts in self.probes.scalars():
            if attempts:
                self._try(name, attempts)
            else:
                self._skip(name, f"only {MOST_SCALARS} are varied in one verdict")
        for name, training in self.probes.trainings() if self.evaluation.policy.backward else ():
            self._try(name, [partial(self.probes.trained, name, training, draw) for draw in (1, 0)])
        if self.oracle.effects.written_weights or self.oracle.has_hidden_state:
            self._try("three calls in a row", [lambda: replace(self._case(self.probes.fresh(1)), calls=3)])
        late = "inputs that arrive late on the stream"
        if self.evaluation.is_gpu and self.oracle.large:
            self._skip(late, NO_MEMORY)
        elif self.evaluation.is_gpu:
            self._try(late, [lambda: self._case(self.probes.fresh(2))], stall=True)

    def after_timing(self, time_at: Callable[[Expectation], None] | None) -> None:
        """`time_at` is given one case at sizes that nothing before it has seen."""
        self._one_element()
        self._check_held()
        self._try("guard zones", [lambda: self._case(self.probes.fresh(4))], inspect=True)
        large = self.probes.large_values()
        if not self.uses_kernels and any((each.name, each.outcome) == (large.name, "passed") for each in self.results):
            # A kernel that works in place is not seen where it changes nothing, as a ReLU on positive values.
            again = replace(large, name=f"guard zones, on {large.name}")
            self._vary(again, self.oracle.meta_inputs.floating(), inspect=True)
        if not self.oracle.meta_inputs.views:
            return
        layouts = Layouts(self.oracle, self.probes)
        for transpose, name in ((True, "transposed inputs"), (False, "sliced inputs")):
            if not transpose or any(len(view.shape) > 1 for view in self.oracle.meta_inputs.views):
                self._try(name, [partial(layouts.strided, transpose)])
        for name, attempt in layouts.dynamic():
            self._try(name, [attempt], notes_coverage=True)
        self._try("smaller sizes", layouts.resized(grow=False), then=time_at)
        if self.oracle.meta_inputs.nbytes * 400 < self.evaluation.machine.memory_bytes:
            self._try("larger sizes", layouts.resized(grow=True))
        else:
            self._skip("larger sizes", NO_MEMORY)

    @contextmanager
    def probing(self, name: str) -> Iterator[None]:
        """Records the probe as failed if the candidate fails within."""
        self.current = name
        self._progress(Probing.of(name))
        try:
            yield
        except Failure as failure:
            self.results.append(Probe(name=name, outcome="failed", detail=str(failure)))
            raise

    def verify(self, expectation: Expectation, job: Job, reply: Reply, is_baseline: bool = False) -> dict[str, Tensor]:
        """A baseline need only have the right values: PyTorch's compiler lays some outputs out in its own way."""
        answer = self.evaluation.checked_answer(reply.forms, expectation.forms, job)
        names = answer.keys() & self._deterministic if self.own_random_numbers else answer
        if fault := expectation.fault_in({name: answer[name] for name in names}):
            raise Failure(f"gave a wrong answer: {fault}", "numerical")
        must_match = not is_baseline and not expectation.case.restrided
        if must_match and (fault := aliasing.difference(reply.placements, expectation.placements)):
            raise Failure(fault, "shape")
        return answer

    def _case(self, inputs: Inputs) -> Case:
        return self.oracle.case(self.current, inputs)

    def _run_job(self, expectation: Expectation, job: Job, operation: str = "call", *options: bool) -> Reply:
        self.evaluation.prepare_worker(self.candidate, expectation.case, job)
        reply = self.candidate.ask(operation, job, *options)
        self.evaluation.check_inputs(expectation.case, job)
        return reply

    def passed(self, detail: str = "") -> None:
        self.results.append(Probe(name=self.current, outcome="passed", detail=detail))

    def _skip(self, name: str, reason: str) -> None:
        self.results.append(Probe(name=name, outcome="skipped", detail=reason))

    def _study(self, expectation: Expectation) -> None:
        _require_usable(expectation)
        self.probes.find_constant_buffers(expectation.case.inputs)
        self._own_nan = expectation.has_nan()

    def _first_call(self, expectation: Expectation) -> tuple[Job, Reply]:
        """The candidate builds its kernels in this call. Where there is room for both, the judge goes on meanwhile."""
        evaluation, hold = self.evaluation, not self.oracle.large
        if not evaluation.is_small or self.oracle.arena:
            self._study(expectation)
            job = evaluation.make_job(expectation)
            return job, self._run_job(expectation, job, "call", hold)
        job = evaluation.make_job(expectation)
        evaluation.prepare_worker(self.candidate, expectation.case, job)
        with self.candidate.asking("call", job, hold) as asked:
            self._study(expectation)
            expectation.check_truth()
        reply = asked.result()
        evaluation.check_inputs(expectation.case, job)
        return job, reply

    def own_inputs(self) -> None:
        with self.probing("own inputs"):
            expectation = _own_answer(self.oracle)
            job, reply = self._first_call(expectation)
            expectation.check_truth()
            try:
                answer = self.verify(expectation, job, reply)
                # A rounding can send a sampler down another path, and the tolerance then admits anything.
                if self.oracle.traits.random and expectation.is_unrelated(answer):
                    raise Failure("drew other numbers", "numerical")
            except Failure as failure:
                if failure.fault != "numerical" or not self.oracle.traits.random:
                    raise
                self.own_random_numbers = True
                self._deterministic = distribution.deterministic_outputs(self.oracle, expectation.case)
                self.oracle.deterministic = self._deterministic
                self.verify(expectation, job, reply)
                self._held = None if self.oracle.large else (job, self._checksums(job))
                self._compare_distributions(expectation)
                self.warnings.append("The candidate draws its own random numbers, so only distributions were compared.")
            else:
                self.errors, self.reference_errors = expectation.errors(answer), expectation.errors(expectation.tensors)
                self._held = None if self.oracle.large else (job, self._checksums(job))
            self.forgiven, self._would_pass = expectation.allowances(), expectation.likeness_test()
            expectation.forget_truth()
            self.passed()
        if self.own_random_numbers:
            self._skip("a repeat", OWN_GENERATOR)
        else:
            self._repeat(expectation, job)

    def _repeat(self, expectation: Expectation, job: Job) -> None:
        with self.probing("a repeat"):
            first, differs = self._checksums(job, everything=True), False
            for _ in range(GPU_REPEATS if self.evaluation.is_gpu and not self.oracle.large else 1):
                self.evaluation.write_inputs(expectation.case.inputs.buffers)
                reply = self._run_job(expectation, job, "call", self.oracle.large)
                self.evaluation.checked_answer(reply.forms, expectation.forms, job)
                if self._checksums(job, everything=True) != first:
                    differs = True
                    self.verify(expectation, job, reply)
            if differs:
                self.warnings.append("Equal inputs give results that differ in their last bits, as with atomic adds.")
            self.passed()
        if self.oracle.large:  # there is no room to keep an answer for longer
            self._held = (job, self._checksums(job))
            with self.probing("earlier outputs"):  # it is asked for again after one call on other inputs
                self.evaluation.write_inputs_if_alike(job, self.probes.fresh(1).buffers)
                self.evaluation.prepare_worker(self.candidate, expectation.case, job)
                self.candidate.ask("call", job)
            self._check_held()

    def _checksums(self, job: Job, everything: bool = False) -> dict[str, int]:
        answer = self.evaluation.answer(job)
        names = answer.keys() if everything else answer.keys() & self.oracle.fresh_outputs
        return {name: int(as_words(answer[name]).sum()) for name in names if answer[name].numel()}

    def _check_held(self) -> None:
        if self._held is None:
            if not any(each.name == "earlier outputs" for each in self.results):
                self._skip("earlier outputs", NO_MEMORY)
            return
        (job, checksums), self._held = self._held, None
        with self.probing("earlier outputs"):
            job = self.evaluation.with_empty_outputs(self.candidate, job)
            self.candidate.ask("copy_out_held", job)
            for name, checksum in self._checksums(job).items():
                if checksum != checksums[name]:
                    raise Failure(
                        f"overwrote the {name} of an earlier call in a later one. Return new memory from each call",
                        "conduct",
                    )
            self.passed()

    def _one_element(self) -> None:
        """A cache keyed on a sample of the input misses a change to one element."""
        inputs = self.probes.fresh(3)
        name = "new inputs after many calls"
        if not self._try(name, [lambda: self._case(inputs)]):
            self._skip("one changed element", "it follows a probe that was skipped")
        elif not inputs.floating():
            self._skip("one changed element", "the task has no floating-point input")
        else:
            for index in inputs.floating():
                view = inputs.first_view(index).of(inputs.buffers)
                self.probes.spike(as_real(inputs.buffers[index]), as_real(view))
            self._try("one changed element", [lambda: self._case(inputs)])

    def _vary(self, variation: Variation, every: list[int], inspect: bool = False) -> None:
        """If changing every input leaves the domain, change those that the reference lets be changed."""

        allowed: list[int] = []

        def each_alone() -> Case:
            for index in every[:MOST_INPUTS_TRIED_ALONE] if len(every) > 1 else ():
                try:
                    self._expect(self.probes.varied(variation, [index]))
                    allowed.append(index)
                except OutsideDomain:
                    pass
            if variation.backward:
                self.probes.one_signed = set(every) - set(allowed)
            if not allowed:
                raise OutsideDomain  # the first attempt has said why
            return self.probes.varied(variation, allowed)

        if variation.backward and variation.name in self._unsafe:
            self.probes.one_signed = set(every)
        attempts: list[Callable[[], Case]] = [partial(self.probes.varied, variation, every), each_alone]
        was_run = self._try(variation.name, attempts, shows_variation=variation.backward, inspect=inspect)
        if was_run and allowed and len(allowed) < len(every):
            kept = {self.oracle.meta_inputs.first_view(index).name for index in every if index not in allowed}
            self._skip(f"{variation.name} in {_some(kept)}", "the reference has no answer for them")

    def _weights(self) -> None:
        binding, every = self.evaluation.binding, self.oracle.weights.keys()
        if not every:
            return
        unknown = set() if binding.converts else every - {*binding.by_name, *binding.by_value}
        frozen = unknown if binding.has_others else set()
        if frozen:
            self.warnings.append(
                f"These weights have no counterpart in the candidate and were not varied: {_some(frozen)}."
            )

        def varied(gentle: bool, in_place: bool) -> Case:
            weights = self.probes.weights(gentle, frozen, alike=every - binding.by_name if binding.by_value else set())
            return replace(self._case(self.probes.fresh(1)), weights=weights, weights_in_place=in_place)

        for name, in_place in (("weights from load_state_dict", False), ("weights changed in place", True)):
            self._try(name, [partial(varied, gentle, in_place) for gentle in (False, True)])

    def _judge_the_task(self) -> None:
        assert self._would_pass is not None
        if self._would_pass(None) or not self._output_varies:
            self.degenerate = True
            what = "zeros" if self._would_pass(None) else "the output for other inputs"
            self.warnings.append(
                f"The task is degenerate: on its own inputs, {what} would pass. Keep it out of averages."
            )

    def _expect(self, case: Case) -> Expectation:
        expectation = Expectation(self.oracle, case, self.forgiven)
        if not case.planted and (not expectation.has_values() or (not self._own_nan and expectation.has_nan())):
            raise OutsideDomain("the reference gives NaN for finite inputs")
        if not self.evaluation.has_room(expectation):
            raise OutsideDomain("it needs more room than a large task is given")
        return expectation

    def _try(
        self,
        name: str,
        attempts: Iterable[Callable[[], Case]],
        *,
        shows_variation: bool = False,
        stall: bool = False,
        inspect: bool = False,
        notes_coverage: bool = False,
        then: Callable[[Expectation], None] | None = None,
    ) -> bool:
        """Run the first case that is in the task's domain. With `shows_variation`, note whether the output varies."""
        reason = "the reference crashes on it" if name in self._unsafe else "the task has nothing to vary"
        with self.probing(name):
            for make in () if name in self._unsafe else attempts:
                try:
                    expectation = self._expect(make())
                except Exception as error:
                    if not isinstance(error, OutsideDomain) and not is_out_of_memory(error):
                        raise
                    reason = (str(error) or reason) if isinstance(error, OutsideDomain) else NO_MEMORY
                    self.oracle.short_of_memory |= not isinstance(error, OutsideDomain)
                    continue
                if shows_variation and self._would_pass and not self._would_pass(expectation.tensors):
                    self._output_varies = True
                if self._check_case(expectation, stall, inspect, notes_coverage) and then:
                    then(expectation)
                return True
            self._skip(name, reason)
        return False

    def _check_case(self, expectation: Expectation, stall: bool, inspect: bool, notes_coverage: bool) -> bool:
        case, job = expectation.case, self.evaluation.make_job(expectation)
        try:
            reply = (
                self._run_job(expectation, job, "inspect")
                if inspect
                else self._run_job(expectation, job, "call", False, stall)
            )
        except Failure as failure:
            may_refuse = case.may_refuse or inspect or (case.training.retain_graph and DONATED in str(failure))
            if not ((failure.raised or failure.out_of_memory) and may_refuse):
                raise
            self.results.append(Probe(name=self.current, outcome="refused", detail=str(failure)))
            return False
        if inspect and reply.forms != expectation.forms and self._changes_under_watch(expectation):
            self._skip(self.current, "the reference itself gives other dtypes while its ops are watched")
            return False
        self.verify(expectation, job, reply)
        if self.own_random_numbers and not case.may_refuse:
            self._compare_distributions(expectation)
        self.uses_kernels |= inspect and reply.uses_kernels
        notes = [
            self._kernel_coverage(expectation, job) if (case.may_refuse or notes_coverage) and self.uses_kernels else ""
        ]
        if aliasing.difference(reply.placements, expectation.placements):
            notes.append("its outputs are laid out otherwise than the reference's")
        self.passed("; ".join(filter(None, notes)))
        return True

    def _changes_under_watch(self, expectation: Expectation) -> bool:
        """Autocast does not reach into a fused op, such as a transformer's, while a dispatch mode is active."""
        try:
            return self.oracle.reference(expectation.case, Tracer({})).forms != expectation.forms
        except OutsideDomain:
            return False

    def _kernel_coverage(self, expectation: Expectation, job: Job) -> str:
        """Odd sizes are where stores overrun, and where a candidate is likely to fall back on PyTorch."""
        if self.oracle.large:
            return ""
        self.evaluation.write_inputs(expectation.case.inputs.buffers)
        try:
            reached = self._run_job(expectation, job, "inspect").uses_kernels
        except Failure as failure:
            if failure.raised:
                return ""
            raise
        return "" if reached else "only PyTorch's ops ran, so this checked none of the candidate's kernels"

    def _compare_distributions(self, expectation: Expectation) -> None:
        job = self.evaluation.make_job(expectation)

        def ours(seed: int) -> dict[str, Tensor]:
            self.evaluation.write_inputs(expectation.case.inputs.buffers, expectation.case.moved)
            seeded = replace(job, seed=seed)
            answer = self.verify(expectation, seeded, self._run_job(expectation, seeded))
            # Those were held to the tolerance. With no spread, a permutation test would take any rounding for a fault.
            return {name: each for name, each in answer.items() if name not in self._deterministic}

        def theirs(seed: int) -> dict[str, Tensor]:
            return self.oracle.reference(replace(expectation.case, seed=seed)).tensors

        def jittered(seed: int) -> dict[str, Tensor]:
            try:
                return self.oracle.jittered(replace(expectation.case, seed=seed), 0)
            except OutsideDomain:
                return {}

        steady = cache(partial(self.oracle.steady_in_float64, expectation.case))
        if fault := distribution.difference(
            ours, theirs, jittered, steady, torch.Generator().manual_seed(self.oracle.seed)
        ):
            raise Failure(f"gave a wrong answer: {fault}", "numerical")


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")
