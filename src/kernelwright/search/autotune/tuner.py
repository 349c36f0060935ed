"""Finds a schedule for each kernel: builds in parallel, times one at a time, and climbs from the best."""

import functools
import math
import operator
import time
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelwright.compiler.api import (
    Buffer,
    BuiltStep,
    Kernel,
    Library,
    Plan,
    Step,
    Symbol,
    build_step,
    describe,
    size_hint,
    stays_on_device,
    step_key,
)
from kernelwright.core.plurals import counted
from kernelwright.core.record import Progress, digest_of
from kernelwright.core.report import Trial
from kernelwright.core.shortages import is_out_of_memory
from kernelwright.core.verdict import Target
from kernelwright.search.autotune.cold import ColdWeights, large_weights
from kernelwright.search.autotune.in_place import InPlace
from kernelwright.search.autotune.indices import OwnIndices
from kernelwright.search.autotune.padding import OwnPadding
from kernelwright.search.autotune.seeds import Seeds
from kernelwright.search.autotune.timer import example, in_turn, precisions, race, trial_sizes
from kernelwright.search.job import Job
from kernelwright.store import Store
from kernelwright.toolchain import device as devices
from kernelwright.toolchain import limits, processes

NEAR_FLOOR = 1.02
"""A kernel this close to the time of its bytes alone is left as it is."""
WORTHWHILE = 0.99
"""A change must bring the time under this share of what it was."""
CACHE_BYTES = 64 << 20
"""Below this a CPU may beat its memory's bandwidth, so there is no floor to stop at."""
BEYOND_LIBRARIES = 0.05
"""The share of its time that a CPU product may still save once it runs at the libraries' best rate."""
METHODS_SHARE = 0.75
"""Of a large model's budget, for trying methods. The rest lets their winners be measured together."""
LAUNCH_MS = 0.002
MIN_SHARE = 0.004
"""Of the whole plan's time: less than this to gain is not worth a round."""
CLOSE, CLEAR = 1.15, 0.995
"""A choice that is this near the best alone is also timed in place, where it must then win by this much."""
IN_PLACE_SHARE, LONGEST_IN_PLACE_MS = 0.1, 250.0
"""Of the budget, for the last such races; and the time of a plan that is too slow for them."""
LEAST_STEPS, LEAST_KERNEL_SHARE = 4, 0.04
"""A plan with fewer steps is as its steps are alone. A kernel with less of the time does not show in the whole."""


Rival = tuple[Plan, dict[str, Any]]
"""With its kernels' schedules."""


@dataclass
class _Subject:
    """A step, and what is known of its schedules. A library call has the one schedule None."""

    step: Step
    name: str
    starts: list[Any]
    times: dict[Any, float] = field(default_factory=dict)
    built: dict[Any, BuiltStep] = field(default_factory=dict)
    build_error: Exception | None = None
    explored: set[Any] = field(default_factory=set)
    best: Any = None

    @property
    def time_ms(self) -> float:
        return self.times.get(self.best, float("inf"))


class Tuner:
    def __init__(
        self, plan: Plan, target: Target, stores: Sequence[Store], job: Job, started: float, progress: Progress
    ) -> None:
        """Trials go into all of `stores`, and any of them may spare a measurement. The last keeps the winners."""
        self.indices = OwnIndices(job)
        self.padding = OwnPadding(self.indices, target.device)
        self.plan, self.backend, self.target, self.stores = plan, plan.backend, target, stores
        self.task, self.started, self.progress = job.task.name, started, progress
        self.deadline = time.monotonic() + job.budget_s
        self.context = digest_of(self.backend.identity(), target.name, target.torch_version, plan.version, precisions())
        self.seeds = Seeds(stores[-1], self.backend, self.context)
        self.subjects: dict[str, _Subject] = {}
        self.cold, self.weights = ColdWeights(plan), set[Buffer]()
        self.workers = limits.cores()
        own = ChainMap(self.padding.tables, self.indices.tensors)
        self.in_place = InPlace(target.device, own) if target.device != "cpu" else None
        self.finalists: list[Plan] = []

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    @contextmanager
    def spending(self, share: float) -> Iterator[None]:
        """Within, only this share of the time that is left."""
        kept_back = (1 - share) * max(self.deadline - time.monotonic(), 0)
        self.deadline -= kept_back
        yield
        self.deadline = max(self.deadline, time.monotonic() if kept_back else 0) + kept_back

    def schedules(self, plan: Plan | None = None) -> dict[str, Any]:
        tuned = {key: subject.best for key, subject in self.subjects.items() if subject.times}
        return (plan or self.plan).defaults() | tuned

    def times(self) -> dict[str, float]:
        return {key: subject.time_ms for key, subject in self.subjects.items() if subject.time_ms < float("inf")}

    def unbuilt(self) -> tuple[str, Exception] | None:
        """A kernel that built with none of its schedules, and why."""
        lost = (each for each in self.subjects.values() if not each.built and each.time_ms == float("inf"))
        return next(((each.name, each.build_error) for each in lost if each.build_error), None)

    def run(self) -> None:
        first = self.plan
        self.choose_methods()
        self.choose_plan()
        self.measure([(subject, subject.starts) for subject in self.subjects_of(self.plan, self.plan.kernels)])
        with self.spending(1 - IN_PLACE_SHARE * self.suits_a_race(self.plan)):
            while self.has_time and (work := self.next_round()):
                self.measure(work)
        try:
            tuned = self.plan, self.schedules()
            self.confirm(first)
            self.confirm_in_place([tuned, *((each, self.schedules(each)) for each in self.finalists)])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        for key, kernel in self.plan.kernels.items():
            if self.subjects[key].explored:
                self.seeds.keep(kernel, self.subjects[key].best)

    def confirm(self, first: Plan) -> None:
        """Times all that has changed beside what it replaced, and takes back what is slower.

        Choices rest on times from different moments and from earlier runs, between which the load may have changed.
        """
        start, end = first.defaults(), self.schedules()
        kept = [key for key in self.plan.kernels if key in first.kernels and end[key] != start[key]]
        before = Counter({(key, start.get(key)): n for key, n in (first.counts - self.plan.counts).items()})
        after = Counter({(key, end.get(key)): n for key, n in (self.plan.counts - first.counts).items()})
        self.subjects_of(first, first.counts)
        self.subjects_of(self.plan, self.plan.counts)
        times = self.side_by_side([*before, *after, *((key, each[key]) for key in kept for each in (start, end))])
        for key in kept:
            if times.get((key, start[key]), math.inf) < times.get((key, end[key]), 0):
                self.go_back(key, start[key], times)
        if times.keys() >= {*before, *after}:
            old, new = (sum((times[each] + LAUNCH_MS) * n for each, n in side.items()) for side in (before, after))
            if old < new:
                self.plan = first
                for key, schedule in before:
                    self.go_back(key, schedule, times)

    def go_back(self, key: str, schedule: Any, times: Mapping[tuple[str, Any], float]) -> None:
        self.subjects[key].best = schedule
        self.note(self.subjects[key], schedule, times[key, schedule])

    def side_by_side(self, wanted: Sequence[tuple[str, Any]]) -> dict[tuple[str, Any], float]:
        """The times of steps with schedules, all in one race. Those that do not build or run are left out."""
        idle = {each: 0.0 for each in wanted if self.subjects[each[0]].times.get(each[1]) == 0}
        batch: dict[str, list[Any]] = {}
        for key, schedule in (each for each in dict.fromkeys(wanted) if each not in idle):
            if self.subjects[key].times.get(schedule) != math.inf:
                batch.setdefault(key, []).append(schedule)
        if not batch:
            return idle
        deadline, self.deadline = self.deadline, math.inf
        self.build([(self.subjects[key], schedules) for key, schedules in batch.items()])
        self.deadline, device = deadline, self.target.device
        with devices.exclusive(device), torch.no_grad():
            ready = {key: self.variants(self.subjects[key], schedules) for key, schedules in batch.items()}
            variants = {(key, schedule): run for key, (runs, _) in ready.items() for schedule, run in runs.items()}
            times = race(list(variants.values()), device, are_rivals=False) if variants else []
        return idle | {each: time_ms / ready[each[0]][1] for each, time_ms in zip(variants, times, strict=True)}

    def subjects_of(self, plan: Plan, keys: Iterable[str]) -> list[_Subject]:
        """Largest first, so that a short budget goes where the time is."""
        keys = sorted(keys, key=lambda key: -plan.counts[key] * sum(each.nbytes for each in plan.steps[key].writes))
        self.weights |= large_weights(plan) if self.cold.floats else set()
        self.indices.find_in(plan)
        self.padding.find_in(plan)
        for key in keys:
            if key not in self.subjects:
                step = plan.steps[key]
                starts = self.seeds.added_to(self.backend.seeds(step), step) if isinstance(step, Kernel) else [None]
                starts = starts if self.indices.can_tune(step) else self.backend.seeds(step)[:1]  # type: ignore[arg-type]
                name = plan.names[key] if isinstance(step, Kernel) else step.op
                self.subjects[key] = _Subject(step, name, starts, best=starts[0])
                if isinstance(step, Library) and not step.can_be_timed:
                    self.subjects[key].times[None] = 0.0
        return [self.subjects[key] for key in keys]

    # In place

    def suits_a_race(self, plan: Plan) -> bool:
        """Whether all its steps can be timed together."""
        is_one_call = len({each.frequency for each in plan.regions}) == 1 and plan.counts.total() >= LEAST_STEPS
        is_quick = self.total(plan.counts) < LONGEST_IN_PLACE_MS * plan.regions[0].frequency
        return bool(self.in_place) and is_one_call and is_quick and all(map(stays_on_device, plan.programs))

    def race_in_place(self, rivals: Sequence[Rival]) -> Rival:
        """The first, unless another is clearly faster in place. Only those that are close to it alone take part."""

        def steps(rival: Rival) -> dict[str, Any]:
            return {key: rival[1].get(key) for key in rival[0].counts if self.subjects[key].times.get(None) != 0}

        def alone(rival: Rival) -> float:
            pairs = steps(rival).items()
            return sum(self.subjects[key].times.get(each, math.inf) * rival[0].counts[key] for key, each in pairs)

        if not self.in_place or not self.suits_a_race(rivals[0][0]):
            return rivals[0]
        close = (each for each in rivals if self.suits_a_race(each[0]) and alone(each) < CLOSE * alone(rivals[0]))
        entrants = list({frozenset(steps(each).items()): each for each in reversed(list(close))}.values())
        entrants.sort(key=lambda each: each is not rivals[0])
        if len(entrants) < 2 or entrants[0] is not rivals[0]:
            return rivals[0]
        wanted = dict.fromkeys(pair for each in entrants for pair in steps(each).items())
        self.build([(self.subjects[key], [schedule]) for key, schedule in wanted])
        if any(schedule not in self.subjects[key].built for key, schedule in wanted):
            return rivals[0]
        runs = [(x[0], {key: self.subjects[key].built[at].run for key, at in steps(x).items()}) for x in entrants]
        asked = time.monotonic()
        with devices.exclusive(self.target.device), torch.no_grad():
            self.deadline += time.monotonic() - asked
            try:
                for plan, _ in entrants:
                    self.padding.make_all(plan)
                times = self.in_place.times(runs)
            except Exception as error:  # memory is short, or a call cannot be captured
                self.record(self.context, "plan", "in place", rivals[0][0].describe(), error)
                self.in_place = None
                return rivals[0]
        for (plan, _), each, time_ms in zip(entrants, map(steps, entrants), times, strict=True):
            self.record(digest_of(self.context, repr(each)), "plan", "in place", plan.describe(), time_ms)
        return entrants[times.index(min(times))] if min(times) < CLEAR * times[0] else rivals[0]

    def faster_in_place(self, plans: Sequence[Plan]) -> Plan:
        return self.race_in_place([(each, self.schedules(each)) for each in plans])[0]

    def confirm_in_place(self, others: Sequence[Rival]) -> None:
        """Races the plans that came close, and then each costly kernel's best schedules, the costliest first."""
        self.plan, schedules = self.race_in_place([(self.plan, self.schedules()), *others])
        spent = {key: self.subjects[key].time_ms * self.plan.counts[key] for key in self.plan.kernels}
        for key in sorted(spent, key=spent.__getitem__, reverse=True):
            if self.has_time and spent[key] > LEAST_KERNEL_SHARE * self.total(self.plan.counts):
                times = self.subjects[key].times
                near = [
                    each
                    for each in sorted(times, key=times.__getitem__)[:4]
                    if times[each] < CLOSE * min(times.values())
                ]
                _, schedules = self.race_in_place([(self.plan, schedules | {key: x}) for x in (schedules[key], *near)])
        for key in self.plan.kernels:
            self.subjects[key].best = schedules[key]

    # Methods and fusion choices

    def choose_methods(self) -> None:
        """Measure a plan for each family of methods, then let each product take the family that suited it best."""
        plans = self.plan.by_family()
        if len(plans) < 2:
            return
        plans = [self.plan, *(each for each in plans if each.families != self.plan.families)]
        everywhere = functools.reduce(operator.and_, (plan.counts for plan in plans))
        owned = [plan.owned() for plan in plans]

        def cost(counts: Counter[str]) -> float:
            return self.total({key: count for key, count in counts.items() if key in self.subjects})

        def try_out(*steps: tuple[Plan, Counter[str]]) -> None:
            subjects = {id(x): x for plan, counts in steps for x in self.subjects_of(plan, counts - everywhere)}
            self.measure([(each, each.starts[:tries]) for each in subjects.values()])

        is_large = self.plan.is_large
        tries = 1 if is_large else 3
        with self.spending(METHODS_SHARE if is_large else 1):
            if is_large:  # the budget may not reach all, so the costliest product's methods come first
                try_out((self.plan, self.plan.counts))
                order = sorted(self.plan.contractions, key=lambda signature: -cost(owned[0][signature]))
                try_out(*((plan, own[each]) for each in order for plan, own in zip(plans, owned, strict=True)))
            try_out(*((plan, plan.counts) for plan in plans))
        families = tuple(
            (
                signature,
                min(zip(plans, owned, strict=True), key=lambda pair: cost(pair[1][signature]))[0].families[signature],
            )
            for signature in self.plan.contractions
            if min(cost(each[signature]) for each in owned) < float("inf")
        )
        overall = min(
            plans, key=lambda plan: cost(plan.counts)
        ).choices.family  # for products that a later choice makes
        mixed = self.plan.with_choices(family=overall, families=families)
        if all(mixed.families != plan.families for plan in plans):
            self.measure([(each, each.starts[:1]) for each in self.subjects_of(mixed, mixed.counts - everywhere)])
            plans.append(mixed)
        for plan in plans:
            self.record_plan(plan, cost(plan.counts))
        self.finalists = sorted(plans, key=lambda plan: self.total(plan.counts - everywhere))
        if self.in_place:
            self.measure([(each, each.starts[:1]) for each in self.subjects_of(self.plan, everywhere)])
        self.plan = self.faster_in_place(self.finalists)

    def record_plan(self, plan: Plan, time_ms: float) -> None:
        self.record(digest_of(self.context, sorted(plan.counts.items())), "plan", "fusion", plan.describe(), time_ms)

    def choose_plan(self) -> None:
        """Try each close call once. Only the steps in which two plans differ are measured."""
        halfway = (time.monotonic() + self.deadline) / 2
        for change in self.plan.alternatives():
            if time.monotonic() > halfway:
                return
            other = change(self.plan)
            removed, added = self.plan.counts - other.counts, other.counts - self.plan.counts
            if not removed or not added or not other.fits_in(self.plan):
                continue
            self.measure(
                [(each, each.starts) for each in self.subjects_of(self.plan, removed) + self.subjects_of(other, added)]
            )
            before, after = self.total(removed), self.total(added)
            self.record_plan(other, self.total(other.counts))
            if before < float("inf") and after < CLOSE * before:
                self.plan = self.faster_in_place([self.plan, other][:: -1 if after < before * WORTHWHILE else 1])

    def total(self, counts: Mapping[str, int]) -> float:
        known = (self.subjects[key].time_ms if key in self.subjects else float("inf") for key in counts)
        return sum((each + LAUNCH_MS) * count for each, count in zip(known, counts.values(), strict=True))

    # Schedules

    def room(self, key: str) -> float:
        """The time that the plan could still save in this kernel."""
        subject, kernel = self.subjects[key], self.plan.kernels[key]
        cached = self.target.device == "cpu" and kernel.bytes_moved < CACHE_BYTES
        floor = 0 if cached else kernel.bytes_moved / (self.target.bandwidth_gb_s or float("inf")) / 1e6
        room = subject.time_ms - NEAR_FLOOR * floor
        if self.target.device == "cpu" and kernel.dot and (rate := self.target.flops_tf_s.get("float32")):
            arithmetic_ms = 2 * size_hint(kernel.dot.tiling.multiplications) / rate / 1e9
            room = min(room, max(subject.time_ms - arithmetic_ms, BEYOND_LIBRARIES * subject.time_ms))
        return room * self.plan.counts[key]

    def next_round(self) -> list[tuple[_Subject, list[Any]]]:
        measured = [key for key in self.plan.kernels if self.subjects[key].time_ms < float("inf")]
        whole = sum(self.subjects[key].time_ms * self.plan.counts[key] for key in measured)
        work: list[tuple[_Subject, list[Any]]] = []
        for key in sorted(measured, key=self.room, reverse=True):
            subject = self.subjects[key]
            is_open = subject.best not in subject.explored and self.indices.can_tune(subject.step)
            if self.room(key) > MIN_SHARE * whole and is_open:
                subject.explored.add(subject.best)
                work.append((subject, list(self.backend.neighbours(self.plan.kernels[key], subject.best))))
            if sum(len(schedules) for _, schedules in work) >= self.workers:
                break
        return work

    def measure(self, work: Sequence[tuple[_Subject, list[Any]]]) -> None:
        """In batches that keep every core building, for as long as there is time."""
        batch: list[tuple[_Subject, list[Any]]] = []
        for at, (subject, schedules) in enumerate(work):
            if untried := [each for each in schedules if each not in subject.times and not self.recall(subject, each)]:
                rivals = sorted(subject.times, key=subject.times.__getitem__)[:1]  # timed again, on fresh samples
                batch.append((subject, list(dict.fromkeys([subject.best, *rivals, *untried]))))
            else:
                self.elect(subject, schedules)
            if batch and (at == len(work) - 1 or sum(len(each) for _, each in batch) >= 2 * self.workers):
                if not self.has_time:
                    return
                self.build(batch)
                self.time(batch)
                batch = []

    def key(self, subject: _Subject, schedule: Any) -> str:
        data = bool(self.cold.floats), self.indices.source_for(subject.step) or self.padding.source_for(subject.step)
        return digest_of(self.context, step_key(subject.step), repr(schedule), *data)

    def recall(self, subject: _Subject, schedule: Any) -> bool:
        key = self.key(subject, schedule)
        for store in self.stores:
            if trial := store.find(key):
                subject.times[schedule] = trial.time_ms or float("inf")
                if store is not self.stores[0]:
                    elapsed_s = time.monotonic() - self.started
                    self.stores[0].append(trial.with_(task=self.task, subject=subject.name, elapsed_s=elapsed_s))
                return True
        return False

    def build(self, batch: Sequence[tuple[_Subject, list[Any]]]) -> None:
        def one(job: tuple[_Subject, Any, Callable[[], BuiltStep]]) -> None:
            subject, schedule, finish = job
            try:
                if self.has_time:
                    subject.built[schedule] = finish()
            except Exception as error:  # a schedule that does not build is a lost trial, not a lost run
                subject.build_error = error
                self.note(subject, schedule, error)

        wanted = [(s, each) for s, schedules in batch for each in schedules if each not in s.built]
        if not wanted:
            return
        self.progress(
            f"Building {counted(len(wanted), 'variant')} of {', '.join(subject.name for subject, _ in batch[:3])}"
        )
        jobs = []
        for subject, schedule in wanted:
            try:
                jobs.append((subject, schedule, build_step(subject.step, schedule, self.backend, self.target.device)))
            except Exception as error:
                self.note(subject, schedule, error)
        with ThreadPoolExecutor(self.workers, initializer=processes.yield_to_others) as pool:
            list(pool.map(one, jobs))

    def time(self, batch: Sequence[tuple[_Subject, list[Any]]]) -> None:
        asked = time.monotonic()
        with devices.exclusive(self.target.device), torch.no_grad():
            self.deadline += time.monotonic() - asked  # another task's turn is not our budget
            for subject, schedules in batch:
                self.time_one(subject, [each for each in schedules if each in subject.built])
            if self.target.device != "cpu":
                torch.cuda.empty_cache()

    def time_one(self, subject: _Subject, schedules: list[Any]) -> None:
        variants, calls = self.variants(subject, schedules)
        if variants:
            for schedule, time_ms in zip(variants, race(list(variants.values()), self.target.device), strict=True):
                self.note(subject, schedule, time_ms / calls)
            self.elect(subject, variants)
            self.progress(f"{subject.name}: {subject.time_ms:.4g} ms after {counted(len(subject.times), 'schedule')}")

    def variants(self, subject: _Subject, schedules: list[Any]) -> tuple[dict[Any, Callable[[], object]], int]:
        """Each schedule that runs, on example data; and how many calls each makes."""
        step, device = subject.step, self.target.device
        buffers = [*dict.fromkeys(step.reads), *(step.writes if isinstance(step, Kernel) else ())]

        def tensor(buffer: Buffer, sizes: Mapping[Symbol, int]) -> object:
            is_read = buffer in step.reads
            if is_read and self.padding.knows(buffer):
                return self.padding.table(buffer, sizes)
            if is_read and self.indices.knows(buffer):
                return self.indices.tensor(buffer)
            return example(buffer, device, is_read, sizes)

        calls = [[*(tensor(x, sizes) for x in buffers), *sizes.values()] for sizes in trial_sizes(step.symbols)]
        variants, places = {}, [at for at, each in enumerate(buffers) if each in self.weights]
        for schedule in (each for each in schedules if each in subject.built):
            try:
                (variant := in_turn(self.cold.around(subject.built[schedule].run, places), calls))()
                variants[schedule] = variant
            except Exception as error:
                self.note(subject, schedule, error)
        return variants, len(calls)

    @staticmethod
    def elect(subject: _Subject, among: Iterable[Any]) -> None:
        leader = min(among, key=subject.times.__getitem__, default=subject.best)
        if subject.times.get(leader, float("inf")) < subject.time_ms * WORTHWHILE:
            subject.best = leader

    def note(self, subject: _Subject, schedule: Any, outcome: float | Exception) -> None:
        subject.times[schedule] = float("inf") if isinstance(outcome, Exception) else outcome
        detail = describe(schedule) if schedule else "library call"
        resources = subject.built[schedule].resources if schedule in subject.built else ()
        self.record(self.key(subject, schedule), "schedule", subject.name, detail, outcome, resources=resources)

    def record(self, key: str, kind: Any, subject: str, detail: str, outcome: float | Exception, **more: Any) -> None:
        failure = f"{type(outcome).__name__}: {outcome}"[:2000] if isinstance(outcome, Exception) else None
        time_ms = outcome if isinstance(outcome, float) and outcome < float("inf") else None
        elapsed_s = time.monotonic() - self.started
        trial = Trial(key=key, task=self.task, kind=kind, subject=subject, detail=detail, elapsed_s=elapsed_s)
        # A failure may be this run's alone (memory was short, say), so other runs do not inherit it.
        for store in self.stores[:1] if failure or kind == "plan" else self.stores:
            store.append(trial.with_(time_ms=time_ms, failure=failure, **more))
