"""A model of transformers that generates: a decoder, and the encoder before it if there is one."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from trtforge import _native, _options, _tensors
from trtforge._models import CompiledModel, Engine, compiled
from trtforge._options import Options, Report
from trtforge._refit import Refittable
from trtforge._sources import Source
from trtforge.errors import OptionError

if TYPE_CHECKING:
    from trtforge._generation import Steps

Part = TypeVar("Part", CompiledModel, Engine)

# An encoder's sample has no text for the decoder, so the model itself generates this much.
_SAMPLE_TOKENS = 32


class Generative(Refittable, Generic[Part]):
    """What `GenerativeModel` and `GenerativeEngine` share."""

    def __init__(self, model: Any, decoder: Part, encoder: Part | None, device: str) -> None:
        self.decoder: Part = decoder
        """One step, whose session keeps the caches."""
        self.encoder: Part | None = encoder
        """It also gives the keys and the values that the decoder attends to."""
        self.config = model.config
        self._model, self._default_device = model, device
        self._steps: dict[int | None, Steps] = {}

    def _parts(self) -> list[Part]:
        return [part for part in (self.encoder, self.decoder) if part]

    def _on(self, device: object, inputs: Iterable[Any]) -> Steps:
        import torch

        from trtforge._generation import Steps

        gpus = (f"gpu:{gpu}" for gpu in map(_tensors.gpu_of, inputs) if gpu is not None)
        device = device or next(gpus, self._default_device)
        if (gpu := _options.gpu_number(device)) not in self._steps:
            decoder = self.decoder.session(device, cuda_graph=True)
            encoder = self.encoder.session(device) if self.encoder else None
            place = f"cuda:{gpu}" if gpu is not None and torch.cuda.is_available() else "cpu"
            self._steps[gpu] = Steps(self._model, decoder, encoder, place)
        return self._steps[gpu]

    def generate(self, *args: Any, device: object = None, **kwargs: Any) -> Any:
        """Takes and returns what the model's own `generate` does. `device` is as for `run`."""
        steps = self._on(device, [*args, *kwargs.values()])
        return steps.model.generate(*args, **{**kwargs, "use_cache": True})

    def __call__(self, *args: Any, device: object = None, **kwargs: Any) -> Any:
        """The model's logits, and a cache to go on with. With a cache, only the last position's."""
        return self._on(device, [*args, *kwargs.values()]).model(*args, **kwargs)

    def reset(self) -> None:
        """Empties the caches. `generate` does so itself."""
        for steps in self._steps.values():
            steps.reset()


class GenerativeEngine(Generative[Engine]):
    """The engines of a `GenerativeModel`. They run on a GPU."""


class GenerativeModel(Generative[CompiledModel]):
    """A converted model of transformers. It generates on the CPU, or builds its engines."""

    def __init__(self, model: Any, example_inputs: Any, options: Options) -> None:
        from trtforge._decoders import Decoder, Encoder
        from trtforge._torch import evaluating

        options = _options.reusable(options)
        _options.settings(options)
        given: Report = dict(options)
        context, samples = given.pop("context"), given.pop("calibrate", None)
        dims = {"batch": 1, **given.pop("dims", {})}
        is_text_to_text = model.config.is_encoder_decoder and model.main_input_name == "input_ids"
        if is_text_to_text:
            dims.setdefault("source", (1, context, context))
        known = {"batch", "source"} if is_text_to_text else {"batch"}
        if {*dims} - known or {"shapes", "profiles", "dynamic_axes", "values", "state"} & {*given}:
            raise OptionError(
                f"this model's only ranges are dims= for {' and '.join(sorted(known))}"
            )
        self._scratch = _native.ScratchFolder(tempfile.gettempdir())
        folder, step, encoder, encoded = self._scratch.path(), Decoder(model), None, {}
        is_file = isinstance(samples, str | os.PathLike)
        if is_file and model.config.is_encoder_decoder:
            raise OptionError("with an encoder, calibrate= takes what `generate` does, in a list")
        rows = None if samples is None or is_file else [*_rows(samples)]

        if model.config.is_encoder_decoder:
            first = Encoder(model)
            examples = first.examples(example_inputs)
            axes = {name: dict(enumerate(sorted(known))) for name in examples}
            sources = rows and [first.arguments(row) for row in rows]
            own = {**given, "dims": dims, "dynamic_axes": axes, "calibrate": sources}
            encoder = compiled(Source(first, examples, cast(Options, own)))
            with evaluating(first):
                encoded = first.for_decoder(examples)
        if is_file:
            from transformers import AutoTokenizer

            AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained(folder)
        path = step.export(encoded, dims, context, folder)
        varying = {
            name: ends
            for name, ends in dims.items()
            if not isinstance(ends, int) and ends[0] < ends[2]
        }
        samples = samples if rows is None else (step.sample(row, _SAMPLE_TOKENS) for row in rows)
        own = {**given, "context": context, "dims": varying, "calibrate": samples}
        super().__init__(
            model, CompiledModel(Source(path, None, cast(Options, own))), encoder, "cpu"
        )

    def build(self) -> GenerativeEngine:
        """Builds the engines, or takes them from the cache. That needs no GPU."""
        encoder = self.encoder.build() if self.encoder else None
        return GenerativeEngine(self._model, self.decoder.build(), encoder, "gpu")

    def verify(self, *, device: object = "cpu", tolerance: float | None = None) -> list[Report]:
        """Compares the encoder with the module's, and several steps with those of its export."""
        return [part.verify(device=device, tolerance=tolerance) for part in self._parts()]


def _rows(samples: Any) -> Iterator[Report]:
    """Each sequence of a tokenizer's or a processor's results, without its padding."""
    for batch in [samples] if isinstance(samples, Mapping) else samples:
        if not isinstance(batch, Mapping):
            raise OptionError(
                "calibrate= takes a text file, or dicts of tensors as `generate` does"
            )
        for at in range(len(next(iter(batch.values())))):
            row = {name: tensor[at : at + 1] for name, tensor in batch.items()}
            if {"input_ids", "attention_mask"} <= {*row}:
                kept = row["attention_mask"][0].bool()
                row |= {name: row[name][:, kept] for name in ("input_ids", "attention_mask")}
            yield row
