"""The search's decisions. So that they do not hang on this machine's clock, each candidate states its own speed."""

import itertools
import re
import threading
from types import SimpleNamespace

import pytest
from scripted_model import ROW_MAXIMA, Reply, edit, fenced

from kernelwright import referee, reports, tasks
from kernelwright.core.errors import JudgeError, UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.profile import KernelTime, Profile
from kernelwright.core.race import Entry, Heat
from kernelwright.core.record import silent
from kernelwright.core.report import KernelSummary, LeftOp, Report
from kernelwright.core.task import Candidate
from kernelwright.core.verdict import Roofline, Target, Verdict
from kernelwright.languages import building
from kernelwright.search.job import Job
from kernelwright.search.llm import candidate_evaluator, run
from kernelwright.search.llm.facts import facts_of
from kernelwright.search.llm.memory import Memory
from kernelwright.search.llm.settings import ModelSearch, prepare

TASK, POLICY = tasks.task_from_source(ROW_MAXIMA, "maxima"), Policy(seed=0)
COMPILED = '"""Written by kernelwright.\n"""\nSPEED = 2\nclass ModelNew: ...\n'
FLOOR_MS = 0.01


def code(speed, more=""):
    return f"SPEED = {speed}\n{more}\nclass ModelNew(Model): ...\n"


def timed(speed):
    if not speed:
        return Verdict(verdict="rejected", fault="numerical", reason="It gave a wrong answer")
    interval = (0.99 * speed, 1.01 * speed)
    return Verdict(
        verdict="accepted",
        reason="Right",
        time_ms=1 / speed,
        baselines_ms={"eager": 1},
        speedup=speed,
        speedup_interval=interval,
        speedup_intervals={"eager": interval},
        roofline=Roofline(bytes_moved=1, flops=0, floor_ms=FLOOR_MS, bound="memory", share=FLOOR_MS * speed),
    )


START = Report(
    **dict(timed(2)),
    name="maxima",
    method="the compiler",
    kernels=[KernelSummary(name="k", language="cpp", ops=(), schedule="", source="void compiled_kernel()")],
    left_to_pytorch=[LeftOp(op="aten.sort", reason="not supported")],
)
PROFILE = Profile(
    **dict.fromkeys(("time_ms", "back_to_back_ms", "idle_gap_ms", "launches", "launch_ms", "queue_ms"), 1),
    name="",
    bound="memory",
    kernels=[KernelTime(name="k", calls=1, time_ms=1, share=1, counters={"dram_throughput": 31})],
    target=Target(device="cpu", name="", torch_version=""),
)


@pytest.fixture(scope="module")
def facts():
    return facts_of(TASK, POLICY)


@pytest.fixture
def bench(tmp_path, monkeypatch, facts):
    """`bench.search(server)` runs in `bench.out`. `bench.speed_of` may be replaced; `bench.judged` lists speeds."""

    def judge(task, candidate, policy, progress):
        speed = bench.speed_of(float(re.search(r"SPEED = ([\d.]+)", candidate.source)[1]), policy)
        bench.judged.append(speed)
        return timed(speed)

    def race(task, candidates, policy, progress):
        stated = {each.name: float(re.search(r"SPEED = ([\d.]+)", each.source)[1]) for each in candidates}
        bench.races.append(sorted(stated.values()))
        speeds = {name: bench.speed_in_race(speed) for name, speed in stated.items()}
        entries = [
            Entry(name=name, verdict=timed(each), time_ms=1 / each if each else None) for name, each in speeds.items()
        ]
        return Heat(entries=entries)

    def search(server, seconds=300, progress=silent, **options):
        settings = ModelSearch(**{"llm": "local", "llm_url": server.url, "llm_parallel": 1, **options})
        job = Job(TASK, POLICY, bench.out, seconds, None, stage="model")
        return run.search(job, prepare(settings, None, job.policy), (COMPILED, START), progress)

    bench = SimpleNamespace(out=tmp_path, judged=[], speed_of=lambda speed, policy: speed, search=search)
    bench.races, bench.speed_in_race = [], lambda speed: speed
    bench.result = lambda: (bench.out / "model_new.py").read_text()
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(referee, "judge", judge)
    monkeypatch.setattr(referee, "race", race)
    monkeypatch.setattr(referee, "profile", lambda *args, progress: PROFILE)
    monkeypatch.setattr(candidate_evaluator, "facts_of", lambda *args: facts)
    monkeypatch.setattr(building, "build_error", lambda *args: None)
    monkeypatch.setattr(building, "remarks", lambda *args: "No loop was vectorised.")
    monkeypatch.setattr(building, "toolchain", lambda name: "")
    return bench


def parent_in(prompt):
    return float(re.search(r"(?s)# The current file.*?SPEED = ([\d.]+)", prompt)[1])


def test_refine_goes_on_from_the_compiler_and_keeps_or_reverts(serve, bench):
    server = serve(edit("SPEED = 2", "SPEED = 3"), fenced(code(2.5)), fenced(code(0)), fenced(code(4)), "No.")
    report = bench.search(server, strategy="refine", max_trials=5)
    assert list(map(parent_in, server.prompts)) == [2, 3, 3, 0, 4]
    assert "Left to PyTorch: aten.sort" in server.prompts[0] and "2.50x, from 3.00x" in server.prompts[2]
    assert "wrong answer" in server.prompts[3]
    assert (report.speedup, report.llm.won, report.llm.stopped) == (4, True, "trial budget")
    assert "SPEED = 4" in bench.result()


@pytest.mark.parametrize("second_speed", [0, 1.9, 2.03])
def test_a_lucky_time_does_not_displace_the_compiler(serve, bench, second_speed):
    bench.speed_of = lambda speed, policy: second_speed if "compile" in policy.baselines else speed
    report = bench.search(serve(fenced(code(9))), max_trials=1)
    assert (bench.result(), report.speedup, report.llm.won) == (COMPILED, 2, False)


@pytest.mark.parametrize(
    ("in_race", "shipped"),
    [({}, "SPEED = 4"), ({4: 0}, "SPEED = 3"), ({2: 5}, "SPEED = 2"), (JudgeError("No room"), "SPEED = 3")],
    ids=["the faster", "one goes wrong", "the compiler's is faster", "no race"],
)
def test_a_race_chooses_among_the_leaders(serve, bench, in_race, shipped):
    def speed_in_race(speed):
        if isinstance(in_race, Exception):
            raise in_race
        return in_race.get(speed, speed)

    bench.speed_of, bench.speed_in_race = lambda speed, policy: {3: 4.5}.get(speed, speed), speed_in_race
    server = serve(fenced(code(3)), fenced(code(4)), fenced(code(1)))
    bench.search(server, strategy="sample", max_trials=3)
    assert shipped in bench.result() and bench.races == [[2, 3, 4]]
    if not in_race:
        bench.speed_in_race = lambda speed: 1 / speed
        bench.search(server, strategy="sample", max_trials=3)
        assert shipped in bench.result() and len(bench.races) == 1
        assert (bench.out / "model_llm.py").read_text() == bench.result()


def test_an_unlucky_score_gets_a_place_in_the_race(serve, bench):
    bench.speed_of = lambda speed, policy: speed if "compile" in policy.baselines else 1.9
    assert bench.search(serve(fenced(code(3))), max_trials=1).llm.won


def test_samples_are_independent_and_duplicates_count_without_being_judged(serve, bench):
    server = serve(fenced(code(1)), fenced(code(1, "# again")), fenced(code(0)), Reply(None))
    use = bench.search(server, strategy="sample", max_trials=4).llm
    assert len(set(server.prompts)) == 1 and "compiled_kernel" not in server.prompts[0]
    assert bench.judged == [1, 0] and use.duplicates == 1
    assert use.pass_at_k == pytest.approx({"1": 0.5, "2": 5 / 6, "4": 1})
    assert "SPEED = 1" in (bench.out / "model_llm.py").read_text() and bench.result() == COMPILED


def test_the_model_hears_why_a_reply_was_of_no_use(serve, bench):
    server = serve(Reply("```python\nclass ModelNew", cut_off=True), Reply(None), fenced(COMPILED), "")
    bench.search(server, strategy="refine", max_trials=4)
    for prompt, complaint in zip(server.prompts[1:], ["cut off", "was empty", "same code"], strict=True):
        assert complaint in prompt


def test_the_judge_reads_the_profile_or_the_failure_and_the_coder_its_advice(serve, bench):
    server = serve("Use tiles.", fenced(code(0)), "Mend the mask.", fenced(code(3)))
    bench.search(server, strategy="judge", max_trials=2)
    expected = ["dram_throughput = 31\nNo loop was vectorised.", "Use tiles.", "wrong answer", "Mend the mask."]
    assert all(text in prompt for text, prompt in zip(expected, server.prompts, strict=True))


def test_plans_favour_what_has_paid(serve, bench):
    speeds = itertools.count(3)

    def model(request):
        if "Choose one of" in request["prompt"]:
            return re.search(r"first\.\n- (\w+)", request["prompt"])[1]
        return fenced(code(next(speeds) if "no other:\n\nreorder" in request["prompt"] else 1 / next(speeds)))

    server = serve(model)
    bench.search(server, strategy="plan", max_trials=9)
    assert "first.\n- reorder" in server.prompts[-2] and "(paid 4 of 4 times)" in server.prompts[-2]


def test_tree_search_branches_and_stops_when_stalled_or_near_the_roofline(serve, bench):
    numbers = itertools.count()
    server = serve(fenced(code(3)), lambda request: fenced(code(2.9 - next(numbers) / 100)))
    use = bench.search(server, strategy="tree").llm
    assert (use.stopped, use.trials) == ("stalled", 17)
    assert len({parent_in(prompt) for prompt in server.prompts if "# The current" in prompt}) > 3
    use = bench.search(serve(fenced(code(0.97 / FLOOR_MS))), strategy="tree", llm="other").llm
    assert (use.stopped, use.trials) == ("near the roofline", 1)


def test_a_model_gets_few_tries_at_a_kernel_that_is_near_the_roofline_already(serve, bench):
    speeds, given = itertools.count(3), Candidate(name="mine", source=code(0.97 / FLOOR_MS))
    use = bench.search(serve(lambda request: fenced(code(next(speeds)))), strategy="tree", start=given).llm
    assert (use.stopped, use.trials, use.won) == ("near the roofline", 4, False)


def test_a_class_that_stands_alone_is_guarded(serve, bench):
    def alone(speed, body):
        return fenced(f"SPEED = {speed}\nclass ModelNew(nn.Module):\n    def __init__(self):\n        {body}\n")

    server = serve(alone(0, "self.own = 1"), alone(3, "self.own = 1"), alone(4, "super(ModelNew, self).__init__()"))
    report = bench.search(server, strategy="refine", max_trials=2)
    assert "ModelNew = _guarded_alone(" in bench.result() and not report.warnings
    report = bench.search(server, strategy="refine", max_trials=3)
    assert "class ModelNew(Model)" in bench.result() and "= _guarded(" in bench.result() and not report.warnings


def test_a_key_that_a_candidate_quotes_is_not_stored(serve, bench, monkeypatch):
    key = "sk-made-up-for-this-test"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    candidate_evaluator.referee.judge = lambda *args: timed(0).with_(reason=f"ValueError: {key}")
    server = serve(fenced(code(3)), "No.")
    bench.search(server, strategy="refine", max_trials=2)
    assert "ValueError: [key]" in server.prompts[1]
    assert not any(key.encode() in path.read_bytes() for path in bench.out.rglob("*.*"))


@pytest.mark.parametrize("strategy", ["evolve", "mixed"])
def test_evolution_contrasts_crosses_and_keeps_guidance(serve, bench, strategy):
    styles, speeds = itertools.cycle(["fused = 1", "tile = 1", "atomic = 1"]), itertools.count(3)

    def model(request):
        guiding = "Write the guidance" in request["prompt"]
        return "Tiles have paid." if guiding else fenced(code(next(speeds), next(styles)))

    server = serve(model)
    bench.search(server, strategy=strategy, max_trials=14)
    text = "\n".join(server.prompts)
    assert re.search(r"A slower relative: \d", text) and "# Another approach" in text and "current file that" in text
    assert "+SPEED = " in text and "# What this search has learnt\n\nTiles have paid." in server.prompts[-1]


def test_constants_are_tuned_without_the_model(serve, bench):
    server = serve(fenced(code("3  # tune: 0, 3, 5, 4")))
    report = bench.search(server, max_trials=1)
    assert (len(server.requests), report.speedup, report.llm.trials) == (1, 5, 1)
    assert report.method == "cpp written by local, tuned" and "SPEED = 5 " in bench.result()


def test_prompts_carry_the_compilers_kernels_and_those_of_earlier_runs(serve, bench):
    bench.search(serve(fenced(code(3, "earlier_kernel = 1"))), max_trials=1)
    server = serve("")
    bench.search(server, max_trials=1, llm="other")
    assert all(text in server.prompts[0] for text in ("earlier_kernel", "compiled_kernel", "GB/s", "[24, 2000]"))


def test_requests_overlap_with_judging_and_the_precheck_orders_the_queue(serve, bench):
    judging, all_queued, speeds = threading.Event(), threading.Event(), iter([1.2, 1.1, 0])

    def first_verdict_waits(speed, policy):
        judging.set()
        assert all_queued.wait(60)
        return speed

    def model(request):
        assert judging.wait(60)
        if "How likely" not in request["prompt"]:
            return fenced(code(next(speeds)))
        return {"0": "99", "1.1": "60", "1.2": "5"}[re.search(r"SPEED = (\S+)", request["prompt"])[1]]

    def progress(line):
        if line.endswith("3 more wait"):
            all_queued.set()

    bench.speed_of = first_verdict_waits
    options = {"strategy": "sample", "max_trials": 4, "llm_parallel": 4, "precheck": True}
    report = bench.search(serve(fenced(code(1)), model), progress=progress, **options)
    assert bench.judged == [1, 0, 1.1, 1.2] and report.llm.accepted == 3


@pytest.mark.parametrize(
    ("options", "stopped"),
    [({"max_tokens": 30_000}, "token budget"), ({"max_cost": 0.1, "price": (2, 10)}, "cost budget")],
)
def test_parallel_requests_stay_in_budget_across_a_resumed_run(serve, bench, options, stopped):
    server = serve(lambda request: Reply(tokens=(len(request["prompt"]) // 3, request["max_tokens"])))
    options |= {"llm_parallel": 4, "llm_options": {"max_tokens": 1000}, "strategy": "sample"}
    first, use = (bench.search(server, max_trials=trials, **options).llm for trials in (3, 100))
    assert (first.stopped, use.stopped, use.requests) == ("trial budget", stopped, len(server.requests))
    spent = use.cost_usd / 0.1 if use.cost_usd else (use.input_tokens + use.output_tokens) / 30_000
    assert 0.8 < spent <= 1


def test_the_time_budget_ends_a_request_that_hangs(serve, bench):
    server = serve(Reply(delay_s=3600))
    assert bench.search(server, seconds=0.5).llm.stopped == "time budget"
    asked = len(server.requests)
    assert bench.search(server, seconds=0.4).llm.stopped == "time budget" and len(server.requests) <= max(asked, 1)
    assert bench.result() == COMPILED


def test_an_interrupted_search_keeps_its_best_and_resumes_without_asking_again(serve, bench):
    def interrupt(line):
        if line == "Judging candidate 3":
            raise KeyboardInterrupt

    held = threading.Event()
    bench.speed_of = lambda speed, policy: speed if speed != 4 or held.wait(60) else 0
    server = serve(fenced(code(3)), fenced(code(4)), fenced(code(5)))
    with pytest.raises(KeyboardInterrupt):
        bench.search(server, strategy="refine", max_trials=3, progress=interrupt)
    assert reports.read_run(bench.out / "report.json").interrupted and "SPEED = 3" in bench.result()
    held.set()
    report = bench.search(server, strategy="refine", max_trials=3)
    assert list(map(parent_in, server.prompts)) == [2, 3, 4] and (report.speedup, report.interrupted) == (5, False)
    bench.speed_of = None
    assert bench.search(server, strategy="refine", max_trials=3).speedup == 5 and len(server.requests) == 3


def test_a_parent_that_overflows_the_window_is_set_aside(serve, bench):
    def model(request):
        return Reply("context length", status=400) if "SPEED = 2" in request["prompt"] else fenced(code(3))

    assert bench.search(serve(model), strategy="refine", max_trials=1).speedup == 3


def test_a_model_that_goes_away_leaves_the_best_so_far(serve, bench):
    report = bench.search(serve(fenced(code(3)), Reply("insufficient_quota", status=429)), strategy="refine")
    assert report.speedup == 3 and "insufficient_quota" in report.llm.problem in report.warnings[-1]


def test_a_kernel_is_shown_only_to_the_server_that_saw_its_task(tmp_path, facts):
    def memory(task, server):
        return Memory(tmp_path / "memory.sqlite", task, "cpp", facts, server)

    private = memory("private", "localhost")
    private.keep([private.precedent("kernel", timed(2))])
    assert [each.code for each in memory("other", "localhost").nearest()] == ["kernel"]
    assert not memory("other", "example.com").nearest()


def test_a_refused_key_is_an_error_that_leaves_the_compilers_result(serve, bench):
    with pytest.raises(UsageError, match="--llm-key-env"):
        bench.search(serve(Reply(status=401)))
    assert bench.result() == COMPILED


def test_refusals_are_named_and_end_the_search_with_the_best_so_far(bench, serve):
    report = bench.search(serve(fenced(code(3)), Reply(None, refusal="Not this")), strategy="sample", max_trials=9)
    assert report.llm.won and report.llm.trials == 3 and "refused 3 requests in a row: Not this" in report.llm.problem
    assert "The model refused: Not this" in [trial.failure for trial in report.trials]
