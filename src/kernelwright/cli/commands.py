"""The commands. Each returns its exit code."""

import os
from importlib import resources
from typing import Annotated

import typer

from kernelwright.cli import options, terminal
from kernelwright.cli.model_options import searches_from, with_model
from kernelwright.cli.options import Budget, Json, Language, Out, Sizes, TaskFile, Terms, path_from, with_terms
from kernelwright.core.errors import UsageError

EXIT_CODES = {"accepted": 0, "rejected": 1, "unusable_task": 2, "error": 3}

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["--help", "-h"]})


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"kernelwright {version('kernelwright')}")
        raise typer.Exit


@app.callback()
def kernelwright(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Turn a PyTorch module into faster kernels that are proven right."""


@app.command()
@with_model
@with_terms(*options.RACING)
def optimize(
    task: TaskFile,
    out: Out,
    *,
    budget: Budget = None,
    language: Language = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="CANDIDATE", help="A kernel to improve, or with --language to port.")
    ] = None,
    debug: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write each stage of the compilation there, with its reasons.")
    ] = None,
    ray: options.Ray = None,
    sizes: Sizes = None,
    as_json: Json = False,
    terms: Terms,
    model: Terms,
) -> int:
    """Write the fastest verified implementation of a task to a folder."""
    from kernelwright import tasks
    from kernelwright.cli import views
    from kernelwright.cluster.devices import open_devices

    loaded = tasks.read_task(path_from(task), options.sizes_from(sizes))
    devices = open_devices(ray, terms.get("device"))
    policy = options.policy_from(terms, devices.names[0])
    folder = path_from(out)
    search, *others = searches_from(model, None if start is None else tasks.read_candidate(path_from(start)))
    if others:
        raise UsageError("optimize takes one strategy", "Compare several with `kernelwright bench`.")
    with terminal.Activity() as progress:
        from kernelwright.api.optimize import optimize_task

        result = optimize_task(
            loaded,
            policy,
            folder,
            budget_s=budget,
            language=language,
            search=search,
            evaluator=devices.evaluator,
            progress=progress,
            debug=None if debug is None else path_from(debug),
        )
    if as_json:
        terminal.print_json(result)
    else:
        views.show_report(result, folder)
    return EXIT_CODES[result.verdict]


@app.command()
@with_terms(*options.JUDGING)
def verify(
    task: TaskFile,
    candidate: Annotated[
        str, typer.Argument(metavar="CANDIDATE", help="A file with ModelNew, or a folder of optimize's.")
    ],
    *,
    sizes: Sizes = None,
    as_json: Json = False,
    terms: Terms,
) -> int:
    """Judge one candidate. Exits with 0 if it is accepted and 1 if it is rejected."""
    from kernelwright import referee, tasks
    from kernelwright.api.verify import candidate_from
    from kernelwright.cli import views

    pair = tasks.read_task(path_from(task), options.sizes_from(sizes)), candidate_from(path_from(candidate))
    policy = options.policy_from(terms)
    with terminal.Activity() as progress:
        verdict = referee.judge(*pair, policy, progress)
    if as_json:
        terminal.print_json(verdict)
    else:
        views.show_verdict(verdict)
    return EXIT_CODES[verdict.verdict]


@app.command()
@with_terms(*options.RUNNING, "backward")
def profile(
    task: TaskFile,
    candidate: Annotated[
        str | None, typer.Argument(metavar="[CANDIDATE]", help="Profile this file in place of the task's own module.")
    ] = None,
    *,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Write a timeline there, for Perfetto.")] = None,
    sizes: Sizes = None,
    as_json: Json = False,
    terms: Terms,
) -> int:
    """Show where the time goes and how far the hardware limit is."""
    from kernelwright.api import profile as api
    from kernelwright.cli import views

    with terminal.Activity() as progress:
        result = api.profile(
            path_from(task),
            None if candidate is None else path_from(candidate),
            sizes=options.sizes_from(sizes),
            trace=None if trace is None else path_from(trace),
            policy=options.policy_from(terms),
            progress=progress,
        )
    if as_json:
        terminal.print_json(result)
    else:
        views.show_profile(result)
        if trace is not None:
            terminal.note(f"Wrote {trace}, which ui.perfetto.dev opens.")
    return 0


@app.command()
@with_model
@with_terms(*options.JUDGING, "allow_unconfined")
def bench(
    suite: Annotated[
        str, typer.Argument(metavar="SUITE", help="A folder of tasks, a data set, `examples` or `workloads`.")
    ],
    out: Out,
    *,
    candidates: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Judge these instead of optimising. `self` judges each task against itself."),
    ] = None,
    budget: Budget = None,
    language: Language = None,
    only: Annotated[str, typer.Option(metavar="PATTERNS", help="Ids, ranges and globs, such as 19-49,*3,conv*.")] = "",
    jobs: options.Jobs = None,
    ray: options.Ray = None,
    shrink: Annotated[bool, typer.Option("--shrink", help="Halve each task's sizes until it suits a CPU.")] = False,
    unseen: Annotated[bool, typer.Option("--unseen", help="Use the sizes that the suite holds back.")] = False,
    sizes: Sizes = None,
    as_json: Json = False,
    terms: Terms,
    model: Terms,
) -> int:
    """Optimise a folder of tasks, or judge a folder of candidates. Run it again to resume."""
    from kernelwright import suites
    from kernelwright.api.optimize import usual_budget
    from kernelwright.cli import views
    from kernelwright.cluster.devices import open_devices

    if not candidates and (
        judging_only := [name for name in options.JUDGING if name in terms and name not in options.RACING]
    ):
        raise UsageError(f"--{judging_only[0].replace('_', '-')} is for judging candidates", "Add --candidates DIR.")
    searches = searches_from(model, None)
    if candidates and model:
        raise UsageError("--candidates judges files that are written already", "Leave out either it or --llm.")
    devices = open_devices(ray, terms.get("device"), jobs)
    plan = suites.Bench(
        suite=str(path_from(suite)),
        out=path_from(out),
        policy=options.policy_from(terms, devices.names[0]),
        devices=devices.names,
        evaluator=devices.evaluator,
        candidates=None if candidates is None else os.path.expanduser(candidates) or str(path_from(candidates)),
        budget_s=usual_budget(searches[0]) if budget is None else budget,
        language=language,
        search=searches[0],
        jobs=devices.jobs,
        only=only,
        sizes=options.sizes_from(sizes),
        shrink=shrink,
        unseen=unseen,
    )
    with terminal.Activity(log_steps=False) as activity:
        watcher, rivals = views.BenchProgress(activity), [each for each in searches if each]
        result = suites.compare(plan, rivals, watcher) if len(rivals) > 1 else suites.run_bench(plan, watcher)
    if as_json:
        terminal.print_json(result)
    elif isinstance(result, suites.Comparison):
        views.show_comparison(result, plan.out)
    else:
        views.show_suite(result, plan.out)
    return 0


@app.command()
def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A folder that optimize or bench wrote.")],
    *,
    as_json: Json = False,
) -> int:
    """Write a run's HTML report again."""
    from kernelwright import reports
    from kernelwright.suites.scores import rescored

    path = path_from(run)
    source = path if path.is_file() and path.suffix == ".json" else path / "report.json"
    stored = reports.read_run(source)
    page = reports.write_html(rescored(stored) if isinstance(stored, reports.SuiteReport) else stored, source.parent)
    if as_json:
        terminal.print_json({"html": str(page)})
    else:
        terminal.say(f"Wrote {page}")
    return 0


@app.command()
def prompts(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where to put them. Files that are there are kept.")],
    *,
    as_json: Json = False,
) -> int:
    """Copy the prompt templates to a folder, to read them or to change them for --prompts."""
    from kernelwright.llm.prompts import copy_templates

    written = copy_templates(path_from(folder))
    if as_json:
        terminal.print_json({"written": list(map(str, written))})
    else:
        terminal.say(f"Wrote {len(written)} templates to {folder}")
    return 0


@app.command()
@with_terms("allow_read", "allow_unconfined")
def mcp(
    *, terms: Terms, skill: Annotated[bool, typer.Option("--skill", help="Print a skill file for the agent.")] = False
) -> int:
    """Serve the Model Context Protocol on standard input and output, so that a coding agent writes the kernels."""
    if skill:
        print(resources.files("kernelwright.mcp_server").joinpath("SKILL.md").read_text("utf-8"), end="")
        return 0
    try:
        from kernelwright.mcp_server.server import build_server
    except ImportError as error:
        raise UsageError(f"The MCP server cannot start: {error}", "Install the `mcp` extra.") from None
    build_server(options.policy_from(terms, "cpu")).run()
    return 0


@app.command()
def doctor(*, as_json: Json = False) -> int:
    """Show which devices, compilers and isolation work here, and how to mend what is missing."""
    from kernelwright.api.doctor import examine
    from kernelwright.cli import views

    with terminal.Activity(log_steps=False) as progress:
        checks = examine(progress)
    if as_json:
        terminal.print_json({"checks": [check.model_dump() for check in checks]})
    else:
        views.show_checks(checks)
    return 0
