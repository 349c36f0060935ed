"""The `dataset` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from kernelwright.cli import options, terminal
from kernelwright.cli.commands import app
from kernelwright.cli.options import Json, Language, Terms, path_from, with_terms
from kernelwright.core.errors import UsageError
from kernelwright.core.plurals import counted

if TYPE_CHECKING:
    from pathlib import Path

    from kernelwright.dataset.files import Summary


@app.command()
@with_terms("device", "dtype", "allow_tf32")
def dataset(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="RUN...", help="Folders that optimize or bench wrote, or hold such.")
    ] = None,
    *,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write to.")] = "dataset",
    test_share: Annotated[float, typer.Option(metavar="SHARE", help="Of the tasks, for the test split.")] = 0.1,
    min_speedup: Annotated[float, typer.Option(metavar="X", help="Over eager, for a supervised example.")] = 1.0,
    prompts: Annotated[str | None, typer.Option(metavar="DIR", help="Templates that replace the shipped ones.")] = None,
    compose: Annotated[
        int, typer.Option(metavar="N", min=0, help="Add N new tasks, each with the compiler's verified kernel.")
    ] = 0,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, help="Which tasks to compose. Default: 0.")] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Time to tune each composed task. Default: 0.")
    ] = None,
    language: Language = None,
    as_json: Json = False,
    terms: Terms,
) -> int:
    """Export training data from runs: supervised examples, improving steps and preference pairs."""
    from kernelwright.dataset.export import export
    from kernelwright.dataset.pairing import Composition

    if not runs and not compose:
        raise UsageError("No run is named", "Give folders that `optimize` or `bench` wrote, or --compose N.")
    if not 0 <= test_share <= 1:
        raise UsageError(f"--test-share is {test_share:g}", "Give a share from 0 to 1.")
    if not 0 <= min_speedup < float("inf"):
        raise UsageError(f"--min-speedup is {min_speedup:g}", "Give a number, 0 or more.")
    composing = {"seed": seed, "budget": budget, "language": language, **terms}
    if not compose and (needless := [name for name, value in composing.items() if value is not None]):
        raise UsageError(f"--{needless[0].replace('_', '-')} is for composed tasks", "Add --compose N.")
    composition = None
    if compose:
        policy = options.policy_from(terms | {"baselines": "eager"})
        composition = Composition(compose, seed or 0, policy, budget or 0.0, language)
    folder = path_from(out)
    with terminal.Activity(log_steps=bool(compose)) as progress:
        summary = export(
            [path_from(run) for run in runs or ()],
            folder,
            test_share=test_share,
            min_speedup=min_speedup,
            composition=composition,
            prompts=None if prompts is None else path_from(prompts),
            progress=progress,
        )
    if summary.composed < compose:
        terminal.note(f"Only {summary.composed} of {compose} composed tasks got a kernel that was fast enough.")
    if not summary.tasks["train"] and test_share < 1:
        terminal.note("Every task fell in the test split. Add runs, or lower --test-share.")
    if as_json:
        terminal.print_json(summary)
    else:
        _show(summary, folder)
    return 0


def _show(summary: "Summary", folder: "Path") -> None:
    terminal.say(f"Wrote {folder}, from {counted(summary.candidates, 'candidate')}.")
    if summary.dropped:
        reasons = (f"{reason.replace('_', ' ')} {count}" for reason, count in summary.dropped.items())
        terminal.say(f"Dropped: {', '.join(reasons)}.")
    counts = {"tasks": summary.tasks, **summary.rows}
    terminal.table(([name, *map(str, each.values())] for name, each in counts.items()), ("", "train", "test"), (1, 2))
