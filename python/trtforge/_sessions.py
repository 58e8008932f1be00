"""Running a model or an engine."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

from trtforge import _native, _tensors
from trtforge._devices import framework_of
from trtforge._options import FilePath, device_setting, gpu_number, to_json
from trtforge._refit import Change, Refittable, Refitted
from trtforge._tensors import Tensors
from trtforge.errors import InputError, OptionError


def _whole_numbers(values: Iterable[int], noun: str) -> list[int]:
    numbers = [*map(int, values)]
    if beyond := [number for number in numbers if not 0 <= number < 1 << 31]:
        raise InputError(f"{beyond[0]} cannot be {noun}")
    return numbers


class Session:
    """A model that is ready to run on one device. Calls from several threads take turns."""

    def __init__(self, native: _native.Session, gpu: int | None) -> None:
        self._native, self._gpu = native, gpu
        self.input_names = native.input_names
        self.output_names = native.output_names

    def run(self, inputs: Tensors, *, stream: Any = None) -> dict[str, Any]:
        """Returns the outputs by name, in the model's order.

        `inputs` is a mapping by name, a tuple in the model's order, or one tensor. With none of
        them on a GPU, the outputs are NumPy arrays. Otherwise they stay on the GPU, as PyTorch's
        or CuPy's tensors if an input is one, and else as `DeviceTensor`s. The work then follows
        what is queued on `stream`, which is by default that framework's current one.
        """
        tensors = _tensors.in_order(inputs, self.input_names)
        if isinstance(inputs, Mapping) and (extra := [*inputs.keys() - {*self.input_names}]):
            raise InputError(f"the model has no input `{extra[0]}`")
        on_gpu = [tensor for tensor in tensors if _tensors.gpu_of(tensor) is not None]
        if on_gpu and self._gpu is not None:
            outputs = self._run_on_gpu(tensors, self._gpu, stream)
        else:
            outputs = [*map(_tensors.unpack, self._native.run([*map(_tensors.pack, tensors)]))]
        return dict(zip(self.output_names, outputs, strict=True))

    def _run_on_gpu(self, tensors: list[Any], gpu: int, stream: Any) -> list[Any]:
        places = [*map(_tensors.gpu_of, tensors)]
        for name, place in zip(self.input_names, places, strict=True):
            if place not in (None, gpu):
                raise InputError(f"`{name}` is on GPU {place}, and the engine runs on GPU {gpu}")
        framework, outputs = framework_of(tensors, gpu, stream), {}
        operands = [
            _tensors.pack(x) if place is None else framework.capsule(x)
            for x, place in zip(tensors, places, strict=True)
        ]

        def allocate(index: int, dtype: str, shape: list[int]) -> int:
            outputs[index], address = framework.empty(dtype, shape)
            return address

        self._native.run_into(operands, gpu, framework.stream, allocate)
        return [outputs[index] for index in range(len(self.output_names))]

    def reset(self) -> None:
        """Gives the state its first value, and empties the caches."""
        self._native.reset()

    def reorder(self, sources: Iterable[int]) -> None:
        """Gives sequence `i` of the batch the caches of sequence `sources[i]`."""
        self._native.reorder(_whole_numbers(sources, "a sequence's number"))

    def generate(
        self,
        prompt: Iterable[int],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        stop_tokens: Iterable[int] = (),
    ) -> list[int]:
        """Resets a text decoder, and returns the tokens that its engine chooses after a prompt."""
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        ends = {"max_new_tokens": max_new_tokens, "stop_tokens": [*stop_tokens]}
        return self._native.generate(_whole_numbers(prompt, "a token"), to_json(settings | ends))

    def save_runtime_cache(self) -> None:
        """Writes the kernels that TensorRT-RTX has compiled so far to the session's cache file."""
        self._native.save_runtime_cache()


class Runnable(Refittable):
    """What `CompiledModel` and `Engine` share."""

    _native: _native.Compiled | _native.Artifact

    def __init__(self, device: str) -> None:
        self._default_device = device
        self._sessions: dict[int | None, Session] = {}
        self._all_sessions: WeakSet[Session] = WeakSet()

    def _parts(self) -> Sequence["Runnable"]:
        return [self]

    def _live_sessions(self) -> list[Any]:
        return [session._native for session in self._all_sessions]

    def _refitted(self, change: Change) -> Refitted:
        raise NotImplementedError

    def session(
        self,
        device: object = None,
        *,
        cuda_graph: bool = False,
        runtime_cache: FilePath | None = None,
    ) -> Session:
        """Makes a session of its own on `cpu`, `gpu` or `gpu:N`.

        With `cuda_graph`, repeated runs are launched as one graph. `runtime_cache` is a file for
        the kernels that TensorRT-RTX compiles on the GPU.
        """
        device = device or self._default_device
        settings = {"cuda_graph": cuda_graph, "runtime_cache": runtime_cache}
        native = self._native.session(to_json({"device": device_setting(device), **settings}))
        self._all_sessions.add(session := Session(native, gpu_number(device)))
        return session

    def run(self, inputs: Tensors, *, device: object = None, stream: Any = None) -> dict[str, Any]:
        """`Session.run`, on a session that is kept for the next call.

        By default the device is the GPU that an input is on. Failing that, a `CompiledModel` is
        evaluated on the CPU, and an `Engine` runs on the first GPU.
        """
        if device is None:
            given = inputs.values() if isinstance(inputs, Mapping) else inputs
            given = given if isinstance(inputs, Mapping | tuple | list) else [inputs]
            gpus = (f"gpu:{gpu}" for gpu in map(_tensors.gpu_of, given) if gpu is not None)
            device = next(gpus, self._default_device)
        return self.kept_session(device).run(inputs, stream=stream)

    def kept_session(self, device: object) -> Session:
        """The session that `run` uses there. Asking for it early builds and loads the engine."""
        if (number := gpu_number(device)) not in self._sessions:
            self._sessions[number] = self.session(device)
        return self._sessions[number]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`run` on inputs in order or by name. It returns one output, or a tuple."""
        if args and kwargs:
            raise OptionError("give the inputs either in order or by name")
        outputs = tuple(self.run(args or kwargs).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def reset(self) -> None:
        """Resets the sessions that `run` keeps. Each device has state of its own."""
        for session in self._sessions.values():
            session.reset()
