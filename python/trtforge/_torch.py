"""A PyTorch module as an ONNX model, through PyTorch's own exporter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree as pytree

from trtforge import _exporter
from trtforge._layouts import Arguments, Layout, as_real, split
from trtforge._options import Options, Profile, Report, profiles
from trtforge._sessions import Runnable
from trtforge._state import first_call, holding, preserved, same_noise, values_of
from trtforge._tensors import gpu_of
from trtforge._traces import Axes, Ranges, Sums, Trace, nearest, span
from trtforge.errors import ConversionError, Error, FileError, InputError, OptionError


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Dropout is off meanwhile, and batch statistics stay as they are."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        # The module of an exported program refuses, since its mode is fixed.
        with suppress(NotImplementedError):
            module.eval()
        for part, _ in modes:
            part.training = False
        with torch.no_grad():
            yield
    finally:
        for part, is_training in modes:
            part.training = is_training


@contextmanager
def _own_failure(inputs: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise InputError(f"the module fails on {inputs}: {_exporter.cause_of(error)}") from error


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
        return tuple(as_real(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))


class ExportedModule:
    """Exports a module, and translates between its arguments and the ONNX model's tensors."""

    def __init__(
        self,
        module: Any,
        example_inputs: Any,
        options: Options,
        folder: Path,
        sums: Sums | None = None,
        check: Callable[[list[Ranges]], None] | None = None,
    ) -> None:
        if example_inputs is None:
            raise OptionError("a PyTorch module needs example_inputs: a tuple of its arguments")
        self.module, self.arguments = module, Arguments(module, example_inputs)
        self.examples, self._names = self.arguments.examples, self.arguments.layout.names
        with evaluating(module), _own_failure("its example inputs"):
            result, state = first_call(module, partial(self.arguments.call, module), self.examples)
        self._flat = _Flat(module, self.arguments.call, state)
        self._flat.training = False
        self._first_state = [x.detach().clone() for x in values_of(module, state)]
        self._sampled_state = self._first_state
        self._state = {f"next.{name}": f"self.{name}" for name in state}
        self._outputs = Layout(result)
        self._other_outputs: dict[object, Layout] = {}
        for place, leaf in self._outputs.constants().items():
            if leaf is not None:
                raise ConversionError(
                    f"the module's output `{place or 'result'}` is a {type(leaf).__name__}; "
                    "have it return tensors only"
                )

        axes = self._axis_names(options)
        ranges = [self._ranges(profile, axes) for profile in profiles(options)]
        if check:
            check(ranges)
        self.path = folder / "model.onnx"
        self._export(ranges, axes, sums or {})
        each = [
            Profile(shapes={name: [*ends.values()] for name, ends in shapes.items()}, values=values)
            for shapes, profile in zip(ranges, profiles(options), strict=True)
            for values in [{name: [*ends.values()] for name, ends in profile["values"].items()}]
        ]
        self.options: Options = {**options, "dims": {}, "shapes": {}, "profiles": each}
        self.options["state"] = self._state

    def _axis_names(self, options: Options) -> Axes:
        """Unless `dynamic_axes` says otherwise, `batch` is the first axis of every input."""
        inputs = zip(self._names, self.examples, self.arguments.layout.dtypes, strict=True)
        ranks = {name: x.dim() - dtype.is_complex for name, x, dtype in inputs}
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
        def ends(name: str, example: Any, dtype: Any) -> dict[str, list[int]]:
            shape = example.shape[: example.dim() - dtype.is_complex]
            given = profile["shapes"].get(name)
            if given and any(len(sizes) != len(shape) for sizes in given.values()):
                raise OptionError(f"shapes[{name!r}] needs the {len(shape)} axes of its example")
            fixed = [{"min": size, "opt": size, "max": size} for size in example.shape]
            for at in range(len(shape)):
                if given:
                    fixed[at] = {end: sizes[at] for end, sizes in given.items()}
                elif at in axes.get(name, {}):
                    fixed[at] = profile["dims"][axes[name][at]]
                if fixed[at]["min"] > fixed[at]["max"]:
                    raise OptionError(f"axis {at} of `{name}` needs MIN <= OPT <= MAX")
            return {
                end: [dim.get(end, 1) for dim in fixed] for end in ("min", "opt", "max", "step")
            }

        each = map(ends, self._names, self.examples, self.arguments.layout.dtypes)
        return dict(zip(self._names, each, strict=True))

    def _export(self, ranges: list[Ranges], axes: Axes, sums: Sums) -> None:
        traced, dynamic = [], []
        for name, example in zip(self._names, self.examples, strict=True):
            spans = [[span(each[name], at) for each in ranges] for at in range(example.dim())]
            traced.append(_resized(example, [*map(_size_to_trace, example.shape, spans)]))
            varying = [at for at, each in enumerate(spans) if len(each[0]) > 1 or len({*each}) > 1]
            dynamic.append(
                {at: axes.get(name, {}).get(at, torch.export.Dim.DYNAMIC) for at in varying}
            )
        outputs = [n if n[:1].isalpha() else f"output_{n}".rstrip("_") for n in self._outputs.names]
        outputs = [f"output_{name}" if name in self._names else name for name in outputs]
        with evaluating(self.module), preserved(self.module):
            program = _exporter.export(
                self._flat,
                [*traced, *self._first_state],
                input_names=[*self._names, *self._state.values()],
                output_names=[*outputs, *self._state],
                dynamic_shapes=(dynamic + [{}] * len(self._state),) if any(dynamic) else None,
            )
        self._check(Trace(program.exported_program, self._names, axes, sums), ranges)
        # It comes with `onnxscript`, whose absence has its own error above.
        import onnx_ir

        state_inputs = program.model.graph.inputs[len(traced) :]
        for value, first in zip(state_inputs, self._first_state, strict=True):
            # An input's default is the state's first value.
            value.const_value = onnx_ir.tensor(first.cpu(), name=value.name)
            program.model.graph.register_initializer(value)
        _exporter.record_names(program.model, self._flat, self.module)
        try:
            program.save(self.path, external_data=True)
        except OSError as error:
            raise FileError(f"cannot write the export to {self.path}: {error}") from error

    def _check(self, trace: Trace, ranges: list[Ranges]) -> None:
        """PyTorch's own operators branch on sizes too, harmlessly, so only results can tell."""
        trace.check_bounds(ranges)
        for shapes in trace.untraced_shapes(ranges):
            inputs = [*map(_resized, self.examples, shapes)]
            try:
                with same_noise():
                    expected = self._run(inputs, self._first_state)
            except InputError:
                # The module has no result for these shapes either.
                continue
            with same_noise():
                if not trace.gives([*inputs, *self._first_state], expected):
                    given = zip(self._names, shapes, strict=True)
                    raise ConversionError(
                        "the module branches on a size, and its export is wrong for "
                        f"{', '.join(f'`{name}` of {list(shape)}' for name, shape in given)}; "
                        "narrow the ranges or give them a step, give equal dimensions one name in "
                        "dynamic_axes=, or compute both sides with torch.where"
                    )

    as_real = staticmethod(as_real)

    def tensors_of(self, inputs: Any) -> list[Any]:
        """The model's inputs for arguments in the form of `example_inputs`."""
        return self.arguments.tensors(*split(inputs))[0]

    def run_on(self, model: Runnable, args: tuple[Any, ...], kwargs: Report) -> Any:
        """What the module would return for this call, on the device of its inputs."""
        inputs, changes = self.arguments.tensors(args, kwargs)
        gpus = [gpu for gpu in map(gpu_of, inputs) if gpu is not None]
        outputs = model.run(inputs).values()
        tensors = [to_torch(x).to(f"cuda:{gpus[0]}" if gpus else "cpu") for x in outputs]
        return self._outputs_for(changes).fill(tensors)

    def _outputs_for(self, changes: Report) -> Layout:
        """Only the module knows which class holds its tensors after such a change."""
        if (key := (*changes.items(),)) and key not in self._other_outputs:
            with self._undisturbed(), same_noise():
                layout = Layout(
                    self.arguments.call(self.module, self._like(self.examples), **changes)
                )
            if layout.dtypes != self._outputs.dtypes:
                raise InputError(f"the module returns other tensors with {changes}; compile it so")
            self._other_outputs[key] = layout
        return self._other_outputs.get(key, self._outputs)

    def _like(self, tensors: Sequence[Any]) -> list[Any]:
        pairs = zip(tensors, self.examples, strict=True)
        return [to_torch(x).to(example, copy=True) for x, example in pairs]

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        # TF32 is cuDNN's default, and would make the reference the less exact side.
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        failure = _own_failure("these inputs")
        with failure, evaluating(self.module), exact, preserved(self.module) as kept, kept:
            yield

    def _run(self, tensors: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        """The module's own outputs, and then its next state."""
        with self._undisturbed():
            # An output may be a view of what is restored.
            return [x.clone() for x in self._flat([*self._like(tensors), *state])]

    def reference(self, tensors: Sequence[Any]) -> list[Any]:
        """The module's own outputs in its first call."""
        return self._run(tensors, self._first_state)[: len(self._outputs.names)]

    def with_state(self, tensors: Sequence[Any]) -> list[Any]:
        """A sample's inputs, and then the state that the samples before it have led to."""
        state = self._sampled_state
        if state:
            self._sampled_state = self._run(tensors, state)[len(self._outputs.names) :]
        return [*tensors, *state]

    def trials(self, inputs: list[Report]) -> list[list[Any]]:
        """The examples, cut or repeated to the OPT, the least and the greatest shapes."""
        ends = {(*(tuple(x["shape"][end]) for x in inputs),): None for end in ("opt", "min", "max")}
        return [[*map(_resized, self.examples, shapes)] for shapes in ends]


def to_torch(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(value.astype(np.float32)).bfloat16()
    return torch.as_tensor(value)


def _size_to_trace(example: int, spans: list[range]) -> int:
    """The exporter takes a size of 0 or 1 for a constant."""
    sizes = (nearest(each, size) for each in spans for size in (example, 1 + each.step))
    return min(sizes, key=lambda size: (size < 2, abs(size - example)))


def _resized(tensor: Any, shape: Sequence[int]) -> Any:
    """Repeating its own elements keeps token ids and masks valid."""
    if [*tensor.shape] == [*shape]:
        # Its strides stay, which decide whether the module can view it.
        return tensor.detach().clone()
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
