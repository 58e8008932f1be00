"""A program of `torch.export` as a module, with its own example inputs and ranges."""

import itertools
import logging
import os
import zipfile
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from trtforge._exporter import cause_of
from trtforge._layouts import Arguments, Call, split
from trtforge._options import FilePath, Options, profiles
from trtforge._traces import SIZES_FROM_THE_LEAST, Ranges, check_bounds, input_shapes, span
from trtforge.errors import ConversionError, FileError, InputError, OptionError


def load(path: FilePath) -> Any:
    log = logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is no zip archive, as `torch.export.save` writes")
            file.seek(0)
            return torch.export.load(file)
    except Exception as error:
        raise FileError(f"PyTorch cannot load {os.fspath(path)}: {cause_of(error)}") from error
    finally:
        log.disabled = was_disabled


class Program:
    """What `ExportedModule` needs for a program."""

    def __init__(self, program: Any, example_inputs: Any, options: Options) -> None:
        # `check` holds the ranges to the guards, which would refuse the exporter's own sizes.
        self._program, self.module = program, program.module(check_guards=False)
        self.module.validate_inputs = False
        if example_inputs is None:
            if program.example_inputs is None:
                raise OptionError("the program holds no example inputs; give example_inputs")
            example_inputs = Call(*program.example_inputs)
        self.example_inputs = example_inputs
        self._arguments = Arguments(self.module, example_inputs)
        self._shapes = dict(zip(self._arguments.layout.names, input_shapes(program), strict=True))
        self._traced = {
            symbol: value
            for shape, x in zip(self._shapes.values(), self._arguments.examples, strict=True)
            for size, length in zip(shape, x.shape, strict=False)
            for symbol in size.free_symbols
            for value in sympy.solve(size - length)
        }
        if any(
            x.free_symbols - self._traced.keys() for each in self._shapes.values() for x in each
        ):
            raise InputError("the program does not take the shapes of its example inputs")
        has_own_names = "dynamic_axes" in options or any(x["dims"] for x in profiles(options))
        self.options = options if has_own_names else self._with_own_ranges(options)

    def _with_own_ranges(self, options: Options) -> Options:
        """A dimension has the program's range, or its example's size if that has no end."""
        shaped = {name for profile in profiles(options) for name in profile["shapes"]}
        dims: dict[str, list[int]] = {}
        axes: dict[str, dict[int, str]] = {}
        for name in self._shapes.keys() - shaped:
            for axis, size in enumerate(self._shapes[name]):
                for symbol in size.free_symbols:
                    bounds = self._program.range_constraints[symbol]
                    if bounds.upper.is_Integer:
                        # A bound of 2 may be only the tracer's own.
                        least = 1 if bounds.lower <= 2 else int(bounds.lower)
                        ends = (least, self._traced[symbol], bounds.upper, least + 1)
                        *sizes, second = (int(size.subs(symbol, end)) for end in ends)
                        # The exporter takes only identifiers for names.
                        dim = str(size).replace(" + ", "_plus_").replace(" - ", "_minus_")
                        dim = dim if size.is_symbol else "size_" + dim.replace("*", "_")
                        dims[dim] = [*sizes, second - sizes[0]]
                        axes.setdefault(name, {})[axis] = dim
        return {**options, "dims": dims, "dynamic_axes": axes}

    def check(self, ranges: list[Ranges]) -> None:
        """The program holds one side of each branch on a size, and was exported for no more."""
        check_bounds(self._shapes, self._program.range_constraints, ranges, "the program")
        guards = getattr(self._program.module(), "_guards_fn", lambda *_: None)
        for name, shape in self._shapes.items():
            for axis, size in enumerate(shape):
                spans = [span(profile[name], axis) for profile in ranges]
                lengths = {n for each in spans for n in (*each[:SIZES_FROM_THE_LEAST], each[-1])}
                for symbol, length in itertools.product(size.free_symbols, sorted(lengths)):
                    values = sympy.solve(size - length)
                    if not any(self._holds(guards, {symbol: value}) for value in values):
                        raise ConversionError(
                            f"the program does not hold for the size {length} on axis {axis} of "
                            f"`{name}`; narrow that range, or give it a step"
                        )

    def _holds(self, guards: Any, changed: dict[Any, Any]) -> bool:
        if not all(value.is_Integer for value in changed.values()):
            return False
        sizes = self._traced | changed
        tensors = (
            torch.empty([int(size.xreplace(sizes)) for size in shape], device="meta")
            for shape in self._shapes.values()
        )
        leaves = pytree.tree_leaves(split(self.example_inputs))
        try:
            guards(*(next(tensors) if torch.is_tensor(x) else x for x in leaves))
        except AssertionError:
            return False
        return True
