"""A model from whatever holds it, with its settings and its samples."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtforge import _native, _options, _tensors
from trtforge._options import FilePath, Options
from trtforge.errors import InputError, OptionError, UnavailableError

if TYPE_CHECKING:
    from trtforge._torch import ExportedModule


def is_program_file(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".pt2"


def _is_from_pytorch(model: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram))


def export(
    model: Any, example_inputs: Any, options: Options, folder: Path
) -> "tuple[ExportedModule, Any]":
    """Exports a module, a program or its file. Also returns the example inputs that it used."""
    try:
        from trtforge import _programs, _torch
    except ImportError as error:
        raise UnavailableError(
            f"{error}; a .pt2 file needs `pip install trtforge[torch]`"
        ) from None
    if {"context", "state"} & {*options}:
        raise OptionError(
            "a module's changing buffers become its state, and `compile` takes context= "
            "for a model of transformers that generates; otherwise both are for model files"
        )
    model, check = _programs.load(model) if is_program_file(model) else model, None
    if isinstance(model, sys.modules["torch"].export.ExportedProgram):
        program = _programs.Program(model, example_inputs, options)
        model, example_inputs = program.module, program.example_inputs
        options, check = program.options, program.check
    exported = _torch.ExportedModule(model, example_inputs, options, folder, check=check)
    return exported, example_inputs


class Source:
    """Owns the temporary files of an exported module and of samples, for the driver to read."""

    def __init__(self, model: Any, example_inputs: Any, options: Options) -> None:
        self._scratch: _native.ScratchFolder | None = None
        self.is_refitted = False
        self.module: ExportedModule | None = None
        self.name = Path(model).stem if isinstance(model, str | os.PathLike) else "model"
        options = _options.reusable(options)
        # A wrong option is reported before a long export.
        _options.settings(options)
        self.example_inputs = example_inputs
        if is_program_file(model) or _is_from_pytorch(model):
            self.module, self.example_inputs = export(model, example_inputs, options, self.folder)
            model, options = self.module.path, self.module.options
            example_inputs = self.module.examples
        elif "dynamic_axes" in options:
            raise OptionError("dynamic_axes is for PyTorch modules; a model file names its own")
        self.contents = _contents(model)
        self.native = _native.Model(self.contents, _options.settings(options))
        shaped = [name for p in _options.profiles(options) for name in (*p["shapes"], *p["values"])]
        named = list(example_inputs) if isinstance(example_inputs, Mapping) else []
        self.input_names = self.native.take_inputs([*shaped, *named], _options.settings(options))
        self._state_names = [*options.get("state", {}).values()]
        self.examples = None if example_inputs is None else self.pack(example_inputs)
        self.settings = _options.settings(options, self._samples(options.get("calibrate")))

    @property
    def folder(self) -> Path:
        """A temporary one, which goes when this object does."""
        if self._scratch is None:
            self._scratch = _native.ScratchFolder(tempfile.gettempdir())
        return self._scratch.path()

    def pack(self, inputs: Any) -> list[_tensors.Packed]:
        return [*map(_tensors.pack, _tensors.in_order(inputs, self.input_names))]

    def write_inputs(self, folder: Path, inputs: Any) -> None:
        """`inputs` are the model's tensors, or a module's arguments."""
        names = [*self.input_names, *self._state_names]
        tensors = self.module.with_state(self.module.tensors_of(inputs)) if self.module else inputs
        _native.write_sample(
            folder, names, [*map(_tensors.pack, _tensors.in_order(tensors, names))]
        )

    def _samples(self, samples: Any) -> FilePath | None:
        """Calibration reads samples several times, and a generator gives them only once."""
        if samples is None or isinstance(samples, str | os.PathLike):
            return samples
        is_one_batch = isinstance(samples, Mapping) or hasattr(samples, "__dlpack__")
        folder = self.folder / "samples"
        for number, sample in enumerate([samples] if is_one_batch else samples):
            try:
                self.write_inputs(folder / f"{number:08}", sample)
            except InputError as error:
                raise InputError(f"calibration sample {number}: {error}") from None
        if not folder.exists():
            raise InputError("calibrate= has no samples; an iterator may have been used up")
        return folder


def _contents(model: Any) -> bytes | FilePath:
    if isinstance(model, str | os.PathLike):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if hasattr(model, "SerializeToString"):
        return bytes(model.SerializeToString())
    kinds = "a path, bytes, an onnx.ModelProto, a torch.nn.Module or an ExportedProgram"
    raise OptionError(f"a model is {kinds}, not {type(model).__name__}")
