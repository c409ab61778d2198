"""Tiny Stable Diffusion, Flux and Wan pipelines, with random weights and their own tokenizers."""

import string

import diffusers
import peft
import torch
import transformers


def clip():
    words = [*string.ascii_lowercase, *(f"{it}</w>" for it in string.ascii_lowercase)]
    words = ["<|startoftext|>", "!", "<|endoftext|>", *words]
    vocabulary = {word: at for at, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16)
    config = transformers.CLIPTextConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=2,
    )
    return tokenizer, transformers.CLIPTextModel(config)


def t5(kind):
    words = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    tokenizer = transformers.T5Tokenizer(vocab=[(it, -1.0) for it in words], extra_ids=0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return tokenizer, kind(kind.config_class(vocab_size=64, **sizes))


def vae(**changes):
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        **changes,
    )


def stable_diffusion():
    tokenizer, encoder = clip()
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        norm_num_groups=4,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(
        vae(), encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def flux():
    (tokenizer, encoder), (second_tokenizer, second) = clip(), t5(transformers.T5EncoderModel)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    scheduler, decoder = diffusers.FlowMatchEulerDiscreteScheduler(), vae(shift_factor=0.1)
    return diffusers.FluxPipeline(
        scheduler, decoder, encoder, tokenizer, second, second_tokenizer, transformer
    )


def wan():
    tokenizer, encoder = t5(transformers.UMT5EncoderModel)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        text_dim=32,
        ffn_dim=128,
        num_layers=3,
        rope_max_seq_len=32,
    )
    decoder = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0)
    return diffusers.WanPipeline(
        tokenizer=tokenizer,
        text_encoder=encoder,
        vae=decoder,
        scheduler=scheduler,
        transformer=transformer,
    )


BUILDERS = {"stable-diffusion": stable_diffusion, "flux": flux, "wan": wan}


def models_of(pipe):
    return {name: it for name, it in pipe.components.items() if isinstance(it, torch.nn.Module)}


def save(name, folder):
    """The pipeline goes into `pipe`, and a LoRA for its denoiser into `lora`."""
    torch.manual_seed(4)
    pipe = BUILDERS[name]()
    for model in models_of(pipe).values():
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
    pipe.save_pretrained(folder / "pipe", max_shard_size="200KB")

    part = "unet" if hasattr(pipe, "unet") else "transformer"
    targets = ["to_q", "to_v", "to_out.0"]
    denoiser = getattr(pipe, part)
    denoiser.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    layers = {f"{part}_lora_layers": peft.get_peft_model_state_dict(denoiser)}
    type(pipe).save_lora_weights(folder / "lora", **layers)


def draw(pipe):
    options = {"height": 16, "width": 16, "num_inference_steps": 2, "output_type": "pt"}
    if not isinstance(pipe, diffusers.StableDiffusionPipeline):
        options["max_sequence_length"] = 16
    if isinstance(pipe, diffusers.WanPipeline):
        options["num_frames"] = 5
    pipe.set_progress_bar_config(disable=True)
    (pictures, *_) = pipe(
        prompt="a red fox", generator=torch.Generator().manual_seed(0), return_dict=False, **options
    )
    assert pictures.isfinite().all() and pictures.float().std() > 0
    return pictures
