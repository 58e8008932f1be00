"""Models of transformers, with small random weights."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import trtforge

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

IDS = torch.tensor([[5, 6, 7, 8, 9], [0, 0, 11, 12, 13]])
REQUEST = {"input_ids": IDS, "attention_mask": IDS.sign(), "min_new_tokens": 8, "max_new_tokens": 8}


def decoder(family, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        family, **sizes, **heads, pad_token_id=0, initializer_range=0.3, **options
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_generates_alike(model, module, **options):
    results = []
    for generator in (model, module):
        torch.manual_seed(1)
        results.append(generator.generate(**REQUEST, **options))
    torch.testing.assert_close(*results)


def test_a_mixture_of_experts_generates_what_transformers_does():
    module = decoder("mixtral", num_local_experts=4, sliding_window=4)
    model = trtforge.compile(module, context=16, dims={"batch": (1, 2, 4)})
    for options in ({}, {"num_beams": 2}, {"do_sample": True}):
        assert_generates_alike(model, module, **options)
    torch.testing.assert_close(model(IDS[:1]).logits, module(IDS[:1]).logits, atol=1e-4, rtol=0)
    with pytest.raises(trtforge.InputError, match="the context is 16"):
        model.generate(IDS[:1], min_new_tokens=20, max_new_tokens=20)
    assert_generates_alike(model, module)
    model.verify()
    model.build()


def test_an_encoder_and_a_decoder_search_with_beams():
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2}
    config = transformers.T5Config(**sizes, num_layers=1, decoder_start_token_id=0)
    module = transformers.T5ForConditionalGeneration(config).eval()
    model = trtforge.compile(module, context=16, dims={"batch": (1, 2, 4)})
    options = {"num_beams": 2, "output_scores": True, "return_dict_in_generate": True}
    ours, theirs = (x.generate(**REQUEST, **options) for x in (model, module))
    torch.testing.assert_close(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.sequences_scores, theirs.sequences_scores)


def test_recurrent_layers_are_refused():
    with pytest.raises(trtforge.ConversionError, match="recurrent layers"):
        trtforge.compile(decoder("mamba"), context=16)


def test_the_command_exports_a_checkpoint_once():
    module = decoder("llama", eos_token_id=None)
    module.save_pretrained("checkpoint")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(40)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("checkpoint")
    expected = module.generate(IDS[:1, :2], max_new_tokens=6)[0, 2:].tolist()

    def run(*words):
        command = Path(sys.executable).with_name("trtforge")
        return subprocess.run([command, *words], capture_output=True, text=True, check=False)

    for exports in (True, False):
        done = run("generate", "checkpoint", "--prompt=w5 w6", "--max-new-tokens=6", "--json")
        assert json.loads(done.stdout)["tokens"] == expected
        assert ("Exporting" in done.stderr) == exports
    assert run("build", "checkpoint", "--context=8", "-o", "checkpoint/config.json").returncode == 1
    assert json.loads(Path("checkpoint/config.json").read_text())["model_type"] == "llama"
