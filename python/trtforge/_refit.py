"""Gives models, engines and their sessions other weights."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, TypeAlias

from trtforge import _native, _tensors
from trtforge._options import FilePath
from trtforge.errors import OptionError

Weights: TypeAlias = Mapping[str, Any] | FilePath
_Place: TypeAlias = tuple[list[str], list[_tensors.Packed]] | FilePath
Change: TypeAlias = tuple[_Place | None, list[tuple[_Place, float]]]
Refitted: TypeAlias = tuple[_native.Compiled, Callable[[], None]]
"""The model with the new weights, and what makes its owner use it."""


class _Part(Protocol):
    def _refitted(self, change: Change) -> Refitted: ...
    def _live_sessions(self) -> list[_native.Session]: ...


def _place(given: Any, noun: str) -> _Place:
    if isinstance(given, str | os.PathLike):
        return given
    if not isinstance(given, Mapping):
        raise OptionError(f"{noun} must be a path or tensors by name, not {type(given).__name__}")
    return [*given], [*map(_tensors.pack, given.values())]


class Refittable:
    """What models and engines share, with or without an encoder."""

    def _parts(self) -> Sequence[_Part]:
        raise NotImplementedError

    def refit(
        self,
        weights: Weights | None = None,
        *,
        lora: Weights | Sequence[Weights] | None = None,
        lora_scale: float | Sequence[float] = 1.0,
    ) -> None:
        """Takes other weights with no build, in all its sessions. It needs `refittable=True`.

        `weights` is a state dict, a safetensors file, or another model file of the same graph.
        Each `lora` is a state dict, a file or a folder of PEFT or diffusers. They take the place of
        earlier ones, so a call with none takes those out. After an error, the old weights stay.
        """
        loras = [] if lora is None else [*lora] if isinstance(lora, list | tuple) else [lora]
        scales = [*lora_scale] if isinstance(lora_scale, Sequence) else [lora_scale] * len(loras)
        if len(scales) != len(loras) or not all(isinstance(x, numbers.Real) for x in scales):
            raise OptionError("lora_scale must be one number, or one for each LoRA")
        change: Change = (
            None if weights is None else _place(weights, "weights"),
            [(_place(each, "a LoRA"), x) for each, x in zip(loras, scales, strict=True)],
        )
        parts = [(part, *part._refitted(change)) for part in self._parts()]
        with ExitStack() as undo:
            for part, compiled, _ in parts:
                for session in part._live_sessions():
                    undo.callback(session.refit, session.refit(compiled))
            undo.pop_all()
        for *_, adopt in parts:
            adopt()
