"""Hugging Face checkpoints for the command line, which takes their exports as a decoder's folder."""

import importlib.util
import re
import sys
import tempfile
import warnings
from pathlib import Path

from trtforge import _native
from trtforge.errors import ConversionError, FileError, UnavailableError

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDS = (".onnx", ".pb", ".engine", ".plan", ".trt")
# Longer contexts need no other export.
_CHECKED_CONTEXT = 32


def _is_checkpoint(place: Path) -> bool:
    if place.exists():
        weights = [*place.glob("*.safetensors"), *place.glob("pytorch_model*.bin")]
        return bool(weights) and (place / "config.json").is_file() and not [*place.glob("*.onnx")]
    # A path that is only mistyped is not sent to the hub.
    is_name = _NAME.fullmatch(str(place)) and place.suffix not in _FILE_ENDS
    return bool(is_name) and not place.parent.exists()


class Exporter:
    """Owns the folder of the export, which goes when this does."""

    def __call__(self, place: Path) -> Path | None:
        if not _is_checkpoint(place):
            return None
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise UnavailableError(f"{place} is a checkpoint, which needs `pip install trtforge[torch]`")
        print(f"Exporting {place} through PyTorch.", file=sys.stderr)
        import torch
        import transformers

        from trtforge._decoders import Decoder

        transformers.logging.disable_progress_bar()
        try:
            options = {"trust_remote_code": False}
            model = transformers.AutoModelForCausalLM.from_pretrained(place, dtype=torch.float32, **options)
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, **options)
        except (OSError, ValueError) as error:
            raise FileError(f"transformers cannot load {place} as a language model: {error}") from None
        if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
            raise ConversionError(f"{place} has an encoder, so it generates only from Python")
        self._scratch = _native.ScratchFolder(tempfile.gettempdir())
        folder = self._scratch.path()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            Decoder(model).export({}, {"batch": 1}, _CHECKED_CONTEXT, folder)
        for part in (tokenizer, model.config):
            part.save_pretrained(folder)
        model.generation_config.to_json_file(folder / "generation_config.json")
        return folder
