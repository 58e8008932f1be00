"""The backend of `torch.compile`: runs of a graph's nodes become engines, and the rest stays."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtforge import _options
from trtforge._fx_nodes import aliasing, label, reason_to_stay, symbol_of
from trtforge._fx_segments import Segment
from trtforge._models import logger
from trtforge.errors import AccuracyError, ConversionError, InputError, OptionError, TensorRTError

_OF_ONE_MODEL = (
    "dims",
    "shapes",
    "values",
    "profiles",
    "dynamic_axes",
    "calibrate",
    "context",
    "state",
)
_REFUSALS = (AccuracyError, ConversionError, InputError, TensorRTError)


def backend(graph: Any, example_inputs: Sequence[Any], options: Any = None, **others: Any) -> Any:
    """`options` are those of `trtforge.compile`, without ranges and samples."""
    options = _options.reusable(options or {})
    _options.settings(options)
    if given := [*others, *(name for name in _OF_ONE_MODEL if name in options)]:
        raise OptionError(
            f"torch.compile splits a model and chooses its ranges, so the backend takes no "
            f"`{given[0]}`; use torch._dynamo.mark_dynamic, or trtforge.compile"
        )
    return _Graph(graph, options).run


class _Graph:
    """Finds what converts during its calls, when each run of nodes has real inputs."""

    def __init__(self, graph: Any, options: _options.Options) -> None:
        self._graph, self._options = graph, options
        self._inputs = graph.graph.find_nodes(op="placeholder")
        self._output = graph.graph.output_node()
        self._nodes = [n for n in graph.graph.nodes if n.op not in ("placeholder", "output")]
        self._stays: dict[Node, str] = {}
        self._told: set[str] = set()
        self._segments: dict[tuple[int, int], Segment] = {}
        self._last_reads: dict[Node, list[Node]] = {}
        for read, reader in {x: n for n in graph.graph.nodes for x in n.all_input_nodes}.items():
            self._last_reads.setdefault(reader, []).append(read)
        self._keep({n: why for n in self._nodes if (why := reason_to_stay(graph, n))})

    def _keep(self, nodes: dict[Node, str]) -> None:
        self._stays |= nodes
        while more := aliasing(self._graph, self._stays):
            self._stays |= dict.fromkeys(more, "it shares memory with a tensor outside its engine")

    def run(self, *args: Any) -> Any:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args):
            self._tell(["the whole graph: an engine gives no gradients; use torch.no_grad()"])
            return self._graph(*args)
        values = dict(zip(self._inputs, args, strict=True))
        sizes = {symbol: x for node, x in values.items() if (symbol := symbol_of(node)) is not None}
        interpreter, start = torch.fx.Interpreter(self._graph, garbage_collect_values=False), 0
        interpreter.env, kept = values, len(self._stays)
        while start < len(self._nodes):
            run = itertools.takewhile(lambda n: n not in self._stays, self._nodes[start:])
            end = start + sum(1 for _ in run)
            segment = self._segment(start, end)
            if segment.is_worth_an_engine:
                try:
                    model = segment.model_for(values, sizes)
                except _REFUSALS as error:
                    self._blame(start, end, error, (values, sizes))
                    continue
                values |= segment.run(model, values, sizes)
            end = max(end, start + 1)
            for node in self._nodes[start:end]:
                if not segment.is_worth_an_engine:
                    values[node] = interpreter.run_node(node)
                for read in self._last_reads.get(node, ()):
                    values.pop(read, None)
            start = end
        if kept < len(self._stays) or (self._stays and not self._told):
            self._tell([*self._reasons()])
        return interpreter.run_node(self._output)

    def _segment(self, start: int, end: int) -> Segment:
        if (start, end) not in self._segments:
            self._segments[start, end] = Segment(self._graph, self._nodes[start:end], self._options)
        return self._segments[start, end]

    def _blame(self, start: int, end: int, error: Exception, inputs: tuple[Any, Any]) -> None:
        """Keeps the first node at which the run fails, as its prefixes show, and those like it."""
        del self._segments[start, end]
        good = start
        while end - good > 1:
            middle = (good + end) // 2
            prefix = Segment(self._graph, self._nodes[start:middle], self._options)
            try:
                if prefix.has_results:
                    prefix.model_for(*inputs)
                good = middle
            except _REFUSALS as earlier:
                end, error = middle, earlier
        alike = (n for n in self._nodes[good:] if label(n) == label(self._nodes[good]))
        self._keep(dict.fromkeys(alike, " ".join(str(error).split())))

    def _reasons(self) -> Iterator[str]:
        by_reason: dict[str, dict[str, None]] = {}
        for node, why in self._stays.items():
            by_reason.setdefault(why, {})[label(node)[0]] = None
        return (f"{', '.join(names)}: {why}" for why, names in by_reason.items())

    def _tell(self, lines: list[str]) -> None:
        if new := [line for line in lines if line not in self._told]:
            self._told |= {*new}
            logger.warning("trtforge leaves this to PyTorch:\n  %s", "\n  ".join(new))
