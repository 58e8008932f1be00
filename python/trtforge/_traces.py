"""What PyTorch assumed while it traced a module, and its ONNX model does not record."""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from trtforge.errors import ConversionError

Ranges = dict[str, dict[str, list[int]]]
"""By the name of an input, its `min`, `opt` and `max` shapes."""
Axes = dict[str, dict[int, str]]
"""By the name of an input and an axis, the name of that dimension."""
Sums = dict[str, tuple[str, ...]]
"""By the name of a dimension, those whose sum it is."""
Shapes = tuple[tuple[int, ...], ...]

# Enough for a condition on a remainder to go both ways.
_SIZES_FROM_THE_LEAST = 64


class Trace:
    """An exported program, which holds one side of each Python branch on a size."""

    def __init__(self, program: Any, names: Sequence[str], axes: Axes, sums: Sums) -> None:
        self._program = program
        values = {
            node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")
        }
        shapes = [values[key].shape for key in program.graph_signature.user_inputs]
        symbolic = [size.node for shape in shapes for size in shape if not isinstance(size, int)]
        self._traced = {node.expr: node.hint for node in symbolic if node.expr.is_symbol}
        self._shapes = {
            name: [
                sympy.sympify(size if isinstance(size, int) else size.node.expr) for size in shape
            ]
            for name, shape in zip(names, shapes[: len(names)], strict=True)
        }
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
        for name, shape in self._shapes.items():
            for axis, size in enumerate(shape):
                sizes = [end[axis] for profile in ranges for end in profile[name].values()]
                if size.is_number:
                    lowest = highest = int(size)
                elif bounds := self._program.range_constraints.get(size):
                    # A bound of 2 may be only the tracer's own, which `untraced_shapes` tries.
                    lowest, highest = (0 if bounds.lower <= 2 else bounds.lower), bounds.upper
                else:
                    continue
                if min(sizes) < lowest or max(sizes) > highest:
                    raise ConversionError(
                        f"the module's code holds only for sizes from {lowest} to {highest} on "
                        f"axis {axis} of `{name}`, not from {min(sizes)} to {max(sizes)}"
                    )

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
            size: range(profile[name]["min"][axis], profile[name]["max"][axis] + 1)
            for name, shape in self._shapes.items()
            for axis, size in enumerate(shape)
            if size in self._traced
        }
        traced = {s: min(max(self._traced[s], span[0]), span[-1]) for s, span in spans.items()}
        varying = sorted(condition.free_symbols, key=str)
        ends = [{size: spans[size][end] for size in varying} for end in (0, -1)]
        near = [abs(int(n)) + step for n in condition.atoms(sympy.Integer) for step in (-1, 0, 1)]
        for others in ({}, *ends):
            for size in varying:
                span = spans[size]
                values = {*span[:_SIZES_FROM_THE_LEAST], *near, *traced.values(), span[-1]}
                yield from ({**traced, **others, size: n} for n in sorted(values) if n in span)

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
