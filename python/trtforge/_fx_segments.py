"""A run of nodes of `torch.compile`'s graph, compiled for each set of weights and of ranges."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from trtforge._exporter import FromDynamo
from trtforge._fx_nodes import SYMBOLIC, example_of, tensors_of
from trtforge._models import CompiledModel, compiled
from trtforge._options import Options
from trtforge._sources import Source
from trtforge._state import preserved, same_noise
from trtforge.errors import ConversionError, InputError, TensorRTError

Values = dict[Node, Any]
Sizes = dict[Any, int]
"""The value of each symbol in this call."""
Bounds = dict[Any, tuple[int, int]]

# The elements of each weight that show a change through `.data`, which PyTorch does not count.
_WATCHED = 16


def _filled(example: Any, tensors: Iterator[Any], sizes: dict[Any, Any]) -> Any:
    """A node's result, from its tensors and the symbols' values."""

    def leaf(x: Any) -> Any:
        if isinstance(x, SYMBOLIC):
            return sympy_interp(PythonReferenceAnalysis, sizes, x.node.expr)
        if isinstance(x, torch.Size):
            return torch.Size([*map(leaf, x)])
        return next(tensors) if torch.is_tensor(x) else x

    return pytree.tree_map(leaf, example, is_leaf=lambda x: isinstance(x, torch.Size))


def _is_weight(node: Node, value: Any) -> bool:
    is_static = isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
    is_written = any(not x.is_inference() and x._version for x in tensors_of(node))
    return node.op == "placeholder" and torch.is_tensor(value) and is_static and not is_written


class _Weights:
    """One module's weights, and what was compiled with them as they were."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors, self._marks = [x.detach() for x in tensors], _marks(tensors)
        self._watched: dict[Any, list[Any]] = {}
        for x in self.tensors:
            row = x.view(-1) if x.is_contiguous() else x[(0,) * (x.dim() - 1)]
            self._watched.setdefault((x.dtype, x.device), []).append(
                row[:: len(row) // _WATCHED + 1]
            )
        self._elements = self._read()
        self.models: list[tuple[Bounds, CompiledModel]] = []

    def _read(self) -> list[Any]:
        return [torch.cat(rows).view(torch.uint8) for rows in self._watched.values()]

    def are_still(self, tensors: Sequence[Any]) -> bool:
        return self._marks == _marks(tensors) and all(
            map(torch.equal, self._elements, self._read())
        )


def _marks(tensors: Sequence[Any]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors]


class _Nodes(FromDynamo):
    """The nodes as a module of their tensor inputs. `fixed` has the symbols that no shape gives."""

    def __init__(self, segment: "Segment", weights: Sequence[Any], fixed: Sizes) -> None:
        super().__init__()
        for at, weight in enumerate(weights):
            self.register_buffer(f"weight_{at}", weight)

        def forward(*tensors: Any) -> tuple[Any, ...]:
            sizes = fixed | {s: tensors[at].shape[axis] for s, (at, axis) in segment.axes.items()}
            interpreter, rest = torch.fx.Interpreter(segment.graph), iter(tensors)
            values = {n: _filled(example_of(n), rest, sizes) for n in segment.inputs}
            values |= {n: getattr(self, f"weight_{at}") for at, n in enumerate(segment.weights)}
            interpreter.env = values
            for node in (*segment.attributes, *segment.nodes):
                values[node] = interpreter.run_node(node)
            leaves = pytree.tree_leaves([values[node] for node in segment.outputs])
            return tuple(filter(torch.is_tensor, leaves))

        self.forward = forward


class Segment:
    def __init__(self, graph: Any, nodes: list[Node], options: Options) -> None:
        self.graph, self.nodes, self._options = graph, nodes, options
        inside = {*nodes}
        read = {x: None for node in nodes for x in node.all_input_nodes if x not in inside}
        self.attributes = [node for node in read if node.op == "get_attr"]
        self._read = [node for node in read if node.op != "get_attr"]
        self.outputs = [node for node in nodes if node.users.keys() - inside]
        self.has_results = any(map(tensors_of, self.outputs))
        has_inputs = any(map(tensors_of, self._read))
        # One operator gains nothing from an engine, unless its weights get another precision.
        count = sum(bool(tensors_of(node)) for node in nodes) + any(
            isinstance(example_of(node), torch.nn.Parameter) for node in self._read
        )
        self.is_worth_an_engine = self.has_results and has_inputs and count > 1
        self.weights: list[Node] = []
        self.inputs: list[Node] = []
        self.axes: dict[Any, tuple[int, int]] = {}
        self._symbols: dict[Any, Any] = {}
        self._by_weights: dict[tuple[int, ...], _Weights] = {}

    def _sort_inputs(self, values: Values) -> None:
        self.weights = [node for node in self._read if _is_weight(node, values[node])]
        if not any(tensors_of(node) for node in self._read if node not in self.weights):
            self.weights = []
        self.inputs = [node for node in self._read if node not in self.weights]
        for x in pytree.tree_leaves([*map(example_of, self.inputs)]):
            for size in getattr(x, "shape", x if isinstance(x, torch.Size) else [x]):
                if isinstance(size, SYMBOLIC):
                    bounds = size.node.shape_env.var_to_range
                    self._symbols |= {s: bounds[s] for s in size.node.expr.free_symbols}
        for at, x in enumerate(self._examples()):
            for axis, size in enumerate(x.shape):
                if isinstance(size, torch.SymInt) and size.node.expr.is_symbol:
                    self.axes.setdefault(size.node.expr, (at, axis))

    def _examples(self) -> list[Any]:
        return [x for node in self.inputs for x in tensors_of(node)]

    def _tensors(self, values: Values) -> list[Any]:
        return [*filter(torch.is_tensor, pytree.tree_leaves([values[n] for n in self.inputs]))]

    def model_for(self, values: Values, sizes: Sizes) -> CompiledModel:
        """A model that has these weights and holds these sizes."""
        if not self.inputs:
            self._sort_inputs(values)
        if not self._symbols.keys() <= sizes.keys():
            raise ConversionError("data decides a size or a number of its operands")
        tensors = [values[node] for node in self.weights]
        key = (*map(id, tensors),)
        if key not in self._by_weights and tensors:
            weakref.finalize(tensors[0], self._by_weights.pop, key, None)
        if key not in self._by_weights or not self._by_weights[key].are_still(tensors):
            self._by_weights[key] = _Weights(tensors)
        weights = self._by_weights[key]
        for bounds, model in weights.models:
            if all(low <= sizes[symbol] <= high for symbol, (low, high) in bounds.items()):
                return model
        *wider, narrowest = self._bounds_to_try(sizes)
        for bounds in (*wider, narrowest):
            try:
                weights.models.append((bounds, self._compile(weights, values, sizes, bounds)))
                break
            except (ConversionError, InputError, TensorRTError):
                if bounds is narrowest:
                    raise
        return weights.models[-1][1]

    def _bounds_to_try(self, sizes: Sizes) -> list[Bounds]:
        """The widest first. An engine's memory grows with its range, so that only doubles."""
        exact = {symbol: (sizes[symbol], sizes[symbol]) for symbol in self._symbols}
        upward, whole = dict(exact), dict(exact)
        for symbol in self.axes:
            known, size = self._symbols[symbol], sizes[symbol]
            is_stated = known.upper.is_Integer and known.upper <= 64 * size
            most = int(known.upper if is_stated else min(2 * size, known.upper))
            upward[symbol], whole[symbol] = (size, most), (max(int(known.lower), 1), most)
        return [*{str(bounds): bounds for bounds in (whole, upward, exact)}.values()]

    def _compile(self, weights: _Weights, values: Values, sizes: Sizes, bounds: Bounds) -> Any:
        module = _Nodes(self, weights.tensors, {symbol: sizes[symbol] for symbol in self._symbols})
        tensors = self._tensors(values)
        _refuse_effects(module, tensors)
        points = [
            {s: ends[0] for s, ends in bounds.items()},
            sizes,
            {s: ends[1] for s, ends in bounds.items()},
        ]
        names: dict[Any, str] = {}
        axes: dict[str, dict[int, str]] = {}
        dims = {}
        for at, x in enumerate(self._examples()):
            for axis, size in enumerate(x.shape):
                ends = [_filled(size, iter(()), point) for point in points]
                if ends[0] != ends[2]:
                    # PyTorch's own names differ from run to run, and would miss the cache.
                    name = names.setdefault(size.node.expr, f"size_{len(names)}")
                    dims[name] = (min(ends), ends[1], max(ends))
                    axes.setdefault(f"tensors_{at}", {})[axis] = name
        options = cast(Options, {**self._options, "dims": dims, "dynamic_axes": axes})
        model = compiled(Source(module, (*tensors,), options))
        if gpus := [x.device for x in tensors if x.is_cuda]:
            model.kept_session(gpus[0])
        return model

    def run(self, model: CompiledModel, values: Values, sizes: Sizes) -> Values:
        examples = [x for node in self.outputs for x in tensors_of(node)]
        results = map(_laid_out, model(*self._tensors(values)), examples)
        return {node: _filled(example_of(node), results, sizes) for node in self.outputs}


def _refuse_effects(module: Any, tensors: list[Any]) -> None:
    """An engine has other random numbers, and writes to neither its inputs nor its weights."""

    def noise() -> list[Any]:
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [torch.get_rng_state(), *on_gpus]

    with same_noise(), torch.no_grad(), preserved(module) as state:
        before = noise()
        with state:
            module(*(x.clone() for x in tensors))
        if not all(map(torch.equal, before, noise())):
            raise ConversionError("it draws random numbers from PyTorch's seed")
        if any(state.changes()):
            raise ConversionError("it updates a buffer, as in training mode")


def _laid_out(x: Any, example: Any) -> Any:
    """With the device and the order in memory that later nodes were traced for."""
    hints = [s.node.hint if isinstance(s, torch.SymInt) else s for s in example.stride()]
    order = sorted(range(x.dim()), key=lambda axis: -hints[axis]) if all(hints) else range(x.dim())
    back = sorted(range(x.dim()), key=order.__getitem__)
    return x.to(example.device, example.dtype).permute([*order]).contiguous().permute(back)
