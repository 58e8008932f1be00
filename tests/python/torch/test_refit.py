"""Other checkpoints and LoRAs, with PEFT's and diffusers' own files."""

import copy

import peft
import pytest
import torch
import transformers
import trtforge
from diffusers import StableDiffusionPipeline, UNet2DConditionModel
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_a_unet_swaps_two_loras(tmp_path):
    unet = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        block_out_channels=(16,),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    ).eval()
    inputs = (torch.randn(1, 4, 8, 8), torch.tensor(5), torch.randn(1, 3, 16))
    model = trtforge.compile(unet, example_inputs=inputs, refittable=True)
    plain = unet(*inputs).sample
    for name, scale, options in [
        ("style", 1.0, {"r": 4, "lora_alpha": 8, "target_modules": ["to_q", "to_k", "to_out.0"]}),
        ("subject", 0.5, {"r": 2, "use_rslora": True, "target_modules": ["to_v", "conv1"]}),
    ]:
        adapted, config = copy.deepcopy(unet), peft.LoraConfig(init_lora_weights=False, **options)
        adapted.add_adapter(config)
        StableDiffusionPipeline.save_lora_weights(
            tmp_path / name,
            peft.get_peft_model_state_dict(adapted),
            unet_lora_adapter_metadata=config.to_dict(),
        )
        adapted.set_adapters("default", scale)
        expected = adapted(*inputs).sample
        assert (expected - plain).abs().max() > 1e-2
        model.refit(lora=tmp_path / name, lora_scale=scale)
        assert_close(model(*inputs).sample, expected, atol=1e-5, rtol=1e-4)
    with pytest.raises(trtforge.RefitError, match="`conv_in.bias` is float32"):
        model.refit({"conv_in.bias": torch.zeros(3)})
    assert_close(model(*inputs).sample, expected, atol=1e-5, rtol=1e-4)
    model.verify()
    model.refit()
    assert_close(model(*inputs).sample, plain, atol=1e-5, rtol=1e-4)


def test_a_decoder_with_tied_weights_takes_a_checkpoint_and_an_adapter(tmp_path):
    sizes = {"vocab_size": 40, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    first, second = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    model, ids = trtforge.compile(first, context=16, refittable=True), torch.tensor([[5, 6, 7]])
    assert_close(model(ids).logits, first(ids).logits, atol=1e-4, rtol=0)
    second.save_pretrained(tmp_path / "checkpoint")
    model.refit(tmp_path / "checkpoint/model.safetensors")
    assert_close(model(ids).logits, second(ids).logits, atol=1e-4, rtol=0)
    with pytest.raises(trtforge.RefitError, match="one weight for .* which now differ"):
        model.refit({**second.state_dict(), "lm_head.weight": first.lm_head.weight})

    options = {"r": 2, "lora_alpha": 4, "fan_in_fan_out": True, "init_lora_weights": False}
    adapted = peft.get_peft_model(second, peft.LoraConfig(target_modules=["c_attn"], **options))
    adapted.save_pretrained(tmp_path / "adapter")
    model.refit(lora=tmp_path / "adapter")
    assert_close(model(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    request = {"input_ids": ids, "min_new_tokens": 6, "max_new_tokens": 6}
    assert_close(model.generate(**request), adapted.generate(**request))
