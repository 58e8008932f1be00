"""What PyTorch assumed while it traced a module, and its ONNX model does not record."""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from trtforge.errors import ConversionError

Ranges = dict[str, dict[str, list[int]]]
"""By the name of an input, its `min`, `opt` and `max` shapes, and the `step` of each axis."""
Axes = dict[str, dict[int, str]]
"""By the name of an input and an axis, the name of that dimension."""
Sums = dict[str, tuple[str, ...]]
"""By the name of a dimension, those whose sum it is."""
Shapes = tuple[tuple[int, ...], ...]

# Enough for a condition on a remainder to go both ways.
SIZES_FROM_THE_LEAST = 64


def span(ends: dict[str, list[int]], axis: int) -> range:
    return range(ends["min"][axis], ends["max"][axis] + 1, max(ends["step"][axis], 1))


def nearest(sizes: range, size: int) -> int:
    """The largest of `sizes` up to `size`, or else the least."""
    return sizes[min(max(size - sizes.start, 0) // sizes.step, len(sizes) - 1)]


def _input_sizes(program: Any) -> list[Any]:
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    inputs: list[Any] = [*map(values.get, program.graph_signature.user_inputs)]
    return [x.shape for x in inputs if torch.is_tensor(x)]


def input_shapes(program: Any) -> list[list[Any]]:
    """The dimensions of each tensor that a program takes, as expressions."""
    return [
        [sympy.sympify(size if isinstance(size, int) else size.node.expr) for size in shape]
        for shape in _input_sizes(program)
    ]


def check_bounds(
    shapes: dict[str, list[Any]], known: Any, ranges: list[Ranges], subject: str
) -> None:
    """`known` has a program's bounds for its dimensions."""
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            sizes = [profile[name][end][axis] for profile in ranges for end in ("min", "max")]
            if size.is_number:
                lowest = highest = int(size)
            elif bounds := known.get(size):
                # A bound of 2 may be only the tracer's own, which `untraced_shapes` tries.
                lowest, highest = (0 if bounds.lower <= 2 else bounds.lower), bounds.upper
            else:
                continue
            if min(sizes) < lowest or max(sizes) > highest:
                raise ConversionError(
                    f"{subject} holds only for sizes from {lowest} to {highest} on "
                    f"axis {axis} of `{name}`, not from {min(sizes)} to {max(sizes)}"
                )


class Trace:
    """An exported program, which holds one side of each Python branch on a size."""

    def __init__(self, program: Any, names: Sequence[str], axes: Axes, sums: Sums) -> None:
        self._program = program
        shapes = _input_sizes(program)
        symbolic = [size.node for shape in shapes for size in shape if not isinstance(size, int)]
        self._traced = {node.expr: node.hint for node in symbolic if node.expr.is_symbol}
        self._shapes = dict(zip(names, input_shapes(program), strict=False))
        bounds = program.range_constraints
        self._conditions = [size >= bounds[size].lower for size in self._traced if size in bounds]
        if symbolic:
            tracer = symbolic[0].shape_env
            deferred = [
                each for group in tracer.deferred_runtime_asserts.values() for each in group
            ]
            self._conditions += [tracer.replace(each.expr) for each in (*tracer.guards, *deferred)]
        # The tracer does not know that dimensions of one name are equal, so they vary as one here.
        first: dict[str, Any] = {}
        self._ties = {
            size: first.setdefault(dim, size)
            for name, dims in axes.items()
            for axis, dim in dims.items()
            if (size := self._shapes[name][axis]).is_symbol
        }
        totals = {first[dim]: sum(map(first.__getitem__, parts)) for dim, parts in sums.items()}
        self._ties = {size: totals.get(same, same) for size, same in self._ties.items()}

    def check_bounds(self, ranges: list[Ranges]) -> None:
        check_bounds(self._shapes, self._program.range_constraints, ranges, "the module's code")

    def untraced_shapes(self, ranges: list[Ranges]) -> list[Shapes]:
        """For each condition that the ranges can break, input shapes that do."""
        found: dict[Shapes, None] = {}
        for condition in (each.xreplace(self._ties) for each in self._conditions):
            if not condition.free_symbols <= self._traced.keys():
                continue
            tried = (each for profile in ranges for each in self._sizes_to_try(condition, profile))
            if sizes := next((each for each in tried if not _holds(condition, each)), None):
                sizes |= {size: same.xreplace(sizes) for size, same in self._ties.items()}
                shapes = self._shapes.values()
                found[(*(tuple(int(size.xreplace(sizes)) for size in x) for x in shapes),)] = None
        return [*found]

    def _sizes_to_try(self, condition: Any, profile: Ranges) -> Iterator[dict[Any, int]]:
        """One dimension varies, while the others are as traced or at one end of their ranges."""
        spans = {
            size: span(profile[name], axis)
            for name, shape in self._shapes.items()
            for axis, size in enumerate(shape)
            if size in self._traced
        }
        traced = {size: nearest(sizes, self._traced[size]) for size, sizes in spans.items()}
        varying = sorted(condition.free_symbols, key=str)
        ends = [{size: spans[size][end] for size in varying} for end in (0, -1)]
        near = [abs(int(n)) + step for n in condition.atoms(sympy.Integer) for step in (-1, 0, 1)]
        for others in ({}, *ends):
            for size in varying:
                sizes = spans[size]
                around = [n + way * (sizes.step - 1) for n in near for way in (0, 1)]
                values = {*sizes[:SIZES_FROM_THE_LEAST], *around, *traced.values(), sizes[-1]}
                for n in sorted({nearest(sizes, n) for n in values}):
                    yield {**traced, **others, size: n}

    def gives(self, inputs: Sequence[Any], expected: Sequence[Any]) -> bool:
        """Whether the traced operators compute this, but for rounding."""
        module = self._program.module(check_guards=False)
        # Its hooks would refuse the very shapes that are in question.
        module.validate_inputs = False
        try:
            with torch.no_grad():
                outputs = module([x.clone() for x in inputs])
        except (RuntimeError, IndexError):
            return False
        return all(_is_close(*pair) for pair in zip(outputs, expected, strict=True))


def _holds(condition: Any, sizes: dict[Any, int]) -> bool:
    try:
        return bool(condition.xreplace({size: sympy.Integer(n) for size, n in sizes.items()}))
    except ZeroDivisionError:
        return False


def _is_close(actual: Any, expected: Any) -> bool:
    if actual.shape != expected.shape or not expected.is_floating_point():
        return bool(torch.equal(actual, expected))
    share = max(1e-3, 4 * torch.finfo(expected.dtype).eps)
    sizes = expected.nan_to_num(0, 0, 0).abs()
    limit = share * float(sizes.float().mean()) if sizes.numel() else 0
    return bool(torch.allclose(actual, expected, rtol=share, atol=limit, equal_nan=True))
