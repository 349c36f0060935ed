"""The commands for many devices and many clients: `serve` and `compare`."""

import os
from typing import Annotated

import typer

from kernelwright.cli import options, terminal
from kernelwright.cli.commands import EXIT_CODES, app
from kernelwright.cli.options import Jobs, Json, Ray, Sizes, TaskFile, Terms, path_from, with_terms
from kernelwright.core.errors import UsageError

KERNELGYM_PORT = 10907


@app.command()
@with_terms(*options.JUDGING)
def compare(
    task: TaskFile,
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="A Python file with ModelNew.")],
    *,
    ray: Ray = None,
    sizes: Sizes = None,
    as_json: Json = False,
    terms: Terms,
) -> int:
    """Judge one candidate on each kind of device. --device may list several, with commas."""
    from kernelwright import tasks
    from kernelwright.api.verify import candidate_from
    from kernelwright.cluster import comparison
    from kernelwright.reports import wording

    pair = tasks.read_task(path_from(task), options.sizes_from(sizes)), candidate_from(path_from(candidate))
    policy = options.policy_from(terms, "cpu")
    places = comparison.kinds_to_compare(ray, terms["device"].split(",") if "device" in terms else [])
    with terminal.Activity() as activity:
        result = comparison.compare(*pair, policy, places, activity)
    if as_json:
        terminal.print_json(result)
    else:
        rows = [
            (
                each.kind,
                each.target.name if each.target else "",
                each.verdict,
                wording.duration(each.time_ms),
                wording.duration(min(each.baselines_ms.values(), default=None)),
                wording.speedup(each),
            )
            for each in result.kinds
        ]
        terminal.table(rows, ("Kind", "Device", "Verdict", "Time", "PyTorch's best", "Speed-up"), numeric=(3, 4, 5))
        for each in result.kinds:
            for remark in [each.reason] * (not each.accepted) + list(each.warnings):
                terminal.say(f"{each.kind}: {remark}")
    return max(EXIT_CODES[each.verdict] for each in result.kinds)


@app.command()
@with_terms("device", "memory_limit_gb", "allow_read", "allow_unconfined")
def serve(
    *,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token in KERNELWRIGHT_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = KERNELGYM_PORT,
    state: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where jobs are kept. Default: under ~/.local/state, by port.")
    ] = None,
    queue: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Unfinished jobs, past which it answers 429. Default: 1024 or more."),
    ] = None,
    jobs: Jobs = None,
    ray: Ray = None,
    as_json: Json = False,
    terms: Terms,
) -> int:
    """Judge kernels over HTTP, for KernelGYM's clients and others."""
    try:
        from kernelwright.service import server
        from kernelwright.toolchain.readable import paths_from
    except ImportError as error:
        raise UsageError(f"The service cannot start: {error}", "Install the `serve` extra.") from None

    def announce(url: str) -> None:
        terminal.note(f"Listening on {url}. The routes are described at {url}/docs")
        if as_json:
            terminal.print_json({"url": url})

    settings = server.Settings(
        host=host,
        port=port,
        token=os.environ.pop(server.TOKEN_VARIABLE, "") or None,
        state=None if state is None else path_from(state),
        queue=queue,
        ray=ray,
        device=terms.get("device"),
        jobs=jobs,
        memory_limit_gb=terms.get("memory_limit_gb"),
        allow_read=paths_from(terms.get("allow_read")),
        allow_unconfined="allow_unconfined" in terms,
    )
    server.serve(settings, announce, terminal.note)
    return 0
