"""The devices that a command works on: some of this machine's, or one kind in a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelwright.cluster import kinds
from kernelwright.cluster.connection import connect
from kernelwright.search.evaluator import LOCAL, Evaluator
from kernelwright.toolchain import limits
from kernelwright.toolchain.device import resolve_device, shareable_gpus


@dataclass(frozen=True)
class Devices:
    kind: str
    names: Sequence[str]
    """One for each device, as the code that runs there calls it."""
    jobs: int
    """In flight on each."""
    evaluator: Evaluator = LOCAL


def open_devices(address: str | None, asked: str | None, jobs: int | None = None) -> Devices:
    """`address` is that of --ray, and `asked` is --device."""
    if address is not None:
        connect(address)
        return of_kind(kinds.choose(cluster_kinds(), asked), jobs)
    if (first := resolve_device(asked)) == "cpu":
        return Devices("cpu", ["cpu"], jobs or 1)
    names = [first] if ":" in (asked or "") else shareable_gpus()
    usual_jobs = max(1, min(kinds.MOST_JOBS_ON_A_GPU, limits.cores() // (2 * len(names))))
    return Devices("cuda", names, jobs or usual_jobs)


def cluster_kinds() -> list[kinds.Kind]:
    """As they are now, in the cluster that has been joined."""
    import ray

    return kinds.kinds_among(ray.nodes())


def of_kind(kind: kinds.Kind, jobs: int | None = None) -> Devices:
    from kernelwright.cluster.evaluator import RayEvaluator

    evaluator = RayEvaluator(kind, jobs)
    return Devices(kind.name, [kind.device] * kind.count, evaluator.jobs, evaluator)
