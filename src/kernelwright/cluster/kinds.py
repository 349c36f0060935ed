"""The kinds of device in a cluster, read from the labels and resources of its nodes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelwright.core.errors import UsageError

KIND_LABEL = "kernelwright/kind"
ACCELERATOR_LABEL = "ray.io/accelerator-type"
UNSUPPORTED = ("AMD-", "Intel-")
"""The starts of Ray's names for other makers' GPUs. Their nodes count as CPUs."""
MOST_JOBS_ON_A_GPU = 4

Node = Mapping[str, Any]
"""An entry of `ray.nodes()`."""


@dataclass(frozen=True)
class Kind:
    name: str
    is_gpu: bool
    count: int
    """Of its GPUs, or of its nodes."""
    cores: float
    """For each of those, on the node that has the fewest."""
    selector: Mapping[str, str]
    """By labels and not by nodes, so that nodes which join later get work too."""

    @property
    def device(self) -> str:
        """Ray shows a task only the GPU that it has been given."""
        return "cuda:0" if self.is_gpu else "cpu"

    @property
    def usual_jobs(self) -> int:
        return max(1, min(MOST_JOBS_ON_A_GPU, int(self.cores // 2))) if self.is_gpu else 1

    def share(self, jobs: int) -> dict[str, float]:
        """What a task asks of Ray, so that `jobs` of them fit on one device."""
        if self.is_gpu:  # some cores stay free for builds
            return {"num_gpus": _rounded_down(1 / jobs), "num_cpus": _rounded_down(min(1, self.cores / jobs))}
        return {"num_gpus": 0, "num_cpus": _rounded_down(self.cores / jobs)}


def _rounded_down(amount: float) -> float:
    return int(amount) if amount >= 1 else max(1, int(amount * 1000)) / 1000


def kinds_among(nodes: Iterable[Node]) -> list[Kind]:
    """GPUs before CPUs, and of each the most numerous first."""
    working = [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
    given = _values(working, KIND_LABEL)
    groups: dict[tuple[str, bool], list[Node]] = defaultdict(list)
    selectors = {}
    for node in working:
        labels = node["Labels"]
        is_gpu = bool(node["Resources"].get("GPU")) and not labels.get(ACCELERATOR_LABEL, "").startswith(UNSUPPORTED)
        if name := labels.get(KIND_LABEL):
            selector = {KIND_LABEL: name}
        elif is_gpu and (name := labels.get(ACCELERATOR_LABEL)):
            selector = {ACCELERATOR_LABEL: name} | _none_of(KIND_LABEL, given)
        else:
            name = "cuda" if is_gpu else "cpu"
            named = [each for each in _values(working, ACCELERATOR_LABEL) if is_gpu or not each.startswith(UNSUPPORTED)]
            selector = _none_of(KIND_LABEL, given) | _none_of(ACCELERATOR_LABEL, named)
        groups[name, is_gpu].append(node)
        selectors[name, is_gpu] = selector
    if working and all(is_gpu for _, is_gpu in groups):  # the hosts of the GPUs stand in for CPU nodes
        groups["cpu", False], selectors["cpu", False] = working, {}
    kinds = [_kind(*key, members, selectors[key]) for key, members in groups.items()]
    return sorted(kinds, key=lambda kind: (not kind.is_gpu, -kind.count, kind.name))


def _kind(name: str, is_gpu: bool, nodes: Sequence[Node], selector: Mapping[str, str]) -> Kind:
    devices = [int(node["Resources"]["GPU"]) if is_gpu else 1 for node in nodes]
    cores = min(node["Resources"]["CPU"] / count for node, count in zip(nodes, devices, strict=True))
    return Kind(name, is_gpu, sum(devices), cores, selector)


def _values(nodes: Iterable[Node], label: str) -> list[str]:
    return sorted({value for node in nodes if (value := node["Labels"].get(label))})


def _none_of(label: str, values: Sequence[str]) -> dict[str, str]:
    return {label: f"!in({','.join(values)})"} if values else {}


def choose(kinds: Sequence[Kind], asked: str | None) -> Kind:
    """By name. `cuda` and `cpu` also stand for the most numerous kind of their sort, and None for the first of all."""
    if not kinds:
        raise UsageError("The cluster has no node with a CPU for work", "Add one with `ray start --address`.")
    if asked is None:
        return kinds[0]
    wanted = asked.strip().lower()
    named = [kind for kind in kinds if kind.name.lower() == wanted]
    if found := named or [kind for kind in kinds if kind.device.partition(":")[0] == wanted]:
        return found[0]
    remedy = f"Its kinds are: {', '.join(kind.name for kind in kinds)}."
    raise UsageError(f"The cluster has no device of the kind {asked[:100]!r}", remedy)
