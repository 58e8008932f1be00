"""What the command line has PyTorch export: Hugging Face checkpoints, and `.pt2` files."""

import importlib.metadata
import json
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from trtforge import _native, _options, _sources
from trtforge._tensors import pack
from trtforge.errors import ConversionError, FileError, UnavailableError

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDS = (".onnx", ".pb", ".engine", ".plan", ".trt")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_OTHER_FILES = ("*config.json", "*.index.json", "tokenizer.*", "*.jinja", "vocab.*", "merges.txt")
# Longer contexts need no other export.
_CHECKED_CONTEXT = 32


def _is_checkpoint(place: Path) -> bool:
    if place.exists():
        has_weights = any(any(place.glob(pattern)) for pattern in _WEIGHTS)
        is_exported = any(place.glob("*model*.onnx"))
        return has_weights and (place / "config.json").is_file() and not is_exported
    # A path that is only mistyped is not sent to the hub.
    is_name = _NAME.fullmatch(str(place)) and place.suffix not in _FILE_ENDS
    return bool(is_name) and not place.parent.exists()


def find(place: Path) -> tuple[list[Path], str] | None:
    """The files and the packages that decide the export, if this is a checkpoint."""
    if not _is_checkpoint(place):
        return None
    try:
        versions = " ".join(
            map(importlib.metadata.version, ("torch", "transformers", "onnxscript"))
        )
    except importlib.metadata.PackageNotFoundError:
        kind = "is a checkpoint, so" if place.exists() else "is no file. As a checkpoint's name,"
        raise UnavailableError(f"{place} {kind} it needs `pip install trtforge[torch]`") from None
    if place.exists():
        return sorted({x for name in _WEIGHTS + _OTHER_FILES for x in place.glob(name)}), versions
    import huggingface_hub

    try:
        # The file's folder is named after the checkpoint's revision.
        config = Path(huggingface_hub.hf_hub_download(str(place), "config.json"))
    except (OSError, ValueError) as error:
        raise FileError(f"{place} is no file, and no checkpoint on the hub: {error}") from None
    return [config], f"{versions} {config.parent.name}"


def export(place: Path, folder: Path) -> None:
    print(f"Exporting {place} through PyTorch, which takes a minute or more.", file=sys.stderr)
    import torch
    import transformers

    from trtforge._decoders import Decoder

    options = {"trust_remote_code": False}
    try:
        if transformers.AutoConfig.from_pretrained(place, **options).is_encoder_decoder:
            raise ConversionError(f"{place} has an encoder, so it generates only from Python")
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(place, dtype=torch.float32, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, **options)
    except (OSError, ValueError) as error:
        raise FileError(f"transformers cannot load {place} as a language model: {error}") from None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        Decoder(model).export({}, {"batch": 1}, _CHECKED_CONTEXT, folder)
    for part in (tokenizer, model.config):
        part.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")


def export_program(file: Path, shapes: str, folder: Path) -> str:
    """Takes the driver's `ShapeOptions` for each profile, and returns its `Program`."""
    each = [
        {
            option: {named["name"]: _ends(named["value"]) for named in given}
            for option, given in profile.items()
        }
        for profile in json.loads(shapes)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exported, _ = _sources.export(file, None, {"profiles": each}, folder)  # type: ignore[typeddict-item]
    settings = json.loads(_options.settings(exported.options))
    # The examples are within the program's own ranges, and need not be within the user's.
    inputs = None if any(any(profile.values()) for profile in each) else folder / "inputs"
    if inputs:
        names = [*exported.arguments.layout.names, *settings["state"].values()]
        _native.write_sample(inputs, names, [*map(pack, exported.with_state(exported.examples))])
    model = exported.path.rename(folder / file.with_suffix(".onnx").name)
    return _options.to_json({**settings, "model": model, "inputs": inputs})


def _ends(given: _options.Report) -> list[Any]:
    return [given[end] for end in ("min", "opt", "max", "step") if end in given]
