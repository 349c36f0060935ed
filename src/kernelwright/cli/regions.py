"""`regions`: a large model's blocks, ranked and written out."""

from typing import Annotated

import typer

from kernelwright.cli import options, terminal
from kernelwright.cli.commands import app
from kernelwright.cli.options import Json, Sizes, TaskFile, Terms, path_from, with_terms
from kernelwright.core.plurals import counted


@app.command()
@with_terms("device", "dtype", "train")
def regions(
    task: TaskFile,
    *,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write each region here, as a task file.")] = None,
    sizes: Sizes = None,
    as_json: Json = False,
    terms: Terms,
) -> int:
    """Rank a model's blocks by the time that they could give up."""
    from kernelwright import tasks
    from kernelwright.api.regions import regions_of

    loaded = tasks.read_task(path_from(task), options.sizes_from(sizes))
    with terminal.Activity() as progress:
        found = regions_of(loaded, options.policy_from(terms), None if out is None else path_from(out), progress)
    if as_json:
        terminal.print_json(found)
        return 0
    kinds = (
        f"{counted(len(found.regions), 'kind')} of region" if found.regions else "no submodule that could be a region"
    )
    print(f"{found.time_ms:.3g} ms in eager PyTorch, with {kinds}")
    for each in found.regions:
        place = each.file or (each.problem and f"not written: {each.problem}") or each.paths[0]
        times = f"{each.time_ms:8.3g} ms  floor {each.floor_ms:8.3g} ms"
        print(f"{each.share:5.0%}  {times}  {each.calls:3} x {each.name}  {place}")
    return 0
