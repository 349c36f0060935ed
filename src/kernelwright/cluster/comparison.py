"""One candidate on each kind of device."""

import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kernelwright.api.doctor import hardware_name
from kernelwright.cluster import kinds
from kernelwright.cluster.connection import connect
from kernelwright.cluster.devices import Devices, cluster_kinds, of_kind
from kernelwright.core.policy import Policy
from kernelwright.core.record import Record
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Verdict
from kernelwright.search.evaluator import LOCAL
from kernelwright.toolchain.device import resolve_device, shareable_gpus


class KindVerdict(Verdict):
    kind: str


class KindComparison(Record):
    """What `compare --json` prints."""

    kinds: tuple[KindVerdict, ...]


def kinds_to_compare(address: str | None, asked: Sequence[str]) -> list[Devices]:
    """Those asked for. By default, each kind of GPU, or where there is none, each kind of CPU."""
    if address is None:
        gpus = shareable_gpus()
        one_of_each = sorted({hardware_name(gpu): gpu for gpu in reversed(gpus)}.values()) if not asked else []
        names = dict.fromkeys(map(resolve_device, asked or one_of_each or ["cpu"]))
        return [Devices(name, [name], 1) for name in names]
    connect(address)
    known = cluster_kinds()
    first = kinds.choose(known, None)
    chosen = [kinds.choose(known, name) for name in asked] or [kind for kind in known if kind.is_gpu == first.is_gpu]
    return [of_kind(kind) for kind in {kind.name: kind for kind in chosen}.values()]


def compare(
    task: Task, candidate: Candidate, policy: Policy, places: Sequence[Devices], show: Callable[[str, int], None]
) -> KindComparison:
    """On the same inputs, and in a cluster all at once. `show` gets each line of progress, and its kind's number."""
    policy = policy.with_(seed=secrets.randbits(31) if policy.seed is None else policy.seed)
    stopping = threading.Event()

    def judge(slot: int, place: Devices) -> KindVerdict:
        def progress(line: str) -> None:
            if stopping.is_set():
                raise KeyboardInterrupt
            show(f"{place.kind}: {line}", slot)

        verdict = place.evaluator.judge(task, candidate, policy.with_(device=place.names[0]), progress)
        show("", slot)
        return KindVerdict(kind=place.kind, **dict(verdict))

    if places[0].evaluator is LOCAL:  # one's builds would disturb another's timing
        return KindComparison(kinds=tuple(judge(0, place) for place in places))
    with ThreadPoolExecutor(len(places)) as pool:
        try:
            return KindComparison(kinds=tuple(pool.map(judge, range(len(places)), places)))
        finally:
            stopping.set()
