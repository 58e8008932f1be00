"""Runs transformers' own loop for generation, with sessions in place of the model's layers."""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from trtforge import _native, _tensors
from trtforge._decoders import cache_argument, cache_of
from trtforge._options import Report
from trtforge._sessions import Session
from trtforge._torch import to_torch
from trtforge.errors import OptionError

_UNSERVED = ("inputs_embeds", "decoder_inputs_embeds", "output_attentions", "output_hidden_states")
# The columns of a note.
_ROW, _TOKEN, _POSITION = range(3)
# Each step numbers its sequences anew, so that a cache tells which step it is from.
_ROW_NUMBERS = itertools.count()


def _refuse_unserved(arguments: Report) -> None:
    for name in _UNSERVED:
        if arguments.get(name) is not None and arguments[name] is not False:
            raise OptionError(f"an engine has no `{name}`")


class Steps:
    """Stands for a model's `forward`, on one device.

    The real caches stay in the session. Transformers gets a cache of notes: for each token, its
    sequence, its id and its position. Whatever the loop does to that shows in the next step.
    """

    def __init__(self, model: Any, decoder: Session, encoder: Session | None, device: str) -> None:
        self._model, self._decoder, self._encoder, self._device = model, decoder, encoder, device
        self._layers = model.config.get_text_config(decoder=True).num_hidden_layers
        self._layers = getattr(model.config, "decoder_layers", self._layers)
        self._rows: list[int] = []
        self._length = 0
        self._resident: tuple[Any, Report] = None, {}
        self.model = copy.copy(model)
        """The same model, which calls this."""
        vars(self.model)["forward"] = functools.wraps(model.forward)(lambda *a, **k: self(*a, **k))
        if encoder:
            own, stand_in = model.get_encoder(), torch.nn.Module()
            stand_in.forward = functools.wraps(own.forward)(lambda **given: self._encode(given))
            vars(self.model)["get_encoder"] = lambda *_, **__: stand_in

    def reset(self) -> None:
        self._rows, self._length, self._resident = [], 0, (None, {})
        self._decoder.reset()

    def _encode(self, arguments: Report) -> Any:
        assert self._encoder
        _refuse_unserved(arguments)
        source, mask = arguments[self._model.main_input_name], arguments.get("attention_mask")
        inputs = {"source": source}
        if "attention_mask" in self._encoder.input_names:
            inputs["attention_mask"] = torch.ones_like(source) if mask is None else mask
        # The results stay where the inputs are.
        inputs = {name: x.to(self._device) for name, x in inputs.items()}
        results = {name: to_torch(x) for name, x in self._encoder.run(inputs).items()}
        # Beam search repeats every tensor of this result.
        encoded = BaseModelOutput(last_hidden_state=results.pop("encoder_states"))
        for name, tensor in results.items():
            encoded[name] = tensor
        return encoded

    def _from_encoder(self, arguments: Report) -> Report:
        encoded = arguments.get("encoder_outputs") or self._encode(arguments)
        if "cross_0_0" not in encoded:
            raise OptionError("encoder_outputs must come from this compiled model's own encoder")
        if self._resident[0] is not encoded["cross_0_0"]:
            tensors = {**encoded, "encoder_states": encoded["last_hidden_state"]}
            hold = (name for name in self._decoder.input_names if name in tensors)
            self._resident = encoded["cross_0_0"], {name: _resident(tensors[name]) for name in hold}
        mask = arguments.get("attention_mask")
        if mask is None:
            mask = torch.ones(encoded["last_hidden_state"].shape[:2], dtype=torch.int64)
        return {**self._resident[1], "encoder_attention_mask": mask.cpu()}

    def _resume(self, notes: Any) -> bool:
        """Gives the session's caches the order of these notes. False if it holds other tokens."""
        rows = notes[:, -1, _ROW].tolist() if notes.shape[1] else []
        is_current = len(rows) == len(self._rows) and {*rows} <= {*self._rows}
        if not (rows and is_current and notes.shape[1] == self._length):
            return False
        if rows != self._rows:
            self._decoder.reorder(map(self._rows.index, rows))
        return True

    def _logits(self, notes: Any, start: int, kept: int, others: Report) -> Iterator[Any]:
        """Reads the tokens from `start` on, and gives the logits of the last `kept`."""
        mask, length = others.pop("attention_mask"), notes.shape[1]
        for end in range(length - kept + 1, length + 1):
            inputs = {**others, "attention_mask": mask[:, :end]}
            inputs["input_ids"] = notes[:, start:end, _TOKEN]
            inputs["position_ids"] = notes[:, start:end, _POSITION]
            outputs = self._decoder.run({name: inputs[name] for name in self._decoder.input_names})
            start = end
            yield to_torch(outputs["logits"])

    def __call__(self, *args: Any, **arguments: Any) -> Any:
        arguments |= zip([self._model.main_input_name], args, strict=False)
        _refuse_unserved(arguments)
        prefix = "decoder_" if self._encoder else ""
        ids = arguments[f"{prefix}input_ids"]
        mask, positions = (arguments.get(prefix + x) for x in ("attention_mask", "position_ids"))
        cache = arguments.get(cache_argument(self._model), arguments.get("past_key_values"))
        (batch, count), earlier = ids.shape, _notes_in(cache, len(ids))
        length = earlier.shape[1] + count
        new = torch.empty(batch, count, 3, dtype=torch.int64)
        new[..., _TOKEN] = ids
        new[..., _POSITION] = (
            torch.arange(length - count, length) if positions is None else positions
        )
        notes = torch.cat([earlier, new], 1)
        others = self._from_encoder(arguments) if self._encoder else {}
        others["attention_mask"] = new.new_ones(batch, length) if mask is None else mask.cpu()

        start = earlier.shape[1] if self._resume(earlier) else 0
        self._rows = []
        if not start:
            self._decoder.reset()
        kept = min(int(arguments.get("logits_to_keep") or (count if cache is None else 1)), count)
        logits = torch.cat([*self._logits(notes, start, kept, others)], 1).to(ids.device)
        self._rows, self._length = [next(_ROW_NUMBERS) for _ in range(batch)], length
        notes[..., _ROW] = torch.tensor(self._rows)[:, None]
        cache = cache_of([(notes[:, None], notes[:, None])] * self._layers)
        result: Any = CausalLMOutputWithPast
        if self._encoder:
            empty = notes[:, None, :1]
            cache, result = (
                EncoderDecoderCache(cache, cache_of([(empty, empty)] * self._layers)),
                Seq2SeqLMOutput,
            )
        field = "cache" if "cache" in result.__dataclass_fields__ else "past_key_values"
        return result(logits=logits, **{field: cache})


def _resident(tensor: Any) -> Any:
    return tensor if tensor.is_cuda else _native.ResidentTensor(_tensors.pack(tensor))


def _notes_in(cache: Any, batch: int) -> Any:
    if cache is None or not cache.get_seq_length():
        return torch.empty(batch, 0, 3, dtype=torch.int64)
    notes = getattr(cache, "self_attention_cache", cache).layers[0].keys
    if notes.is_floating_point():
        raise OptionError("a cache that holds tokens must come from a compiled model")
    return notes[:, 0].cpu()
