"""A PyTorch module as an ONNX model, through PyTorch's own exporter."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree as pytree

from trtforge._options import Options, Profile, Report, profiles
from trtforge._state import first_call, holding, preserved, same_noise, values_of
from trtforge._tensors import gpu_of
from trtforge._traces import Axes, Ranges, Sums, Trace
from trtforge.errors import ConversionError, InputError, OptionError, UnavailableError


def _name(path: Sequence[Any]) -> str:
    """Such as `past_0_1` for `past[0][1]`."""
    steps = (getattr(key, "key", getattr(key, "idx", getattr(key, "name", key))) for key in path)
    return "_".join(map(str, steps))


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Dropout is off meanwhile, and batch statistics stay as they are."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, is_training in modes:
            part.training = is_training


def _as_real(value: Any) -> Any:
    """ONNX has no complex numbers, so a last axis holds their two parts."""
    is_complex = torch.is_tensor(value) and value.is_complex()
    return torch.view_as_real(value.resolve_conj()) if is_complex else value


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """The module with a list of tensors as its only argument. Its state comes last, and so does
    the next state among its results."""

    def __init__(self, module: Any, call: Any, state: Sequence[str]) -> None:
        super().__init__()
        self.module, self.call, self.state = module, call, state

    def forward(self, tensors: list[Any]) -> tuple[Any, ...]:
        count = len(tensors) - len(self.state)
        with holding(self.module, self.state, tensors[count:]):
            leaves = pytree.tree_leaves(self.call(self.module, tensors[:count]))
            leaves += [value.clone() for value in values_of(self.module, self.state)]
        return tuple(_as_real(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))


class _Layout:
    """Where the tensors lie in a nest of tuples and dicts. Its other leaves are constants."""

    def __init__(self, nest: Any) -> None:
        leaves, self.spec = pytree.tree_flatten_with_path(nest)
        self.constants = {at: x for at, (_, x) in enumerate(leaves) if not torch.is_tensor(x)}
        self.paths = [path for path, _ in leaves]
        self.names = [_name(path) for path, leaf in leaves if torch.is_tensor(leaf)]

    def fill(self, tensors: Sequence[Any]) -> Any:
        rest, count = iter(tensors), len(self.paths)
        leaves = [self.constants[at] if at in self.constants else next(rest) for at in range(count)]
        return pytree.tree_unflatten(leaves, self.spec)

    def tensors(self, nest: Any) -> list[Any]:
        by_path = {_name(path): leaf for path, leaf in pytree.tree_flatten_with_path(nest)[0]}
        if by_path.keys() != {*map(_name, self.paths)}:
            expected = ", ".join(map(_name, self.paths))
            raise InputError(f"the module was compiled for {expected}, not {', '.join(by_path)}")
        for at, constant in self.constants.items():
            given = by_path[name := _name(self.paths[at])]
            if torch.is_tensor(given) or given != constant:
                raise InputError(f"the module was compiled for {name}={constant!r}, not {given!r}")
        return [by_path[name] for name in self.names]


class ExportedModule:
    """Exports a module, and translates between its arguments and the ONNX model's tensors."""

    def __init__(
        self,
        module: Any,
        example_inputs: Any,
        options: Options,
        folder: Path,
        sums: Sums | None = None,
    ) -> None:
        if example_inputs is None:
            raise OptionError("a PyTorch module needs example_inputs: a tuple of its arguments")
        self._module, self._signature = module, inspect.signature(module.forward)
        arguments = self._bind(*self._split(example_inputs))
        self._inputs = _Layout(arguments)
        self.examples = self._inputs.tensors(arguments)
        with evaluating(module):
            result, state = first_call(module, partial(self._call, module), self.examples)
        self._flat = _Flat(module, self._call, state)
        self._flat.training = False
        self._first_state = [x.detach().clone() for x in values_of(module, state)]
        self._sampled_state = self._first_state
        self._state = {f"next.{name}": f"self.{name}" for name in state}
        self._outputs = _Layout(result)
        self._is_complex = [x.is_complex() for x in self._outputs.tensors(result)]
        for at, leaf in self._outputs.constants.items():
            if leaf is not None:
                place, kind = _name(self._outputs.paths[at]) or "result", type(leaf).__name__
                raise ConversionError(
                    f"the module's output `{place}` is a {kind}; have it return tensors only"
                )

        axes = self._axis_names(options)
        ranges = [self._ranges(profile, axes) for profile in profiles(options)]
        self.path = folder / "model.onnx"
        self._export(ranges, axes, sums or {})
        each = [
            Profile(shapes={name: [*ends.values()] for name, ends in shapes.items()}, values=values)
            for shapes, profile in zip(ranges, profiles(options), strict=True)
            for values in [{name: [*ends.values()] for name, ends in profile["values"].items()}]
        ]
        self.options: Options = {**options, "dims": {}, "shapes": {}, "profiles": each}
        self.options["state"] = self._state

    @staticmethod
    def _split(inputs: Any) -> tuple[tuple[Any, ...], Report]:
        if isinstance(inputs, Mapping):
            return (), dict(inputs)
        return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}

    def _bind(self, args: tuple[Any, ...], kwargs: Report) -> Report:
        """The arguments by name, however they were passed."""
        try:
            bound = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"these are no arguments of the module: {error}") from None
        for name, parameter in self._signature.parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                bound.update(bound.pop(name, {}))
        return dict(bound)

    def _call(self, module: Any, tensors: Sequence[Any]) -> Any:
        arguments = self._inputs.fill(tensors)
        args: list[Any] = []
        # In order as far as that goes, since hooks and wrappers look there.
        for name, parameter in self._signature.parameters.items():
            if name not in arguments or parameter.kind >= parameter.KEYWORD_ONLY:
                break
            value = arguments.pop(name)
            args += value if parameter.kind == parameter.VAR_POSITIONAL else [value]
        return module(*args, **arguments)

    def _axis_names(self, options: Options) -> Axes:
        """Unless `dynamic_axes` says otherwise, `batch` is the first axis of every input."""
        ranks = {name: x.dim() for name, x in zip(self._inputs.names, self.examples, strict=True)}
        dims = {name for profile in profiles(options) for name in profile["dims"]}
        shaped = [name for profile in profiles(options) for name in profile["shapes"]]
        default = {name: {0: "batch"} for name, rank in ranks.items() if rank and "batch" in dims}
        given = options.get("dynamic_axes", default)
        if unknown := [name for name in (*given, *shaped) if name not in ranks]:
            raise OptionError(f"the module has no input `{unknown[0]}`; it has {', '.join(ranks)}")
        named = {dim for axes in given.values() for dim in axes.values()}
        if odd := sorted(named ^ dims):
            example = "{INPUT: {AXIS: NAME}}"
            raise OptionError(
                f"`{odd[0]}` needs both a range in dims= and a place in dynamic_axes={example}"
            )
        if beyond := [
            n for n, axes in given.items() for at in axes if not -ranks[n] <= at < ranks[n]
        ]:
            raise OptionError(f"dynamic_axes names an axis that `{beyond[0]}` does not have")
        return {n: {at % ranks[n]: dim for at, dim in axes.items()} for n, axes in given.items()}

    def _ranges(self, profile: Report, axes: Axes) -> Ranges:
        def ends(name: str, shape: Sequence[int]) -> dict[str, list[int]]:
            dims = {at: profile["dims"][dim] for at, dim in axes.get(name, {}).items()}
            return {
                end: [dims[at][end] if at in dims else size for at, size in enumerate(shape)]
                for end in ("min", "opt", "max")
            }

        examples = zip(self._inputs.names, self.examples, strict=True)
        return {name: profile["shapes"].get(name) or ends(name, x.shape) for name, x in examples}

    def _export(self, ranges: list[Ranges], axes: Axes, sums: Sums) -> None:
        traced, dynamic = [], []
        for name, example in zip(self._inputs.names, self.examples, strict=True):
            shapes = [shape for profile in ranges for shape in profile[name].values()]
            if any(len(shape) != example.dim() for shape in shapes):
                raise OptionError(f"shapes[{name!r}] needs the {example.dim()} axes of its example")
            sizes = [*zip(*shapes, strict=True)]
            varying = [at for at, each in enumerate(sizes) if min(each) < max(each)]
            # The exporter takes a size of 0 or 1 for a constant.
            shape = [
                min(max(size, 2, min(each)), max(each))
                for size, each in zip(example.shape, sizes, strict=True)
            ]
            traced.append(_resized(example, shape))
            dynamic.append(
                {at: axes.get(name, {}).get(at, torch.export.Dim.DYNAMIC) for at in varying}
            )
        outputs = [n if n[:1].isalpha() else f"output_{n}".rstrip("_") for n in self._outputs.names]
        outputs = [f"output_{name}" if name in self._inputs.names else name for name in outputs]
        try:
            with evaluating(self._module), preserved(self._module), warnings.catch_warnings():
                # Two inputs may well share a dimension.
                warnings.filterwarnings("ignore", "# The axis name")
                program = torch.onnx.export(
                    self._flat,
                    ([*traced, *self._first_state],),
                    input_names=[*self._inputs.names, *self._state.values()],
                    output_names=[*outputs, *self._state],
                    dynamic_shapes=(dynamic + [{}] * len(self._state),) if any(dynamic) else None,
                    dynamo=True,
                    # Its optimizer takes minutes for a deep model, and the passes do the same.
                    optimize=False,
                    verbose=False,
                )
        except ImportError as error:
            raise UnavailableError(
                f"{error}; PyTorch's exporter needs `pip install onnxscript`"
            ) from error
        except torch.onnx.OnnxExporterError as error:
            raise ConversionError(f"PyTorch cannot export the module: {error}") from error
        self._check(Trace(program.exported_program, self._inputs.names, axes, sums), ranges)
        # It comes with `onnxscript`, whose absence has its own error above.
        import onnx_ir

        state_inputs = program.model.graph.inputs[len(traced) :]
        for value, first in zip(state_inputs, self._first_state, strict=True):
            # An input's default is the state's first value.
            value.const_value = onnx_ir.tensor(first.cpu(), name=value.name)
            program.model.graph.register_initializer(value)
        program.save(self.path, external_data=True)

    def _check(self, trace: Trace, ranges: list[Ranges]) -> None:
        """PyTorch's own operators branch on sizes too, harmlessly, so only results can tell."""
        trace.check_bounds(ranges)
        for shapes in trace.untraced_shapes(ranges):
            inputs = [*map(_resized, self.examples, shapes)]
            try:
                with same_noise():
                    expected = self._run(inputs, self._first_state)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                # The module has no result for these shapes either.
                continue
            with same_noise():
                if not trace.gives([*inputs, *self._first_state], expected):
                    given = zip(self._inputs.names, shapes, strict=True)
                    raise ConversionError(
                        "the module branches on a size, and its export is wrong for "
                        f"{', '.join(f'`{name}` of {list(shape)}' for name, shape in given)}; "
                        "narrow the ranges, give equal dimensions one name in dynamic_axes=, "
                        "or compute both sides with torch.where"
                    )

    as_real = staticmethod(_as_real)

    def flatten(self, args: tuple[Any, ...], kwargs: Report) -> list[Any]:
        """The model's inputs for a call of the module."""
        return self._inputs.tensors(self._bind(args, kwargs))

    def tensors_of(self, inputs: Any) -> list[Any]:
        """The same for arguments in the form of `example_inputs`."""
        return self.flatten(*self._split(inputs))

    def result(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
        """What the module would return, on the device of its inputs."""
        gpus = [gpu for gpu in map(gpu_of, inputs) if gpu is not None]
        tensors = (to_torch(x).to(f"cuda:{gpus[0]}" if gpus else "cpu") for x in outputs)
        pairs = zip(tensors, self._is_complex, strict=True)
        return self._outputs.fill(
            [torch.view_as_complex(x) if is_pair else x for x, is_pair in pairs]
        )

    def _run(self, tensors: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        """The module's own outputs, and then its next state."""
        like = zip(tensors, self.examples, strict=True)
        moved = [to_torch(x).to(example, copy=True) for x, example in like]
        # TF32 is cuDNN's default, and would make the reference the less exact side.
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with evaluating(self._module), exact, preserved(self._module) as kept, kept:
            # An output may be a view of what is restored.
            return [x.clone() for x in self._flat([*moved, *state])]

    def reference(self, tensors: Sequence[Any]) -> list[Any]:
        """The module's own outputs in its first call."""
        return self._run(tensors, self._first_state)[: len(self._is_complex)]

    def with_state(self, tensors: Sequence[Any]) -> list[Any]:
        """A sample's inputs, and then the state that the samples before it have led to."""
        state = self._sampled_state
        if state:
            self._sampled_state = self._run(tensors, state)[len(self._is_complex) :]
        return [*tensors, *state]

    def trials(self, inputs: list[Report]) -> list[list[Any]]:
        """The examples, cut or repeated to the OPT, the least and the greatest shapes."""
        ends = {(*(tuple(x["shape"][end]) for x in inputs),): None for end in ("opt", "min", "max")}
        return [[*map(_resized, self.examples, shapes)] for shapes in ends]


def to_torch(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(value.astype(np.float32)).bfloat16()
    return torch.as_tensor(value)


def _resized(tensor: Any, shape: Sequence[int]) -> Any:
    """Repeating its own elements keeps token ids and masks valid."""
    rows = len(tensor) if tensor.dim() else 0
    for axis, size in enumerate(shape):
        if not tensor.shape[axis]:
            return tensor.new_zeros(shape)
        places = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        tensor = tensor.detach().index_select(axis, places)
    if tensor.is_floating_point() and tensor.dim() > 1:
        # Equal rows would hide a fault that mixes them up.
        return torch.cat([copy.roll(at, -1) for at, copy in enumerate(tensor.split(rows))])
    return tensor.detach().clone()
