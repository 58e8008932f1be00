"""What a call changes in a PyTorch module. A tensor can become state; the module stays as it is."""

import copy
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trtforge.errors import ConversionError

_PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_MEMBERS = ("_buffers", "_modules", "_parameters")


def _refusal(name: str) -> ConversionError:
    return ConversionError(
        f"the module changes `{name}` when it is called, and only a buffer that keeps its shape "
        "and shares no memory can be state; make it that, or an input and an output or, if it is "
        "only a cache, call the module once before"
    )


def _storage_key(tensor: Any) -> int | None:
    is_plain = torch.is_tensor(tensor) and tensor.layout == torch.strided
    return int(tensor.untyped_storage()._cdata) if is_plain else None


def _storage_keys(nest: Any) -> set[int | None]:
    return {_storage_key(leaf) for leaf in pytree.tree_leaves(nest)} - {None}


def _is_same(before: Any, after: Any) -> bool:
    if isinstance(before, tuple) and type(before) is type(after):
        return len(before) == len(after) and all(map(_is_same, before, after))
    is_plain = isinstance(before, _PLAIN) and type(before) is type(after)
    return before is after or (is_plain and before == after)


def _derived_names(module: Any) -> set[str]:
    """The weights that `weight_norm`, `spectral_norm` and pruning compute anew for each call."""
    hooks = module._forward_pre_hooks.values()
    ours = (hook for hook in hooks if type(hook).__module__.startswith("torch.nn.utils."))
    return {getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in ours}


class State(TorchDispatchMode):  # type: ignore[misc]
    """All that a module holds. While this is active, a tensor is copied before it is written to."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, module: Any, inputs: Sequence[Any] = ()) -> None:
        super().__init__()
        self._from_inputs = {_storage_key(x) for x in inputs}
        self._namespaces: set[int] = set()
        self._containers: list[tuple[str, Any, Any]] = []
        self._tensors: list[tuple[str, Any, Any]] = []
        self._written: dict[int | None, tuple[Any, Any]] = {}
        self._derived: set[str] = set()
        self._holders: Counter[int] = Counter()
        seen, pending = set(), deque([("", module)])
        while pending:
            name, value = pending.popleft()
            self._holders[id(value)] += 1
            if id(value) not in seen and not isinstance(value, _PLAIN):
                seen.add(id(value))
                pending += self._keep(name, value)
        self._keys = {_storage_key(data) for _, _, data in self._tensors} - {None}

    def _keep(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Notes what a value is now, and returns what it holds."""
        if torch.nn.parameter.is_lazy(value):
            raise ConversionError(f"`{name}` has no values yet; call the module once before")
        if isinstance(value, torch.nn.Module):
            self._derived |= {_joined(name, key) for key in _derived_names(value)}
            self._namespaces |= {id(getattr(value, members)) for members in _MEMBERS}
        # The standard library's objects, such as loggers and queues, are shared with other code.
        is_foreign = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        if torch.is_tensor(value):
            self._tensors.append((name, value, value.data))
        elif isinstance(value, dict | list | set | deque | np.ndarray):
            kept = dict(value) if isinstance(value, dict) else copy.copy(value)
            self._containers.append((name, value, kept))
        elif hasattr(value, "__dict__") and (not is_foreign or isinstance(value, SimpleNamespace)):
            self._namespaces.add(id(vars(value)))
            return [] if isinstance(value, type) else [(name, vars(value))]
        if isinstance(value, dict):
            return [(_joined(name, key), item) for key, item in value.items()]
        is_sequence = isinstance(value, list | tuple | deque)
        return [(f"{name}[{at}]", item) for at, item in enumerate(value)] if is_sequence else []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else []
        given = {**{p.name: x for p, x in zip(parameters, args, strict=False)}, **(kwargs or {})}
        for parameter in parameters:
            # The schemas of batch normalization do not say that it writes.
            is_statistic = parameter.name.startswith("running_") and given.get("training")
            if is_statistic or (parameter.alias_info and parameter.alias_info.is_write):
                for tensor in pytree.tree_leaves(given.get(parameter.name)):
                    if (key := _storage_key(tensor)) in self._keys and key not in self._written:
                        storage = tensor.untyped_storage()
                        self._written[key] = storage, storage.clone()
        result = func(*args, **(kwargs or {}))
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if is_random or self._from_inputs & _storage_keys((args, kwargs)):
            self._from_inputs |= _storage_keys(result)
        else:
            # A new tensor may have the address of one that is gone.
            self._from_inputs -= _storage_keys(result)
        return result

    def _is_memo(self, container: Any, kept: Any, key: object) -> bool:
        """Whether an entry is new in a plain dict, and is a tensor that no input has gone into."""
        storage = _storage_key(container.get(key))
        is_new = key not in kept and id(container) not in self._namespaces
        return is_new and storage is not None and storage not in self._from_inputs

    def changes(self) -> Iterator[tuple[str, bool]]:
        """The name of each thing that was assigned or written to, and whether it is a memo."""
        for name, tensor, data in self._tensors:
            key = _storage_key(data)
            if key in self._written or _storage_key(tensor) != key:
                yield name, False
        for name, container, kept in self._containers:
            if isinstance(container, dict):
                for entry in [*kept, *(entry for entry in container if entry not in kept)]:
                    is_same = _is_same(kept.get(entry), container.get(entry))
                    if not is_same and _joined(name, entry) not in self._derived:
                        yield _joined(name, entry), self._is_memo(container, kept, entry)
            elif _differs(container, kept):
                yield name, False

    def can_carry(self, module: Any, name: str) -> bool:
        """Whether this is a module's own tensor, alone in its memory, and still of its type."""
        held = ((tensor, data) for other, tensor, data in self._tensors if other == name)
        tensor, before = next(held, (None, None))
        try:
            after = getattr(*_place(module, name))
        except AttributeError:
            return False
        sharing = [x for _, _, x in self._tensors if _storage_key(x) == _storage_key(before)]
        return (
            before is not None
            and len(sharing) == self._holders[id(tensor)] == 1
            and type(after) is torch.Tensor
            and (after.shape, after.dtype) == (before.shape, before.dtype)
            and not after.is_complex()
        )

    def restore(self) -> None:
        for storage, kept in self._written.values():
            if storage.size() != kept.size():
                storage.resize_(kept.size())
            storage.copy_(kept)
        for _, tensor, data in self._tensors:
            if _storage_key(tensor) != _storage_key(data) or tensor.shape != data.shape:
                tensor.data = data
        for _, container, kept in self._containers:
            if not _differs(container, kept):
                continue
            if isinstance(container, np.ndarray):
                container[...] = kept
            else:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(kept)


def _place(module: Any, name: str) -> tuple[Any, str]:
    owner, _, attribute = name.rpartition(".")
    return module.get_submodule(owner), attribute


def values_of(module: Any, names: Sequence[str]) -> list[Any]:
    return [getattr(*_place(module, name)) for name in names]


class _TracedData(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A write through `.data` crashes PyTorch's exporter, and one through a view is traced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:
            return args[0].detach()
        if func == torch.Tensor.data.__set__:
            return args[0].copy_(args[1])
        return func(*args, **(kwargs or {}))


@contextmanager
def holding(module: Any, names: Sequence[str], values: Sequence[Any]) -> Iterator[None]:
    """The module has copies of these values as its state meanwhile."""
    kept = values_of(module, names)
    try:
        for name, value in zip(names, values, strict=True):
            setattr(*_place(module, name), value.clone())
        with _TracedData() if names else nullcontext():
            yield
    finally:
        for name, value in zip(names, kept, strict=True):
            setattr(*_place(module, name), value)


def _joined(name: str, key: object) -> str:
    return name if key in _MEMBERS else f"{name}.{key}".removeprefix(".")


def _differs(container: Any, kept: Any) -> bool:
    if isinstance(container, np.ndarray):
        return bool(container.tobytes() != kept.tobytes())
    if isinstance(container, set):
        return bool(container != kept)
    items = (x.items() if isinstance(x, dict) else x for x in (kept, container))
    return not _is_same(*map(tuple, items))


@contextmanager
def preserved(module: Any, inputs: Sequence[Any] = ()) -> Iterator[State]:
    """The module is as it was afterwards. Enter the result too, where real tensors are computed."""
    state = State(module, inputs)
    try:
        yield state
    finally:
        state.restore()


def first_call(
    module: Any, call: Callable[[list[Any]], Any], examples: Sequence[Any]
) -> tuple[Any, list[str]]:
    """A call's result, and the names of the tensors that it changes.

    Apart from those, it may only add memos that change no later call.
    """
    inputs = [x.clone() for x in examples]
    with preserved(module, inputs) as state:
        with state, same_noise():
            result = call(inputs)
        changes = dict(state.changes())
        carried = [name for name, is_memo in changes.items() if not is_memo]
        if refused := next((name for name in carried if not state.can_carry(module, name)), None):
            raise _refusal(refused)
        if carried and len(carried) < len(changes):
            raise _refusal(next(name for name, is_memo in changes.items() if is_memo))
        if changes and not carried:
            with preserved(module) as filled, filled, same_noise():
                again = call([x.clone() for x in examples])
                if any(filled.changes()) or not _is_same_result(result, again):
                    raise _refusal(next(iter(changes)))
    return result, carried


def _is_same_result(first: Any, second: Any) -> bool:
    before, after = ([*filter(torch.is_tensor, pytree.tree_leaves(x))] for x in (first, second))
    pairs = zip(before, after, strict=False)
    return len(before) == len(after) and all(
        a.shape == b.shape and torch.allclose(a, b, equal_nan=True) for a, b in pairs
    )


@contextmanager
def same_noise() -> Iterator[None]:
    """Random numbers start from the same state afterwards."""
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        yield
