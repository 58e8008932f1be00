"""A compiled model and its engine as PyTorch modules, to take the original's place."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from trtforge import _native
from trtforge._models import CompiledModel, Engine
from trtforge._sessions import Runnable
from trtforge._sources import Source
from trtforge._torch import ExportedModule
from trtforge.errors import ConversionError


class _DropIn(torch.nn.Module):  # type: ignore[misc]
    """What it lacks, such as `config`, is the original's. It has none of its weights."""

    def _stand_for(self, exported: ExportedModule, model: Runnable) -> None:
        original = exported.module
        tensors = [*original.parameters(), *original.buffers(), *exported.examples]
        first = next((x for x in tensors if x.is_floating_point()), torch.empty(0))
        # `to` moves it, and pipelines look for the device in the first parameter.
        self.place = torch.nn.Parameter(first.new_empty(0), requires_grad=False)
        self._exported, self._own_dtype, self.training = exported, first.dtype, False

        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_exporting():
                if self._is_refitted:
                    raise ConversionError("a refitted module cannot be exported as part of another")
                return original(*args, **kwargs)
            return torch.compiler.disable(self._run)(model, args, kwargs)

        # Pipelines read it to choose what they pass.
        forward.__signature__ = exported.arguments.signature  # type: ignore[attr-defined]
        self.forward = forward

    def _run(self, model: Runnable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def cast(before: Any, after: Any, nest: Any) -> Any:
            """After `half` or `to`, the module's own type is the new one outside."""
            if before == after:
                return nest
            return pytree.tree_map_only(
                torch.Tensor, lambda x: x.to(after) if x.dtype == before else x, nest
            )

        args, kwargs = cast(self.dtype, self._own_dtype, (args, kwargs))
        return cast(self._own_dtype, self.dtype, self._exported.run_on(model, args, kwargs))

    @property
    def dtype(self) -> Any:
        return self.place.dtype

    @property
    def device(self) -> Any:
        return self.place.device

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Private names are other libraries' marks on the original, such as its hooks.
            if name.startswith("_") or "_exported" not in vars(self):
                raise
            return getattr(self._exported.module, name)

    def extra_repr(self) -> str:
        return type(self._exported.module).__name__


class EngineModule(_DropIn, Engine):
    """The engine of a module. It takes and returns what that does, and runs on a GPU."""

    def __init__(self, native: _native.Artifact, exported: ExportedModule) -> None:
        _DropIn.__init__(self)
        Engine.__init__(self, native)
        self._stand_for(exported, self)


class CompiledModule(_DropIn, CompiledModel):
    """A converted module. It takes and returns what that does, on the device of its inputs."""

    def __init__(self, source: Source, exported: ExportedModule) -> None:
        _DropIn.__init__(self)
        CompiledModel.__init__(self, source)
        self._stand_for(exported, self)

    def build(self) -> EngineModule:
        """Builds the engine in a child process, or takes it from the cache. That needs no GPU."""
        engine = EngineModule(self._native.build(), self._exported)
        engine._is_refitted = self._is_refitted
        return engine
