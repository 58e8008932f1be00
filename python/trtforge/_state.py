"""What a call changes in a PyTorch module. An engine keeps no state, and the caller's must stay."""

import copy
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trtforge.errors import ConversionError

_PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_MEMBERS = ("_buffers", "_modules", "_parameters")


def refusal(name: str) -> ConversionError:
    return ConversionError(
        f"the module changes `{name}` when it is called, and an engine keeps no state; make that "
        "an input and an output or, if it is only a cache, call the module once before"
    )


def _storage_key(tensor: Any) -> int | None:
    is_plain = torch.is_tensor(tensor) and tensor.layout == torch.strided
    return int(tensor.untyped_storage()._cdata) if is_plain else None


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

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._containers: list[tuple[str, Any, Any]] = []
        self._tensors: list[tuple[str, Any, Any]] = []
        self._written: dict[int | None, tuple[Any, Any]] = {}
        self._derived: set[str] = set()
        seen, pending = set(), deque([("", module)])
        while pending:
            name, value = pending.popleft()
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
        # The standard library's objects, such as loggers and queues, are shared with other code.
        is_foreign = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        if torch.is_tensor(value):
            self._tensors.append((name, value, value.data))
        elif isinstance(value, dict | list | set | deque | np.ndarray):
            kept = dict(value) if isinstance(value, dict) else copy.copy(value)
            self._containers.append((name, value, kept))
        elif hasattr(value, "__dict__") and (not is_foreign or isinstance(value, SimpleNamespace)):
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
        return func(*args, **(kwargs or {}))

    def changes(self) -> Iterator[str]:
        """The names of what was assigned or written to."""
        for name, tensor, data in self._tensors:
            key = _storage_key(data)
            if key in self._written or _storage_key(tensor) != key:
                yield name
        for name, container, kept in self._containers:
            if isinstance(container, dict):
                keys = [*kept, *(key for key in container if key not in kept)]
                changed = (k for k in keys if not _is_same(kept.get(k), container.get(k)))
                yield from (n for k in changed if (n := _joined(name, k)) not in self._derived)
            elif _differs(container, kept):
                yield name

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
def preserved(module: Any) -> Iterator[State]:
    """The module is as it was afterwards. Enter the result too, where real tensors are computed."""
    state = State(module)
    try:
        yield state
    finally:
        state.restore()
