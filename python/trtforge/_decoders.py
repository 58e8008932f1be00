"""A model of transformers as modules that take and give plain tensors, so that they export."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir
import torch
from transformers import DynamicCache, EncoderDecoderCache

from trtforge._exporter import Wrapper
from trtforge._options import Options, Report
from trtforge._torch import ExportedModule, evaluating
from trtforge.errors import ConversionError, OptionError

Pairs = list[tuple[Any, Any]]
"""The keys and the values of each layer."""

# The exporter takes a size of 0 or 1 for a constant, and equal sizes for one dimension.
_TRACED_TOKENS, _TRACED_PAST, _TRACED_SOURCE = 3, 4, 5
# The export is compared with the module at sizes up to this.
_LONGEST_CHECKED = 256
_OTHER_CACHE = (
    "the model does not run on a cache of keys and values alone; has it recurrent layers?"
)


def cache_of(pairs: Sequence[tuple[Any, Any]]) -> Any:
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(pairs):
        cache.update(keys, values, layer)
    return cache


def _pairs(cache: Any) -> Pairs:
    return [(layer.keys, layer.values) for layer in cache.layers]


def _parameters(module: Any) -> set[str]:
    return {*inspect.signature(module.forward).parameters}


def _with_cache(module: Any, cache: Any) -> Report:
    return {cache_argument(module): cache, "use_cache": True}


def cache_argument(module: Any) -> str:
    """Newer releases of transformers have a shorter name for it."""
    return "cache" if "cache" in _parameters(module) else "past_key_values"


def takes_positions(module: Any) -> bool:
    prefix = "decoder_" if module.config.is_encoder_decoder else ""
    return f"{prefix}position_ids" in _parameters(module)


@contextmanager
def _gathering_experts(model: Any) -> Iterator[None]:
    """Of transformers' ways to run a mixture of experts, only this one has no shapes from data."""
    configs = {id(x.config): x.config for x in model.modules() if hasattr(x, "config")}.values()
    own = [(config, getattr(config, "_experts_implementation", None)) for config in configs]
    try:
        for config in configs:
            config._experts_implementation = "batched_mm"
        yield
    finally:
        for config, implementation in own:
            config._experts_implementation = implementation


class Encoder(Wrapper):
    """Gives the encoder's states, and the keys and values that the decoder makes of them."""

    def forward(self, source: Any, attention_mask: Any = None) -> Report:
        mask = {} if attention_mask is None else {"attention_mask": attention_mask}
        states = self.model.get_encoder()(source, **mask).last_hidden_state
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        start = torch.zeros_like(states[:, :1, 0], dtype=torch.int64)
        self.model(
            encoder_outputs=(states,), decoder_input_ids=start, **_with_cache(self.model, cache)
        )
        return {"encoder_states": states, "cross": _pairs(cache.cross_attention_cache)}

    def arguments(self, given: Report) -> Report:
        """Its own, of those of `generate`."""
        source = given[self.model.main_input_name].to(self.model.device)
        if source.is_floating_point():
            return {"source": source}
        return {"source": source, "attention_mask": given.get("attention_mask", source * 0 + 1)}

    def for_decoder(self, arguments: Report) -> Report:
        """Runs it, and returns the decoder's arguments that follow."""
        mask = arguments.get("attention_mask")
        return self.forward(**arguments) | (
            {} if mask is None else {"encoder_attention_mask": mask}
        )

    def examples(self, given: Any) -> Report:
        """Its arguments. Those of `generate` tell the shape of what is no text."""
        config, name = self.model.config, self.model.main_input_name
        if name == "input_ids":
            ids = torch.ones(1, _TRACED_SOURCE, dtype=torch.int64, device=self.model.device)
            return {"source": ids, "attention_mask": ids.clone()}
        if given is not None:
            source = given[name] if hasattr(given, "keys") else given[0]
        elif hasattr(config, "num_mel_bins"):
            source = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
        else:
            raise OptionError(f"this model needs example_inputs: a dict with its `{name}`")
        return {"source": source[:1].to(self.model.device, self.model.dtype)}


class Decoder(Wrapper):
    """One step, with its caches as inputs and outputs."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._unread: set[str | None] = set()

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any,
        position_ids: Any = None,
        encoder_attention_mask: Any = None,
        encoder_states: Any = None,
        cross: Pairs | None = None,
        past: Pairs | None = None,
    ) -> Report:
        own = cache = cache_of(past or [])
        given = {"input_ids": input_ids, "attention_mask": attention_mask}
        given |= {} if position_ids is None else {"position_ids": position_ids}
        if cross is not None:
            given = {f"decoder_{name}": tensor for name, tensor in given.items()}
            given |= {
                "encoder_outputs": (encoder_states,),
                "attention_mask": encoder_attention_mask,
            }
            cache = EncoderDecoderCache(own, cache_of(cross))
        logits = self.model(**given, **_with_cache(self.model, cache)).logits
        return {"logits": logits, "present": _pairs(own)}

    def step_inputs(self, ids: Any, start: int = 0) -> Report:
        """The arguments for tokens that follow `start` others, with no padding."""
        end = start + ids.shape[1]
        inputs = {"input_ids": ids, "attention_mask": ids.new_ones(len(ids), end)}
        if takes_positions(self.model):
            inputs["position_ids"] = torch.arange(start, end).to(ids).expand_as(ids).contiguous()
        return inputs

    def sample(self, given: Report, tokens: int) -> Report:
        """The inputs of a first step, for the arguments of `generate` for one sequence."""
        if self.model.config.is_encoder_decoder:
            encoder = Encoder(self.model)
            with evaluating(encoder):
                inputs = self.step_inputs(self.model.generate(**given, max_new_tokens=tokens))
                inputs |= flatten(encoder.for_decoder(encoder.arguments(given)))
        else:
            inputs = self.step_inputs(given["input_ids"])
        return {name: tensor for name, tensor in inputs.items() if name not in self._unread}

    def export(self, encoded: Report, dims: Report, context: int, folder: Path) -> Path:
        """`encoded` has the arguments that come from an encoder, for one sequence."""
        ids = torch.ones(1, _TRACED_PAST, dtype=torch.int64, device=self.model.device)
        try:
            with evaluating(self):
                past = self(**self.step_inputs(ids), **encoded)["present"]
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise ConversionError(_OTHER_CACHE) from error
        if not past or any(not torch.is_tensor(x) or x.dim() != 4 for pair in past for x in pair):
            raise ConversionError(_OTHER_CACHE)
        examples = {**self.step_inputs(ids[:, :_TRACED_TOKENS], _TRACED_PAST), **encoded}
        examples["past"] = past

        axes = {"input_ids": {1: "tokens"}, "attention_mask": {1: "total"}}
        axes |= {"position_ids": {1: "tokens"}} if "position_ids" in examples else {}
        axes |= {name: {2: "past"} for name in flatten({"past": past})}
        for name in flatten(encoded):
            axes[name] = (
                {2 if name.startswith("cross") else 1: "source"} if "source" in dims else {}
            )
        axes = {name: {0: "batch", **own} for name, own in axes.items()}
        most = max(min(context, _LONGEST_CHECKED), _TRACED_PAST + _TRACED_TOKENS)
        lengths = {"tokens": (1, 1, most // 2), "past": (0, 1, most - most // 2)}
        ranges = {**dims, **lengths, "total": (1, 2, most)}
        options: Options = {"dims": ranges, "dynamic_axes": axes}
        with _gathering_experts(self.model):
            path = ExportedModule(
                self, examples, options, folder, {"total": ("past", "tokens")}
            ).path
        # With their keys and values at hand, most decoders never read the encoder's states.
        model = onnx_ir.load(path)
        self._unread = {value.name for value in model.graph.inputs if not value.uses()}
        model.graph.inputs[:] = [value for value in model.graph.inputs if value.uses()]
        onnx_ir.save(model, path)
        return path


def flatten(arguments: Report) -> Report:
    """With the names that the export gives to each layer's keys and values."""
    flat: Report = {}
    for name, value in arguments.items():
        pairs = enumerate(value) if isinstance(value, list) else ()
        flat |= {f"{name}_{at}_{part}": pair[part] for at, pair in pairs for part in (0, 1)}
        flat |= {} if isinstance(value, list) else {name: value}
    return flat
