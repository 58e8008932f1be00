"""A Stable Diffusion pipeline with its text encoder, UNet and VAE decoder compiled.

The weights are small and random, so this runs on the CPU. On a GPU, load a pipeline with
`from_pretrained(...).to("cuda")`, and give `compile_parts` the precision "fp16".
"""

from typing import Any

import torch
import trtforge
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer


def small_pipeline() -> Any:
    letters = [chr(code) + end for code in range(ord("a"), ord("z") + 1) for end in ("", "</w>")]
    words = ["<|startoftext|>", "<|endoftext|>", *letters]
    vocabulary = {word: number for number, word in enumerate(words)}
    text = CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    sizes = {"block_out_channels": (32, 32), "layers_per_block": 1, "norm_num_groups": 8}
    unet = UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        **sizes,
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **sizes,
    )
    return StableDiffusionPipeline(
        vae=vae.eval(),
        text_encoder=CLIPTextModel(text).eval(),
        tokenizer=CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16),
        unet=unet.eval(),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def compile_parts(pipe: Any, precision: Any = "fp32") -> None:
    """For one prompt with guidance, and pictures of half to twice the model's own size."""
    size, step = pipe.unet.config.sample_size, 2**pipe.unet.num_upsamplers
    sides = (size // 2, size, 2 * size, step)
    options: trtforge.Options = {"precision": precision, "dims": {"height": sides, "width": sides}}
    image = {2: "height", 3: "width"}

    tokens = pipe.tokenizer("a cat", padding="max_length", return_tensors="pt").input_ids
    tokens = tokens.to(pipe.device)
    pipe.text_encoder = trtforge.compile(
        pipe.text_encoder, example_inputs=(tokens,), precision=precision
    )
    text = pipe.text_encoder(tokens).last_hidden_state.repeat(2, 1, 1)
    latents = torch.randn(2, 4, size, size).to(text)
    pipe.unet = trtforge.compile(
        pipe.unet,
        example_inputs=(latents, torch.tensor(500), text),
        dynamic_axes={"sample": image},
        **options,
    )
    pipe.vae.decoder = trtforge.compile(
        pipe.vae.decoder, example_inputs=(latents[:1],), dynamic_axes={"sample": image}, **options
    )


def picture(pipe: Any) -> Any:
    seed = torch.Generator().manual_seed(1)
    size = {"height": 24, "width": 16}
    return pipe("a cat", generator=seed, num_inference_steps=4, output_type="pt", **size).images


if __name__ == "__main__":
    torch.manual_seed(0)
    pipeline = small_pipeline()
    pipeline.set_progress_bar_config(disable=True)
    expected = picture(pipeline)
    compile_parts(pipeline)
    difference = float((picture(pipeline) - expected).abs().max())
    print(f"The largest difference from PyTorch's picture is {difference:.1e}.")
    raise SystemExit(difference > 1 / 255)
