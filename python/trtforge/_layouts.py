"""Where the tensors lie among a module's arguments and results."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from trtforge._options import Report
from trtforge.errors import InputError


def as_real(value: Any) -> Any:
    """ONNX has no complex numbers, so a last axis holds their two parts."""
    is_complex = torch.is_tensor(value) and value.is_complex()
    return torch.view_as_real(value.resolve_conj()) if is_complex else value


def _named_leaves(nest: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Such as `past_0_1` for `past[0][1]`. PyTorch has no paths for the classes of diffusers."""
    children, spec = pytree.tree_flatten(nest, is_leaf=lambda other: other is not nest)
    if spec.is_leaf():
        yield "_".join(map(str, path)), nest
        return
    keys = [*nest] if isinstance(nest, Mapping) else [*getattr(nest, "_fields", ())]
    if not keys and dataclasses.is_dataclass(nest):
        keys = [f.name for f in dataclasses.fields(nest) if getattr(nest, f.name) is not None]
    for at, child in enumerate(children):
        yield from _named_leaves(child, (*path, keys[at] if len(keys) == len(children) else at))


def _is_equal(a: Any, b: Any) -> bool:
    is_plain = all(isinstance(x, bool | int | float | str | tuple | torch.dtype) for x in (a, b))
    is_plain = is_plain and not any(map(torch.is_tensor, pytree.tree_leaves((a, b))))
    return a is b or (is_plain and a == b)


class Layout:
    """Where the tensors lie in a nest of tuples and dicts. Its other leaves are constants."""

    def __init__(self, nest: Any) -> None:
        leaves = dict(enumerate(_named_leaves(nest)))
        self._spec = pytree.tree_structure(nest)
        self._places = [name for name, _ in leaves.values()]
        self._constants = {at: x for at, (_, x) in leaves.items() if not torch.is_tensor(x)}
        tensors = [(name, x) for name, x in leaves.values() if torch.is_tensor(x)]
        self.names = [name for name, _ in tensors]
        self.dtypes = [x.dtype for _, x in tensors]

    def constants(self) -> Report:
        return {self._places[at]: value for at, value in self._constants.items()}

    def fill(self, tensors: Sequence[Any]) -> Any:
        """Takes a complex tensor as `as_real` gives it."""
        rest = (
            torch.view_as_complex(x.contiguous()) if dtype.is_complex else x
            for x, dtype in zip(tensors, self.dtypes, strict=True)
        )
        places = range(len(self._places))
        leaves = [self._constants[at] if at in self._constants else next(rest) for at in places]
        return pytree.tree_unflatten(leaves, self._spec)

    def tensors(self, nest: Any) -> list[Any]:
        given = dict(_named_leaves(nest))
        if given.keys() != {*self._places}:
            expected = ", ".join(self._places)
            raise InputError(f"the module was compiled for {expected}, not {', '.join(given)}")
        for name, constant in self.constants().items():
            if torch.is_tensor(given[name]) or given[name] != constant:
                raise InputError(
                    f"the module was compiled for {name}={constant!r}, not {given[name]!r}"
                )
        return [*map(_converted, self.names, map(given.get, self.names), self.dtypes)]


def _converted(name: str, value: Any, dtype: Any) -> Any:
    if isinstance(value, bool | int | float):
        # Pipelines pass a timestep as a number too.
        number = torch.tensor(value, dtype=dtype)
        if dtype.is_floating_point or number.item() == value:
            return as_real(number)
    if value is None or isinstance(value, bool | int | float | str):
        raise InputError(f"`{name}` was compiled as a tensor of {dtype}, and is {value!r}")
    if torch.is_tensor(value) and value.is_complex() != dtype.is_complex:
        raise InputError(f"`{name}` was compiled as a tensor of {dtype}, not of {value.dtype}")
    return as_real(value)


def split(inputs: Any) -> tuple[tuple[Any, ...], Report]:
    """The positional and the named arguments in `example_inputs`."""
    if isinstance(inputs, Call):
        return inputs.args, inputs.kwargs
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


@dataclasses.dataclass
class Call:
    """The example of an exported program, which has both kinds of arguments."""

    args: tuple[Any, ...]
    kwargs: Report


class Arguments:
    """A module's arguments by name, however they are passed. One at its default is left out."""

    def __init__(self, module: Any, example_inputs: Any) -> None:
        self.signature = inspect.signature(module.forward)
        args, kwargs = split(example_inputs)
        example = self._bind(args, kwargs)
        self._example_names, self._named = {*example}, {*kwargs}
        # A program takes each argument only as it was exported.
        self._is_strict = isinstance(example_inputs, Call)
        self.layout = Layout(example)
        self.examples = self.layout.tensors(example)

    def _bind(self, args: tuple[Any, ...], kwargs: Report) -> Report:
        try:
            bound = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"these are no arguments of the module: {error}") from None
        for name, parameter in self.signature.parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                bound.update(bound.pop(name, {}))
            elif name in bound and _is_equal(bound[name], parameter.default):
                del bound[name]
        return dict(bound)

    def tensors(self, args: tuple[Any, ...], kwargs: Report) -> tuple[list[Any], Report]:
        """The model's inputs for a call, and its `return_dict` if that is not the example's."""
        given = {
            name: value
            for name, value in self._bind(args, kwargs).items()
            if value is not None or name in self._example_names or name in self.signature.parameters
        }
        # It only chooses the class of the result, in transformers and in diffusers.
        default = getattr(self.signature.parameters.get("return_dict"), "default", None)
        own = self.layout.constants().get("return_dict", default)
        wanted = given.pop("return_dict", default)
        if "return_dict" in self._example_names:
            given["return_dict"] = own
        return self.layout.tensors(given), {} if wanted == own else {"return_dict": wanted}

    def call(self, module: Any, tensors: Sequence[Any], **changes: Any) -> Any:
        arguments = self.layout.fill(tensors) | changes
        args: list[Any] = []
        # In order as far as that goes, since hooks and wrappers look there.
        for name, parameter in self.signature.parameters.items():
            is_named = self._is_strict and name in self._named
            if name not in arguments or parameter.kind >= parameter.KEYWORD_ONLY or is_named:
                break
            value = arguments.pop(name)
            args += value if parameter.kind == parameter.VAR_POSITIONAL else [value]
        return module(*args, **arguments)
