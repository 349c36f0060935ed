"""One call on a cluster, seen from the caller. Ray queues and places it; this only decides when to give up."""

import functools
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import ray
from ray import exceptions

from kernelwright.cluster import node
from kernelwright.cluster.kinds import Kind, kinds_among
from kernelwright.core.errors import JudgeError, UsageError
from kernelwright.core.record import Progress
from kernelwright.core.version import source_digest

MOST_WORKER_DEATHS = 3
MOST_ATTEMPTS = 6
TICK_S = 1.0
PATIENCE_S = 600.0
"""How long work waits while the cluster has no node of its kind."""
CENSUS_INTERVAL_S = 30.0
DEATHS_INTERVAL_S = 10.0
NODE_LABEL = "ray.io/node-id"

# Ray's own retries cannot tell a lost node from a killed worker, and have no limit when its memory monitor is the
# killer. Without max_calls, it would end the worker, and so our fork server, after each task that had a GPU.
_perform: Any = ray.remote(max_retries=0, max_calls=0)(node.perform)


class KillsItsWorker(JudgeError):
    """The work took its worker with it at every attempt."""


class _CutOff(Exception):
    """The head has given the node up. Ray itself would wait some five minutes more for the connection to time out."""

    def __init__(self, had_started: bool) -> None:
        self.had_started = had_started
        """If not, the work may or may not have been sent to that node."""


def _dead_nodes() -> set[str]:
    return _dead_in(time.monotonic() // DEATHS_INTERVAL_S)


@functools.lru_cache(maxsize=1)
def _dead_in(period: float) -> set[str]:
    """Asked once in each period, however many calls wait."""
    return {each["NodeID"] for each in ray.nodes() if not each["Alive"]}


def call(
    kind: Kind,
    share: Mapping[str, float],
    function: Callable[..., Any],
    arguments: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]],
    progress: Progress,
    keep: Callable[[Any], None] = lambda update: None,
) -> Any:
    """The result of the one attempt that finishes. `arguments` is asked anew for each.

    `progress` is called at every tick. If it raises, the work is ended.
    """
    deaths = attempts = 0
    while (attempts := attempts + 1) <= MOST_ATTEMPTS:
        # Ray would count its unanswered request to a dead node as this task's own, unless their selectors differ.
        dead = _dead_nodes()
        selector = dict(kind.selector) | ({NODE_LABEL: f"!in({','.join(sorted(dead))})"} if dead else {})
        remote = _perform.options(**share, label_selector=selector or None, name=function.__name__)
        stream = remote.remote(source_digest(), function, *arguments())
        try:
            outcome, value = _follow(stream, kind, dead, progress, keep)
        except (exceptions.WorkerCrashedError, exceptions.OutOfMemoryError):
            if (deaths := deaths + 1) == MOST_WORKER_DEATHS:
                raise KillsItsWorker(
                    f"Its worker died {deaths} times under it, most likely for lack of memory",
                    short_of_memory=True,
                ) from None
        except (exceptions.NodeDiedError, exceptions.LocalRayletDiedError, exceptions.ObjectLostError):
            pass
        except _CutOff as cut:
            attempts -= not cut.had_started
            with suppress(Exception):
                ray.cancel(stream, force=True)
        except (exceptions.RayTaskError, exceptions.RaySystemError) as error:
            cause = f"A node cannot run kernelwright: {str(error).strip().splitlines()[-1][:300]}"
            raise UsageError(cause, "Install the same version on every node.") from None
        except exceptions.RayError as error:
            raise JudgeError(f"Ray failed with {type(error).__name__}: {str(error)[:300]}") from None
        except BaseException:
            with suppress(Exception):
                ray.cancel(stream, force=True)  # our fork server follows its owner, with all that it started
            raise
        else:
            if outcome == "error":
                raise value
            return value
        progress("Its node or worker was lost, so it starts again")
    raise JudgeError(f"The work was lost with its node or worker {MOST_ATTEMPTS} times", "Check the cluster's nodes.")


def _follow(stream: Any, kind: Kind, dead: set[str], progress: Progress, keep: Callable[[Any], None]) -> node.Message:
    line, place = waiting_for(kind), ""
    seen = counted = time.monotonic()
    while True:
        if ray.wait([stream], timeout=TICK_S)[0]:
            what, value = ray.get(next(stream))
            if what in ("result", "error"):
                return what, value
            if what == "update":
                keep(value)
            elif what == "node":
                line, place = "Starting", value
            else:
                line = value
        elif place and place in _dead_nodes():
            raise _CutOff(had_started=True)
        elif not place and _dead_nodes() - dead:
            raise _CutOff(had_started=False)
        elif line == waiting_for(kind) and (now := time.monotonic()) > counted + CENSUS_INTERVAL_S:
            counted = now
            if any(each.name == kind.name for each in kinds_among(ray.nodes())):
                seen = now
            elif now > seen + PATIENCE_S:
                raise JudgeError(f"The cluster has had no {kind.name} node for {PATIENCE_S:g} s", "Add one.")
        progress(line)


def waiting_for(kind: Kind) -> str:
    return f"Waiting for a free {kind.name}"
