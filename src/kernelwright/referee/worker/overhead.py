"""The time that a call of a compiled module spends outside Inductor's code: guards and wrappers."""

from collections.abc import Callable
from time import perf_counter
from typing import Any


class Compiled:
    """A torch.compile'd module that times its own overhead, which a model pays once and not for each layer.

    A module with graph breaks has none to take off: in a model too, each of its frames is entered through its guards.
    It hooks every compiled graph of the process, so a process holds one.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        from torch._dynamo.utils import counters
        from torch._inductor.output_code import CompiledFxGraph

        self._forward, self._counters = forward, counters
        self._graph_seconds: list[float] = []
        self.overhead_s = 0.0
        """Of the last call."""
        run_graph = CompiledFxGraph.__call__

        def call(graph: Any, inputs: Any) -> Any:
            if not hasattr(graph.current_callable, "is_timed"):
                graph.current_callable = self._timed(graph.current_callable)
            return run_graph(graph, inputs)

        CompiledFxGraph.__call__ = call  # type: ignore[method-assign, assignment]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._graph_seconds.clear()
        started = perf_counter()
        result = self._forward(*args, **kwargs)
        is_whole = len(self._graph_seconds) == 1 and not self._counters["graph_break"]
        self.overhead_s = perf_counter() - started - self._graph_seconds[0] if is_whole else 0.0
        return result

    def _timed(self, code: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(inputs: Any) -> Any:
            started = perf_counter()
            outputs = code(inputs)
            self._graph_seconds.append(perf_counter() - started)
            return outputs

        run.is_timed = True  # type: ignore[attr-defined]
        return run
