"""`race`: is my change faster?"""

from typing import Annotated, Any

import typer

from kernelwright.cli import options, terminal
from kernelwright.cli.commands import app
from kernelwright.cli.options import Json, Sizes, TaskFile, Terms, path_from, with_terms
from kernelwright.core.errors import UsageError


@app.command()
@with_terms(*options.RUNNING, "idle_gap_ms", "backward", "autocast")
def race(
    task: TaskFile,
    candidates: Annotated[list[str], typer.Argument(metavar="CANDIDATE...", help="Files, or folders of results.")],
    *,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUES", help="Race at each of these sizes. May repeat.")
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write race.json and race.html there.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="DIR", help="Exit with 1 if one is slower than in this earlier race.")
    ] = None,
    max_slowdown: Annotated[float, typer.Option(metavar="SHARE", help="The slowdown that --against lets pass.")] = 0.05,
    sizes: Sizes = None,
    as_json: Json = False,
    terms: Terms,
) -> int:
    """Time candidates against each other, in turns. Exits with 1 if one is rejected or has regressed."""
    from kernelwright.api import race as api
    from kernelwright.cli import views

    folder = None if out is None else path_from(out)
    with terminal.Activity(log_steps=False) as progress:
        result = api.race(
            path_from(task),
            list(map(path_from, candidates)),
            sweep=dict(map(_swept, sweep or ())),
            sizes=options.sizes_from(sizes),
            out=folder,
            against=None if against is None else path_from(against),
            max_slowdown=max_slowdown,
            policy=options.policy_from(terms),
            progress=progress,
        )
    if as_json:
        terminal.print_json(result)
    else:
        views.show_race(result, folder)
    return int(not result.passed)


def _swept(text: str) -> tuple[str, Any]:
    from kernelwright.tasks import parse_setting

    try:
        return parse_setting(f"{text.rstrip(', ')},")
    except UsageError:
        remedy = "Write NAME=VALUES, such as rows=256,1024 or shape=(8,128),(16,256)."
        raise UsageError(f"Cannot read --sweep {text}", remedy) from None
